"""Attention's memory and work, read from programs compiled with the real tile sizes."""

import functools
import math

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding

from tests.support import make_mesh
from tests.support.attention import alibi, attention, prefix_lm, relative_bias, soft_cap


def both_passes(x, cotangent, table, learned=False, **options):
    def attend(query, key, value, table):
        score = {"score_fn": relative_bias(table)} if learned else {}
        return attention(query, key, value, **score, **options)

    out, pull_back = jax.vjp(attend, *x, table)
    return out, pull_back(cotangent)


def arguments(length, heads, sharding=None):
    x = jax.ShapeDtypeStruct((1, length, heads, 64), "float32", sharding=sharding)
    return [x] * 3, x, np.zeros((heads, 32), np.float32)


def temporaries(length, heads=1, **options):
    program = jax.jit(functools.partial(both_passes, **options))
    compiled = program.lower(*arguments(length, heads)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "options",
    [
        {"segment_ids": np.zeros((1, 2**17), np.int32)},
        {"dropout_rate": 0.0, "is_causal": True},
        {"score_fn": soft_cap},
        {"score_fn": alibi},
        {"score_fn": prefix_lm},
    ],
    ids=["segments", "causal", "soft cap", "alibi", "prefix"],
)
def test_memory_is_a_few_operands(options):
    # The weights would take 2,048 times an operand's memory.
    assert temporaries(2**17, **options) < 5 * 2**17 * 64 * 4


def test_a_learned_bias_takes_under_200_megabytes():
    assert temporaries(8192, heads=8, learned=True) < 200e6


@pytest.mark.parametrize(("length", "heads"), [(4096, 4), (32768, 8)])
def test_a_split_sequence_takes_a_third_of_the_memory_on_each_device(length, heads):
    def of_a_gradient(sharding):
        gradient = jax.jit(jax.grad(lambda x: jax.numpy.sum(attention(*x) ** 2)))
        compiled = gradient.lower(arguments(length, heads, sharding)[0]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    mesh = make_mesh(shape=(8,), names=("sequence",))
    assert of_a_gradient(NamedSharding(mesh, jax.P(None, "sequence"))) < of_a_gradient(None) / 3


def multiplications(jaxpr):
    """An upper bound: a conditional counts as its dearest branch."""
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            left, summed = eqn.invars[0].aval.shape, eqn.params["dimension_numbers"][0][0]
            total += eqn.outvars[0].aval.size * math.prod(left[axis] for axis in summed)
        inner = max(map(multiplications, jaxprs_in_params(eqn.params)), default=0)
        total += inner * eqn.params.get("length", 1)
    return total


def test_a_window_costs_in_proportion_to_a_million_tokens():
    program = functools.partial(both_passes, local_window_size=128)
    traced = jax.make_jaxpr(program)(*arguments(2**20, 32))
    weights = multiplications(traced.jaxpr) / (7 * 64)
    assert 1 < weights / (2**20 * 32 * 257) < 5
    assert len(str(traced)) < 1.1 * len(str(jax.make_jaxpr(program)(*arguments(2**14, 32))))


def test_the_backward_pass_keeps_nothing_quadratic():
    x = jax.ShapeDtypeStruct((1, 4096, 1, 64), "float32")
    saved = jax.eval_shape(lambda x: jax.vjp(lambda x: attention(x, x, x), x)[1], x)
    assert sum(leaf.size for leaf in jax.tree.leaves(saved)) < 4.1 * x.size
