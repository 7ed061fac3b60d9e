"""The softmax losses beside Optax's cross-entropy and a bare multiply, with their gradients.

--h100 times nothing: it compiles for an H100 without one, and needs what h100.py needs.
"""

import argparse

import jax
import numpy as np
import optax

import jdrop
from benchmarks.core import floor
from benchmarks.timing import (
    COMPILED_ONLY,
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
from jdrop._softmax import chunks
from jdrop.compat import mxnet

# The classes are axis 1.
SHAPES = [(64, 10), (256, 1000), (8192, 100), (512, 32000), (8, 21, 128, 128), (2, 150, 128, 256)]
# Rows, width, classes and reduction.
PROJECTIONS = [
    (4096, 256, 32000, "mean"),
    (4096, 256, 32000, "none"),
    (2048, 768, 50257, "mean"),
    (2048, 768, 50257, "none"),
]
LARGE_PROJECTIONS = [
    (4096, 768, 32000, "mean"),
    (32768, 256, 32000, "mean"),
    (2048, 256, 256000, "mean"),
]
H100_PROJECTIONS = [
    (4096, 256, 32000),
    (4096, 768, 128000),
    (32768, 768, 128000),
    (8192, 4096, 128000),
]


def ours(logits, labels):
    return jdrop.softmax_output(logits, labels, axis=1)[1]


def optaxs(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis=1).mean()


def mxnets(labels, logits):
    return mxnet.softmax_output(logits, labels, multi_output=logits.ndim > 2)


def fused(inputs, kernel, labels, reduction):
    return jdrop.linear_softmax_loss(inputs, kernel, labels, reduction=reduction)


def unfused(inputs, kernel, labels, reduction):
    logits = (inputs @ kernel).astype(np.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean() if reduction == "mean" else losses


def steps(reduction):
    """The loss and both its gradients, from jdrop and from a matrix product with Optax."""

    def step(loss):
        return jax.value_and_grad(lambda *args: loss(*args, reduction).mean(), (0, 1))

    return {"jdrop": step(fused), "optax": step(unfused)}


def time_projections(cases):
    table(
        "linear_softmax_loss plus gradients, float32",
        *("rows x width x classes", "reduction", "jdrop ms", "Optax / jdrop"),
        "temporary MB, jdrop / Optax",
    )
    for rows, width, classes, reduction in cases:
        labels = jax.device_put(np.random.default_rng(0).integers(classes, size=rows))
        args = normal((rows, width)), normal((width, classes), seed=1) / width**0.5, labels
        contenders = steps(reduction)
        t = race({name: jitted(step, *args) for name, step in contenders.items()})
        memory = " / ".join(f"{temporaries(f, *args) / 1e6:.0f}" for f in contenders.values())
        speedup = times(t["optax"] / t["jdrop"])
        row(dims((rows, width, classes)), reduction, ms(t["jdrop"]), speedup, memory)


def compile_for_h100():
    from benchmarks import traffic  # Only this table needs JAX's CUDA packages.

    def report(name, functions, *shapes):
        *floats, labels = shapes
        args = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in floats]
        args.append(jax.ShapeDtypeStruct(labels, "int32"))
        costs = [traffic.measure(function, *args) for function in functions]
        row(
            name,
            " / ".join(f"{cost.temporaries / 1e6:.0f}" for cost in costs),
            " / ".join(f"{cost.traffic / 1e9:.3g}" for cost in costs),
        )

    def widened_optaxs(logits, labels):
        return optaxs(logits.astype(np.float32), labels)

    table(
        "Loss plus gradients, bfloat16",
        *("program", "temporary MB, jdrop / Optax", "GB moved, jdrop / Optax"),
        device=COMPILED_ONLY,
    )
    for shape in [(4096, 32000), (8, 21, 256, 256)]:
        losses = map(jax.value_and_grad, (ours, widened_optaxs))
        report(f"softmax_output, {dims(shape)}", losses, shape, shape[:1] + shape[2:])
    for rows, width, classes in H100_PROJECTIONS:
        name = f"linear_softmax_loss, {dims((rows, width, classes))}"
        report(name, steps("mean").values(), (rows, width), (width, classes), (rows,))


def time_outputs():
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["output", "linear"], help="one of the two tables")
    parser.add_argument("--large", action="store_true", help="other projections, up to 9 GB")
    parser.add_argument("--chunk-rows", type=int, default=chunks.CHUNK_ROWS)
    parser.add_argument("--h100", action="store_true")
    args = parser.parse_args()
    chunks.CHUNK_ROWS = args.chunk_rows
    if args.h100:
        compile_for_h100()
        return
    if args.only != "linear":
        time_outputs()
    if args.only != "output":
        time_projections(LARGE_PROJECTIONS if args.large else PROJECTIONS)


if __name__ == "__main__":
    main()
