"""Both losses against PyTorch's recorded outputs, t5x's formulas, and Optax."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import jdrop
from jdrop.compat import mxnet
from tests.support import DATA, allow_promotion, both_modes
from tests.support.softmax import LABELS, ROWS, close

PYTORCH = json.loads((DATA / "cross_entropy_pytorch.json").read_text())
ARRAYS = {name: np.array(values) for name, values in PYTORCH["arrays"].items()}


def through_a_projection(logits, labels, **options):
    return jdrop.linear_softmax_loss(logits, np.eye(logits.shape[1]), labels, **options)


def of_logits(logits, labels, **options):
    return jdrop.softmax_output(logits, labels, **options)[1]


both_losses = pytest.mark.parametrize("loss", [of_logits, through_a_projection])


@pytest.mark.parametrize("case", PYTORCH["cases"])
def test_class_weights_are_pytorchs(case):
    inputs, kernel, bias, labels = map(ARRAYS.get, ["inputs", "kernel", "bias", case["labels"]])
    options = case["options"] | {"class_weights": ARRAYS["class_weights"]}
    options |= {"ignore_label": -100} if labels.ndim == 1 else {}

    def with_gradient(function, x):
        loss, pull_back = jax.vjp(function, x)
        return loss, *pull_back(jnp.ones_like(loss))

    def fused(kernel):
        return jdrop.linear_softmax_loss(inputs, kernel, labels, bias=bias, **options)

    loss, gradient = np.array(case["loss"]), np.array(case["of_logits"])
    logits = inputs @ kernel + bias
    close(with_gradient(lambda x: of_logits(x, labels, **options), logits), (loss, gradient))
    close(with_gradient(fused, kernel), (loss, inputs.T @ gradient))


@both_losses
def test_z_loss_is_t5xs(loss):
    # t5x weights a token's cross-entropy and z-loss together, and writes the gradient by hand.
    z, weights, one_hot = 0.03, np.array([1, 2, 0.5, 3]), np.eye(4)[LABELS]
    log_z, token_weights = special.logsumexp(ROWS, 1, keepdims=True), weights[LABELS, None]
    losses = -(one_hot * (ROWS - log_z)).sum(1, keepdims=True) + z * log_z**2
    gradient = (1 + 2 * z * log_z) * special.softmax(ROWS, 1) - one_hot
    actual = jax.value_and_grad(loss)(
        ROWS, LABELS, z_loss=z, class_weights=weights, reduction="sum"
    )
    close(actual, ((token_weights * losses).sum(), token_weights * gradient))


def masked_logits(dtype, rows):
    return np.tile(np.array([0, 1, *[jnp.finfo(dtype).min] * 6], dtype), (rows, 1))


@both_modes
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("dense", [False, True])
def test_smoothing_over_classes_masked_with_finfo_min_is_finite(dense, dtype, forward_mode):
    logits, one_hot = masked_logits(dtype, 64), np.eye(8, dtype=np.float32)[[1] * 64]
    labels = one_hot if dense else one_hot.argmax(1)
    with allow_promotion():
        smooth = optax.smooth_labels(one_hot[0], 0.1)
        expected = optax.softmax_cross_entropy(np.float32(logits[0]), smooth)
    assert np.isfinite(expected)
    options = {"smoothing": 0.1, "forward_mode": forward_mode}
    loss, gradient = jax.value_and_grad(of_logits)(logits, labels, **options)
    close(loss, expected)
    assert np.isfinite(np.float32(gradient)).all()
    zeros = np.zeros((64, 8), dtype)
    close(jdrop.linear_softmax_loss(zeros, zeros[:8], labels, bias=logits[0], **options), expected)


def test_mxnets_smoothing_over_masked_classes_is_finite():
    logits = masked_logits(np.float32, 64)
    loss = mxnet.softmax_loss(logits, np.ones(64), smooth_alpha=0.1, normalization="batch")
    close(loss, 6 / 7 * 0.1 * float(np.finfo(np.float32).max))
