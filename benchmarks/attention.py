"""Attention with dropout beside Flax's, forward plus backward: time and temporary memory."""

import functools

from flax import nnx

import jdrop
from benchmarks.timing import (
    FAST_KEY,
    KEY,
    RATE,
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

# Batch, queries, keys, heads and depth.
LONG = [(1, 2048, 2048, 4, 64), (1, 4096, 4096, 4, 64), (2, 2500, 2500, 2, 32)]
SHORT = [
    (512, 16, 16, 4, 32),
    (128, 64, 64, 8, 32),
    (64, 128, 128, 4, 64),
    (16, 197, 197, 6, 64),
    (8, 512, 512, 8, 64),
    (8, 1, 1024, 8, 64),
]


def ours(key, operands, rate=RATE, **options):
    return jdrop.dot_product_attention(*operands, dropout_key=key, dropout_rate=rate, **options)


def flaxs(key, operands, **options):
    return nnx.dot_product_attention(*operands, dropout_rng=key, dropout_rate=RATE, **options)


def arrays(batch, queries, keys, heads, depth):
    """Query, key and value, and a cotangent."""
    lengths = enumerate((queries, keys, keys, queries))
    *operands, cotangent = (normal((batch, n, heads, depth), seed=seed) for seed, n in lengths)
    return operands, cotangent


def compare(shape, label, broadcast_dropout=False, **options):
    def passes(function, **more):
        bound = functools.partial(function, broadcast_dropout=broadcast_dropout, **options, **more)
        return both_passes(bound)

    args = arrays(*shape)
    t = race(
        {
            "jdrop": jitted(passes(ours), KEY, *args),
            "no dropout": jitted(passes(ours, rate=0.0), KEY, *args),
            "flax": jitted(passes(flaxs), KEY, *args),
            "fast key": jitted(passes(flaxs), FAST_KEY, *args),
        }
    )
    fastest = min(t["flax"], t["fast key"])
    memory = [temporaries(passes(function), KEY, *args) / 1e6 for function in (ours, flaxs)]
    ratios = t["flax"] / t["jdrop"], fastest / t["jdrop"], t["jdrop"] / t["no dropout"]
    row(dims(shape), label, ms(t["jdrop"]), *map(times, ratios), "{:.0f} / {:.0f}".format(*memory))


def main():
    table(
        "Attention, float32, forward plus backward",
        *("B x T x S x H x D", "mask", "jdrop ms", "Flax / jdrop", "fastest key / jdrop"),
        *("jdrop / no dropout", "temporary MB, jdrop / Flax"),
    )
    for shape in LONG:
        compare(shape, "each weight")
    compare(LONG[0], "each weight, causal", is_causal=True)
    for shape in LONG:
        compare(shape, "shared", broadcast_dropout=True)
    for shape in SHORT:
        compare(shape, "each weight")
    longest = temporaries(both_passes(ours), KEY, *arrays(1, 32768, 32768, 1, 64))
    print(f"\n32,768 tokens, one head: {longest / 1e6:.0f} MB of temporaries")


if __name__ == "__main__":
    main()
