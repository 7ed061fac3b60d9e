"""The softmax losses beside Optax's cross-entropy and a bare multiply, with their gradients."""

import jax
import numpy as np
import optax

import jdrop
from benchmarks.core import floor
from benchmarks.timing import (
    KEY,
    both_passes,
    dims,
    jitted,
    ms,
    normal,
    race,
    row,
    table,
    temporaries,
    times,
)
from jdrop.compat import mxnet

# The classes are axis 1.
SHAPES = [(64, 10), (256, 1000), (8192, 100), (512, 32000), (8, 21, 128, 128), (2, 150, 128, 256)]


def ours(logits, labels):
    return jdrop.softmax_output(logits, labels, axis=1)[1]


def optaxs(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis=1).mean()


def mxnets(labels, logits):
    return mxnet.softmax_output(logits, labels, multi_output=logits.ndim > 2)


def main():
    table(
        "Softmax loss plus gradient, float32",
        *("shape", "jdrop ms", "Optax / jdrop", "temporary MB, jdrop / Optax"),
        "mxnet.softmax_output / floor",
    )
    for shape in SHAPES:
        logits, cotangent = normal(shape), normal(shape, seed=1)
        labels = jax.device_put(
            np.random.default_rng(0).integers(shape[1], size=shape[:1] + shape[2:])
        )
        losses = {"jdrop": jax.value_and_grad(ours), "optax": jax.value_and_grad(optaxs)}
        t = race(
            {name: jitted(loss, logits, labels) for name, loss in losses.items()}
            | {"mxnet": jitted(both_passes(mxnets), labels, logits, cotangent)}
            | {"floor": jitted(both_passes(floor), KEY, logits, cotangent)}
        )
        memory = " / ".join(f"{temporaries(f, logits, labels) / 1e6:.3g}" for f in losses.values())
        speedup, overhead = t["optax"] / t["jdrop"], t["mxnet"] / t["floor"]
        row(dims(shape), ms(t["jdrop"]), times(speedup), memory, times(overhead))


if __name__ == "__main__":
    main()
