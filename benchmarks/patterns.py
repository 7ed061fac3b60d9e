"""Attention's score functions and hidden tiles, forward plus backward, with dropout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.attention import arrays, ours
from benchmarks.timing import (
    FAST_KEY,
    KEY,
    RATE,
    both_passes,
    jitted,
    ms,
    normal,
    race,
    row,
    table,
    temporaries,
    times,
)

TOKENS, HEADS, DEPTH = 4096, 3, 64


def soft_cap(logits, batch, head, query, key):
    return 50 * jnp.tanh(logits / 50)


def alibi(logits, batch, head, query, key):
    return logits - jnp.exp2(-1.0 - head) * jnp.abs(query - key)


def relative_bias(table):
    buckets = jnp.minimum(jnp.abs(jnp.arange(-128, 129)) // 4, table.shape[1] - 1)
    return lambda x, batch, head, query, key: (
        x + table[head, buckets[jnp.clip(key - query, -128, 128) + 128]]
    )


def dense(key, operands, score_fn):
    """The whole matrix, with dropout as Flax draws it."""
    query, keys, value = operands
    logits = jnp.einsum("bthd,bshd->bhts", query / DEPTH**0.5, keys)
    positions = jnp.indices(logits.shape, sparse=True)
    weights = jax.nn.softmax(score_fn(logits, *positions))
    weights *= jax.random.bernoulli(key, 1 - RATE, weights.shape) / (1 - RATE)
    return jnp.einsum("bhts,bshd->bthd", weights, value)


def score_functions():
    table(
        f"Score functions, {TOKENS} tokens, {HEADS} heads",
        *(
            "score",
            "jdrop ms",
            "dense / jdrop",
            "dense, fastest key / jdrop",
            "jdrop / no score_fn",
        ),
    )
    operands, cotangent = arrays(1, TOKENS, TOKENS, HEADS, DEPTH)
    scores = {"soft cap": lambda _: soft_cap, "ALiBi": lambda _: alibi, "learned": relative_bias}
    args = (operands, normal((HEADS, 32))), cotangent

    def passes(function, score):
        return both_passes(lambda key, x: function(key, x[0], score_fn=score(x[1])))

    for name, score in scores.items():
        t = race(
            {
                "jdrop": jitted(passes(ours, score), KEY, *args),
                "plain": jitted(passes(ours, lambda _: None), KEY, *args),
                "dense": jitted(passes(dense, score), KEY, *args),
                "fast key": jitted(passes(dense, score), FAST_KEY, *args),
            }
        )
        ratios = t["dense"], min(t["dense"], t["fast key"])
        row(
            name,
            ms(t["jdrop"]),
            *(times(x / t["jdrop"]) for x in ratios),
            times(t["jdrop"] / t["plain"]),
        )
    operands, cotangent = arrays(1, 8192, 8192, 8, DEPTH)
    size = temporaries(passes(ours, relative_bias), KEY, (operands, normal((8, 32))), cotangent)
    print(f"\nA learned bias, 8,192 tokens, 8 heads: {size / 1e6:.0f} MB of temporaries")


def hidden_tiles():
    table(f"Hidden tiles, {TOKENS} tokens, {HEADS} heads", "pattern", "ms", "unmasked / this")
    cuts = np.sort(np.random.default_rng(0).integers(TOKENS, size=7))
    patterns = {
        "mask, causal": {"mask": np.tri(TOKENS, dtype=bool)},
        "8 equal segments": {"segment_ids": np.arange(TOKENS)[None] * 8 // TOKENS},
        "8 uneven segments": {"segment_ids": np.searchsorted(cuts, np.arange(TOKENS))[None]},
        "keys of half length": {"key_value_seq_lengths": np.array([TOKENS // 2])},
    }
    args = arrays(1, TOKENS, TOKENS, HEADS, DEPTH)
    given = both_passes(lambda key, options, operands: ours(key, operands, **options))
    t = race(
        {
            "unmasked": jitted(both_passes(ours), KEY, *args),
            "is_causal": jitted(both_passes(functools.partial(ours, is_causal=True)), KEY, *args),
        }
        | {name: jitted(given, KEY, jax.device_put(x), *args) for name, x in patterns.items()}
    )
    for name, seconds in t.items():
        row(name, ms(seconds), times(t["unmasked"] / seconds))


def window():
    table("A window of 128, one head", "tokens", "ms", "microseconds a token", "temporary MB")
    passes = both_passes(functools.partial(ours, local_window_size=128))
    for tokens in (2**14, 2**17, 2**20):
        args = KEY, *arrays(1, tokens, tokens, 1, DEPTH)
        seconds = race({"jdrop": jitted(passes, *args)})["jdrop"]
        size = temporaries(passes, *args)
        row(tokens, ms(seconds), f"{seconds / tokens * 1e6:.1f}", f"{size / 1e6:.0f}")


if __name__ == "__main__":
    score_functions()
    hidden_tiles()
    window()
