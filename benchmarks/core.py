"""Dropout beside Flax's and beside a bare multiply: time, and memory saved for the gradient."""

import argparse
import math

import jax
from flax import nnx

import jdrop
from benchmarks.timing import (
    FAST_KEYS,
    KEY,
    ON_CPU,
    RATE,
    both_passes,
    dims,
    jitted,
    ms,
    normal,
    race,
    row,
    table,
    times,
)

SHAPES = {
    "usual": [(4, 128, 1024), (8, 128, 768), (32, 28, 28, 128), (8, 512, 1024), (16, 1024, 1024)],
    "awkward": [(16, 197, 197), (1000, 1001), (64, 256, 7, 7), (16, 128, 128, 3), (2**20, 1)],
    "flat": [(786433,), (900001, 1)],
    "small": [(32, 128)],
    "large": [(160, 1024, 1024)] + ([] if ON_CPU else [(500, 1024, 1024)]),
}


def ours(key, x):
    return jdrop.dropout(key, x, RATE)[0]


def flaxs(key, x):
    return nnx.Dropout(RATE)(x, rngs=key)


def floor(key, x):
    return x * (1 / (1 - RATE))


def measure(shape, dtype, backward, fast_keys=FAST_KEYS):
    """Seconds for jdrop, the floor, Flax, and Flax on its fastest key."""
    arrays = [normal(shape, dtype, seed) for seed in range(1 + backward)]
    entries = {"jdrop": (ours, KEY), "floor": (floor, KEY), "flax": (flaxs, KEY)}
    entries |= {impl: (flaxs, key) for impl, key in fast_keys.items()}
    seconds = race(
        {
            name: jitted(both_passes(function) if backward else function, key, *arrays)
            for name, (function, key) in entries.items()
        }
    )
    return seconds | {"fastest": min(seconds[name] for name in ("flax", *fast_keys))}


def saved_bits(shape):
    """Bits an element that the backward pass keeps."""
    x = jax.ShapeDtypeStruct(shape, "float32")
    saved = jax.eval_shape(lambda x: jax.vjp(lambda x: ours(KEY, x), x)[1], x)
    return 8 * sum(s.size * s.dtype.itemsize for s in jax.tree.leaves(saved)) / math.prod(shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--forward", action="store_true", help="leave out the backward pass")
    args = parser.parse_args()
    shapes, backward = [shape for group in args.shapes for shape in SHAPES[group]], not args.forward
    for dtype in ("float32", "bfloat16"):
        table(
            f"Dropout, {dtype}, {'forward plus backward' if backward else 'forward'}",
            *("shape", "jdrop ms", "jdrop / floor", "Flax / jdrop", "fastest key / jdrop"),
        )
        for shape in shapes:
            t = measure(shape, dtype, backward)
            ratios = t["jdrop"] / t["floor"], t["flax"] / t["jdrop"], t["fastest"] / t["jdrop"]
            row(dims(shape), ms(t["jdrop"]), *map(times, ratios))
    table("Bits an element saved for the backward pass", "shape", "jdrop")
    for shape in shapes:
        row(dims(shape), f"{saved_bits(shape):.2f}")


if __name__ == "__main__":
    main()
