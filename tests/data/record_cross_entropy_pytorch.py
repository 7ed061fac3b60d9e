"""Writes cross_entropy_pytorch.json. It needs PyTorch, which the tests do not."""

import itertools
import json
from pathlib import Path

import torch
from torch.nn import functional

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
ARRAYS = {
    "inputs": torch.randn(6, 3).round(decimals=2),
    "kernel": torch.randn(3, 5).round(decimals=2),
    "bias": torch.randn(5).round(decimals=2),
    "indices": torch.tensor([4, -100, 0, 2, 1, 4]),
    "probabilities": torch.rand(6, 5).round(decimals=2),
    "class_weights": torch.tensor([0.5, 2.0, 0.0, 1.0, 3.0]),
}


def record(labels, smoothing, reduction):
    logits = (ARRAYS["inputs"] @ ARRAYS["kernel"] + ARRAYS["bias"]).requires_grad_()
    loss = functional.cross_entropy(
        logits,
        ARRAYS[labels],
        ARRAYS["class_weights"],
        reduction=reduction,
        label_smoothing=smoothing,
    )
    loss.sum().backward()
    return {
        "labels": labels,
        "options": {"smoothing": smoothing, "reduction": reduction},
        "loss": loss.round(decimals=9).tolist(),
        "of_logits": logits.grad.round(decimals=9).tolist(),
    }


settings = itertools.product(["indices", "probabilities"], [0.0, 0.2], ["mean", "sum", "none"])
recorded = {
    "torch": torch.__version__,
    "arrays": {name: array.tolist() for name, array in ARRAYS.items()},
    "cases": [record(*setting) for setting in settings],
}
Path(__file__).with_name("cross_entropy_pytorch.json").write_text(json.dumps(recorded) + "\n")
