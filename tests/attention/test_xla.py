"""The XLA back end: the shared suite, and what only it can do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jdrop._attention.xla import keep, tile_sizes
from jdrop._attention.xla.grid import Grid
from jdrop._attention.xla.weights import Weights
from tests.support import allow_promotion, lower_for_accelerators, make_mesh, normal, place
from tests.support.attention import (
    assert_all_close,
    attention,
    dense,
    operands,
    relative_bias,
    with_gradients,
)
from tests.support.attention_suite import PATTERNS, BackEndSuite

pytestmark = pytest.mark.usefixtures("small_tiles")


class TestSuite(BackEndSuite):
    implementation = "xla"


@pytest.fixture
def accelerator_tiles(monkeypatch):
    monkeypatch.setattr(tile_sizes, "for_cpu", tile_sizes.for_accelerator)
    jax.clear_caches()
    yield
    jax.clear_caches()


def assert_matches_dense(args, forward_mode=False, **options):
    got = with_gradients(attention, forward_mode=forward_mode, **options)(*args)
    assert_all_close(got, with_gradients(dense, **options)(*args))


def error(have, exact):
    """Relative, in the root mean square."""
    return np.linalg.norm(np.float32(have) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("bits", [0, 1000], ids=["by tile", "whole"])
@pytest.mark.parametrize("queries", [72, 288], ids=["packed along keys", "words cut by shards"])
def test_a_mask_is_the_same_drawn_whole_or_by_tile(bits, queries, monkeypatch):
    monkeypatch.setattr(keep, "BITS_BESIDE_A_QUERY", bits)
    jax.clear_caches()
    query, key, value = operands(queries=queries, keys=40)
    with jax.set_mesh(mesh := make_mesh()):
        got = with_gradients(attention)(place(query, mesh, None, "model"), key, value)
    jax.clear_caches()
    assert_all_close(got, with_gradients(dense)(query, key, value))


def test_values_of_another_depth():
    assert_matches_dense(operands(heads=6, value_depth=5))


@pytest.mark.parametrize("keys", [12, 40, 100], ids=["one tile", "whole rows", "squares"])
def test_the_accelerator_tiles_match_dense(accelerator_tiles, keys):
    assert_matches_dense(operands(batch=3, heads=4, keys=keys), return_residual=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_accumulates_in_float32(dtype):
    # A running sum of 3,000 equal weights would stall in either dtype.
    query, key, value = operands(queries=40, keys=3000)
    args = [x.astype(dtype) for x in (query * 0, key, value + 1)]
    want = with_gradients(dense)(*map(np.float32, args))
    for have, exact in zip(with_gradients(attention)(*args), want, strict=True):
        assert have.dtype == dtype
        worst = np.abs(np.float32(have) - exact).max()
        assert worst <= 2 * float(jnp.finfo(dtype).eps) * np.abs(exact).max()


def test_an_accelerator_does_not_round_the_scaled_query(accelerator_tiles):
    query, key, value = operands(depth=128)
    args = [x.astype(jnp.bfloat16) for x in (4 * query, 4 * key, value)]
    exact = dense(*map(np.float32, args), dropout_rate=0.0)
    with allow_promotion():
        theirs = jax.nn.dot_product_attention(*args)
    assert error(attention(*args, dropout_rate=0.0), exact) < 1.2 * error(theirs, exact)


def test_products_that_round_cost_no_more_than_in_the_dense_formula(accelerator_tiles, monkeypatch):
    query, key, value = operands(depth=64)
    args = query, key + 3, value + 3
    exact = with_gradients(dense, dropout_rate=0.0)(*args)[1]

    def rounding(original):
        def product(left, right, *args, **kwargs):
            rounded = [lax.reduce_precision(x, 8, 7) for x in (left, right)]
            return original(*rounded, *args, **kwargs)

        return product

    monkeypatch.setattr(lax, "dot_general", rounding(lax.dot_general))
    monkeypatch.setattr(jnp, "dot", rounding(jnp.dot))
    jax.clear_caches()
    assert 1e-3 < error(with_gradients(attention, dropout_rate=0.0)(*args)[1], exact) < 0.02


def test_float64(x64):
    args = [x.astype(np.float64) for x in operands()]
    options = {"is_causal": True, "query_offset": np.int64(5), "local_window_size": 20}
    assert_all_close(*(with_gradients(f, **options)(*args) for f in (attention, dense)), 1e-12)


def test_second_derivatives():
    query, key, value = operands(batch=1, queries=40, keys=40)

    def curvature(function):
        def loss(t):
            options = {"scale": t[2], "score_fn": relative_bias(t[3] * normal(2, 4))}
            out, residual = function(
                query * t[0],
                key + t[1] * value,
                value,
                is_causal=True,
                return_residual=True,
                **options,
            )
            return jnp.sum(out**2) + jnp.sum(jnp.sin(residual))

        t = jnp.array([1.0, 0.5, 0.3, 0.7])
        return jax.jit(lambda: (jax.hessian(loss)(t), jax.jacrev(jax.grad(loss))(t)))()

    np.testing.assert_allclose(curvature(attention), curvature(dense), rtol=1e-4)


def test_forward_mode():
    args, options = operands(), PATTERNS["causal mask"](70, 100) | {"return_residual": True}
    ours = functools.partial(attention, forward_mode=True, **options)
    jvp = jax.jit(jax.jvp, static_argnums=0)
    want = jvp(functools.partial(dense, **options), args, args)
    assert_all_close(jax.tree.leaves(jvp(ours, args, args)), jax.tree.leaves(want))
    assert_matches_dense(args, forward_mode=True, **options)


def test_lowers_for_accelerators():
    args = [x.astype(jnp.bfloat16) for x in (*operands(), normal(70, 100))]
    lower_for_accelerators(with_gradients(attention, is_causal=True), *args)


IDS = np.arange(128)[None] // 32


@pytest.fixture
def visited(monkeypatch):
    """A list that gains an entry whenever a running program works on a tile of 32 by 32."""
    starts, original = [], Weights.keep

    def noting(weights, tile):
        jax.debug.callback(starts.append, tile.start)
        return original(weights, tile)

    monkeypatch.setattr(Weights, "keep", noting)
    monkeypatch.setattr(tile_sizes, "for_cpu", lambda call: Grid.of(call, (1, 1, 32, 32), True))
    jax.clear_caches()
    yield starts
    jax.clear_caches()


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({}, 16),
        ({"is_causal": True}, 10),
        ({"mask": np.tri(128, dtype=bool)}, 10),
        ({"segment_ids": IDS}, 4),
        ({"key_value_seq_lengths": [40], "query_seq_lengths": [90]}, 6),
        ({"local_window_size": (31, 0)}, 7),
    ],
    ids=["plain", "causal", "mask", "segments", "lengths", "window"],
)
def test_hidden_tiles_are_skipped_in_both_passes(options, tiles, visited):
    jax.block_until_ready(with_gradients(attention, **options)(*operands(1, 128, 128, 1, 1)))
    jax.effects_barrier()
    assert len(visited) == 2 * tiles


def test_under_vmap_tiles_that_every_example_hides_are_skipped(visited):
    args, lengths = operands(1, 128, 128, 1, 1), np.int32([[20], [50]])

    def run(attend):
        return jax.vmap(lambda n: with_gradients(attend, key_value_seq_lengths=n)(*args))(lengths)

    assert_all_close(run(attention), run(dense))
    jax.effects_barrier()
    assert len(visited) == 2 * 8
