"""What `score_fn` may close over and call. The shared suite has its usual recipes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdrop._attention.score_fn import trace
from tests.support import assert_close, make_mesh, normal, place
from tests.support.attention import (
    assert_all_close,
    attention,
    dense,
    operands,
    relative_bias,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("small_tiles")


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda tangent, *_: tangent)


def rich(attend, query, key, value, table, cap, **options):
    """A score with a custom derivative, and with integer, scalar and constant arrays."""
    limits = jnp.int32([5, 60, 9, 30])

    def score_fn(logits, batch, head, query, key):
        logits = relative_bias(straight_through(table))(logits, batch, head, query, key)
        logits = cap * jnp.tanh(jax.nn.softplus(logits) / cap)
        return jnp.where(key < query + limits[batch], logits, -jnp.inf)

    return attend(query, key, value, score_fn=score_fn, **options)


ARGS = (*operands(batch=4, queries=64, keys=64), normal(2, 6), np.float32(3))


@functools.cache
def expected(**options):
    return with_gradients(functools.partial(rich, dense), **options)(*ARGS)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_gradients_follow_custom_derivatives(forward_mode):
    run = with_gradients(functools.partial(rich, attention), forward_mode=forward_mode)
    assert_all_close(run(*ARGS), expected())


@pytest.mark.parametrize("spec", [("data", None, "model"), (None, "data")], ids=["heads", "ring"])
def test_positions_are_global_on_an_explicit_mesh(spec):
    with jax.set_mesh(mesh := make_mesh()):
        placed = [place(x, mesh, *spec) for x in ARGS[:3]]
        got = with_gradients(functools.partial(rich, attention))(*placed, *ARGS[3:])
    assert_all_close(got, expected())


def test_inside_shard_map_a_shared_table_sums_its_gradients():
    def shard(query, *others):
        offset = 16 * jax.lax.axis_index("data")
        return rich(attention, query, *others, query_offset=offset, dropout_rate=0.0)

    rows = jax.P(None, "data")
    with jax.set_mesh(mesh := make_mesh()):
        run = jax.shard_map(shard, in_specs=(rows, *[jax.P()] * 4), out_specs=rows)
        got = with_gradients(run)(place(ARGS[0], mesh, *rows), *ARGS[1:])
    assert_all_close(got, expected(dropout_rate=0.0))


def test_vmap_over_a_closed_over_array():
    tables = normal(3, 2, 6)

    def run(attend):
        one = lambda table: attend(*ARGS[:3], score_fn=relative_bias(table))  # noqa: E731
        return with_gradients(jax.vmap(one))(tables)

    assert_all_close(run(attention), run(dense))


def test_a_changed_closure_is_never_stale():
    state = {}

    def score_fn(logits, *_):
        return logits * state["factor"]

    for state["factor"] in (1.0, 2.0, jnp.float32(3)):
        assert_close(*(f(*ARGS[:3], score_fn=score_fn) for f in (attention, dense)))


def test_equal_functions_compile_once():
    def structure(table, power):
        def score_fn(logits, *at):
            return jax.nn.relu(relative_bias(table)(logits, *at)) ** power

        return jax.tree.structure(trace(score_fn, np.float32))

    first = structure(jnp.ones((2, 6)), 2.0)
    assert first == structure(jnp.zeros((2, 6)), 2.0)
    assert first != structure(jnp.ones((2, 6)), 3.0)
