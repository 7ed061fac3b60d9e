"""Attention's memory, read from programs compiled with the real tile sizes."""

import jax
import pytest

import jdrop
from tests.support import KEY


def temporaries(length, rate, **options):
    def loss(query, key, value, segment_ids):
        return jdrop.dot_product_attention(
            query,
            key,
            value,
            dropout_key=KEY,
            dropout_rate=rate,
            segment_ids=segment_ids,
            **options,
        ).sum()

    x = jax.ShapeDtypeStruct((1, length, 1, 64), "float32")
    ids = jax.ShapeDtypeStruct((1, length), "int32")
    compiled = jax.jit(jax.grad(loss, argnums=(0, 1, 2))).lower(x, x, x, ids).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(("rate", "is_causal"), [(0.1, False), (0.0, True)])
def test_memory_is_linear_in_length(rate, is_causal):
    short, long = (temporaries(n, rate, is_causal=is_causal) for n in (32768, 4 * 32768))
    assert short < 1e9
    assert long < 4.5 * short


def test_the_backward_pass_keeps_nothing_quadratic():
    def saved(x):
        attend = lambda x: jdrop.dot_product_attention(x, x, x, dropout_key=KEY, dropout_rate=0.1)  # noqa: E731
        return jax.vjp(attend, x)[1]

    x = jax.ShapeDtypeStruct((1, 4096, 1, 64), "float32")
    assert sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(saved, x))) < 4.1 * x.size
