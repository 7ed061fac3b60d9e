"""Blockwise attention against the dense formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdrop
from jdrop._attention import tiles as _tiles
from jdrop._core import meshes
from tests.support import (
    KEY,
    assert_close,
    collectives,
    lower_for_accelerators,
    make_mesh,
    mesh_kinds,
    normal,
    place,
)

attention = functools.partial(jdrop.dot_product_attention, dropout_key=KEY, dropout_rate=0.25)


def operands(batch=2, queries=70, keys=100, heads=2, key_heads=2, depth=8, value_depth=8):
    return (
        normal(batch, queries, heads, depth, seed=1),
        normal(batch, keys, key_heads, depth, seed=2),
        normal(batch, keys, key_heads, value_depth, seed=3),
    )


def dense(query, key, value, bias=None, *, dropout_key=KEY, dropout_rate=0.25, **options):
    (_, queries, heads, depth), keys = query.shape, key.shape[1]
    key, value = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (key, value))
    logits = jnp.einsum("bthd,bshd->bhts", query, key) * options.pop("scale", depth**-0.5)
    t, s = np.ogrid[:queries, :keys]
    left, right = options.pop("local_window_size", (queries, keys))
    seen = options.pop("mask", True) & (s >= t - left) & (s <= t + right)
    seen = seen & ((s <= t) | (not options.pop("is_causal", False)))
    seen = seen & (s < np.reshape(options.pop("key_value_seq_lengths", keys), (-1, 1, 1, 1)))
    if "segment_ids" in options:
        of_queries, of_keys = options.pop("segment_ids")
        seen = seen & (of_queries[:, None, :, None] == of_keys[:, None, None, :])
    logits = logits if bias is None else logits + bias
    weights = jax.nn.softmax(jnp.where(seen, logits, jnp.finfo(logits.dtype).min))
    weights *= t < np.reshape(options.pop("query_seq_lengths", queries), (-1, 1, 1, 1))
    shape = (1, 1, queries, keys) if options.pop("broadcast_dropout", False) else logits.shape
    keep = jdrop.draw_mask(dropout_key, shape, dropout_rate).unpack()
    assert not options
    return jnp.einsum("bhts,bshd->bthd", jnp.where(keep, weights / (1 - dropout_rate), 0), value)


def with_gradients(function, **options):
    def run(*args):
        out, pull_back = jax.vjp(functools.partial(function, **options), *args)
        return out, *pull_back(normal(*out.shape).astype(out.dtype))

    return jax.jit(run)


def assert_matches_dense(args, forward_mode=False, **options):
    got = with_gradients(attention, forward_mode=forward_mode, **options)(*args)
    for have, want in zip(got, with_gradients(dense, **options)(*args), strict=True):
        assert_close(have, want)


@pytest.fixture(scope="module", autouse=True)
def small_tiles():
    """Makes small inputs span many tiles, over examples and heads too unless sharded."""
    with pytest.MonkeyPatch.context() as patch:
        for platform in ("_CPU", "_ACCELERATOR"):
            patch.setattr(_tiles, f"{platform}_TILE", 1024)
            patch.setattr(_tiles, f"{platform}_SIDE", 32)
        patch.setattr(meshes, "may_be_sharded", lambda: not jax.sharding.get_abstract_mesh().empty)
        jax.clear_caches()
        yield
    jax.clear_caches()


RANDOM_MASK = normal(2, 1, 70, 100) > -0.5
EMPTY_ROWS = RANDOM_MASK & (np.arange(70) % 9 > 0)[:, None]
SEGMENTS = (np.tile(np.arange(70) // 20, (2, 1)), np.arange(200).reshape(2, 100) % 100 // 30)
OPTIONS = {
    "plain": {},
    "no dropout": {"dropout_rate": 0.0},
    "causal, scaled": {"is_causal": True, "scale": 0.7},
    "window": {"local_window_size": (33, 5)},
    "causal window": {"local_window_size": (10, 10), "is_causal": True},
    "shared mask": {"broadcast_dropout": True},
    "empty rows": {"mask": EMPTY_ROWS},
    "empty causal rows": {"mask": EMPTY_ROWS, "is_causal": True, "dropout_rate": 0.0},
    "lengths": {"query_seq_lengths": [70, 31], "key_value_seq_lengths": [45, 100]},
    "segments": {"segment_ids": SEGMENTS},
    "forward mode": {"forward_mode": True, "is_causal": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_match_dense(name):
    assert_matches_dense(operands(), **OPTIONS[name])


SHAPES = {
    "one token": {"queries": 1, "keys": 1},
    "decoding": {"queries": 1, "keys": 1500},
    "whole rows": {"queries": 130, "keys": 20},
    "grouped, other depth": {"heads": 6, "key_heads": 2, "value_depth": 5},
    "packed along queries": {"batch": 4, "queries": 96, "keys": 40},
    "packed along heads": {"batch": 3, "heads": 64, "key_heads": 64, "queries": 7, "keys": 9},
    "packed along batch": {"batch": 96, "queries": 7, "keys": 9},
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_match_dense(name):
    assert_matches_dense(operands(**SHAPES[name]))


@pytest.mark.parametrize("shape", [(2, 4, 70, 100), (4, 1, 100), (2, 1, 70, 1)])
def test_bias_gets_its_gradient(shape):
    assert_matches_dense((*operands(heads=4), normal(*shape)))


def test_a_large_bias_does_not_overflow_in_padded_rows():
    results = with_gradients(attention)(*operands(), np.full(100, 500, np.float32))
    assert all(np.isfinite(x).all() for x in results)


def test_queries_past_the_window_give_the_mean_of_the_values():
    assert_matches_dense(operands(queries=130, keys=40), local_window_size=(3, 3), dropout_rate=0.0)


def test_agrees_with_jax_nn():
    query, key, value = operands(heads=4)
    options = {
        "is_causal": True,
        "local_window_size": 40,
        "query_seq_lengths": np.int32([70, 50]),
        "key_value_seq_lengths": np.int32([80, 45]),
        "return_residual": True,
    }
    out, residual = jdrop.dot_product_attention(query, key, value, **options)
    want = jax.nn.dot_product_attention(query, key, value, **options)
    assert_close(out, want[0])
    assert_close(residual[:, :50], want[1][:, :50])
    named = jdrop.dot_product_attention(query, key, value, implementation="xla", **options)
    np.testing.assert_array_equal(named[0], want[0])
    unbatched = query[0], key[0], value[0]
    assert_close(jdrop.dot_product_attention(*unbatched), jax.nn.dot_product_attention(*unbatched))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_accumulates_in_float32(dtype):
    # A running sum of 3,000 equal weights would stall in either dtype.
    query, key, value = (x.astype(dtype) for x in operands(queries=40, keys=3000))
    args = (query * 0, key, value + 1)
    got = with_gradients(attention)(*args)
    want = with_gradients(dense)(*(x.astype(np.float32) for x in args))
    for have, exact in zip(got, want, strict=True):
        assert have.dtype == dtype
        error = np.abs(have.astype(np.float32) - exact).max()
        assert error <= 2 * float(jnp.finfo(dtype).eps) * np.abs(exact).max()


def test_float64(x64):
    args = [x.astype(np.float64) for x in operands()]
    for have, want in zip(*(with_gradients(f)(*args) for f in (attention, dense)), strict=True):
        np.testing.assert_allclose(have, want, atol=1e-12)


def test_traced_rate_and_flag():
    args = operands()
    run = jax.jit(lambda rate, flag: attention(*args, dropout_rate=rate, deterministic=flag))
    assert_close(run(0.25, False), dense(*args))
    assert_close(run(0.25, True), dense(*args, dropout_rate=0.0))
    assert not run(1.0, False).any()
    assert np.isnan(run(1.5, False)).all()
    assert not any(x.any() for x in with_gradients(attention, dropout_rate=1)(*args))


def test_second_derivatives_and_the_gradient_of_scale():
    query, key, value = operands(batch=1, queries=40, keys=40)

    def curvature(function):
        def loss(t):
            return jnp.sum(function(query * t[0], key + t[1] * value, value, scale=t[2]) ** 2)

        t = jnp.array([1.0, 0.5, 0.3])
        return jax.jit(lambda: (jax.hessian(loss)(t), jax.jacrev(jax.grad(loss))(t)))()

    np.testing.assert_allclose(curvature(attention), curvature(dense), rtol=1e-4)


def test_forward_mode_gives_tangents():
    args = operands()
    jvp = jax.jit(jax.jvp, static_argnums=0)
    got = jvp(functools.partial(attention, forward_mode=True), args, args)
    assert_close(got, jvp(dense, args, args))


@pytest.mark.parametrize("transform", ["vmap", "pmap", "scan"])
def test_mapping_over_keys_equals_a_loop(transform):
    args, keys = operands(), jax.random.split(KEY, 2)

    def gradient(function, key):
        remat = jax.checkpoint(lambda q: function(q, *args[1:], dropout_key=key, is_causal=True))
        return jax.grad(lambda q: (remat(q) ** 2).sum())(args[0])

    run = functools.partial(gradient, attention)
    mapped = {
        "vmap": jax.jit(jax.vmap(run)),
        "pmap": jax.pmap(run, devices=jax.devices("cpu")[:2]),
        "scan": functools.partial(jax.lax.map, run),
    }[transform]
    want = jax.jit(jax.vmap(functools.partial(gradient, dense)))(keys)
    assert_close(mapped(keys), want)


@mesh_kinds
@pytest.mark.parametrize("length", [70, 12])
def test_sharded_batch_and_heads_need_no_collective(kind, length):
    mesh, args = make_mesh(kind), operands(64, length, length, heads=4)
    placed = [place(x, mesh, "data", None, "model") for x in args]

    @jax.jit
    def run(*args):
        out, pull_back = jax.vjp(functools.partial(attention, is_causal=True), *args)
        return out, *pull_back(out)

    with jax.set_mesh(mesh):
        compiled = run.lower(*placed).compile()
        got = compiled(*placed)
    assert not collectives(compiled)
    out, pull_back = jax.vjp(jax.jit(functools.partial(dense, is_causal=True)), *args)
    for have, want in zip(got, (out, *pull_back(out)), strict=True):
        assert have.sharding.is_equivalent_to(placed[0].sharding, 4)
        assert_close(have, want)


def test_a_sharded_sequence_outside_set_mesh_gives_the_same_values():
    args = operands(queries=64, keys=64)
    assert_close(attention(*(place(x, make_mesh(), None, "data") for x in args)), dense(*args))


@pytest.mark.parametrize("shared", [False, True])
def test_shard_map_gives_each_shard_its_mask_unless_it_is_broadcast(shared):
    mesh, args = make_mesh(), operands(batch=4)
    run = jax.shard_map(
        functools.partial(attention, broadcast_dropout=shared),
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
    )

    def reference(*args):
        keys = [KEY if shared else jax.random.fold_in(KEY, i) for i in range(4)]
        shards = [
            dense(*(x[i : i + 1] for x in args), dropout_key=key, broadcast_dropout=shared)
            for i, key in enumerate(keys)
        ]
        return jnp.concatenate(shards)

    def gradient(function):
        return jax.jit(jax.grad(lambda *args: (function(*args) ** 2).sum(), argnums=1))

    assert_close(gradient(run)(*(place(x, mesh, "data") for x in args)), gradient(reference)(*args))


def test_lowers_for_accelerators():
    args = [x.astype(jnp.bfloat16) for x in (*operands(), normal(70, 100))]
    lower_for_accelerators(with_gradients(attention, is_causal=True), *args)


def test_the_accelerator_tiling_matches_dense(monkeypatch):
    monkeypatch.setattr(_tiles, "for_cpu", _tiles.for_accelerator)
    assert_matches_dense(operands(batch=3, heads=4), is_causal=True)


def test_tiles_outside_the_band_are_skipped():
    # A visited tile would multiply its hidden NaN values by a weight of 0.
    query, key, value = operands(queries=128, keys=128)
    value[:, :32] = value[:, 96:] = np.nan
    out = attention(query, key, value, is_causal=True, local_window_size=8)
    assert np.isfinite(out[:, 64:96]).all()


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_axes(empty):
    query, key, value = operands(**{empty: 0})
    np.testing.assert_array_equal(attention(query, key, value), np.zeros_like(query))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": normal(2, 100, 2, 4)}, ValueError, "query and key must agree"),
        ({"value": normal(2, 99, 2, 8)}, ValueError, "key and value must agree"),
        ({"query": normal(2, 70, 3, 8)}, ValueError, "multiple of key's heads"),
        ({"query": normal(70, 8)}, ValueError, r"got query \(70, 8\)"),
        ({"key": KEY}, TypeError, "key must be real floating-point"),
        ({"bias": normal(70, 99)}, ValueError, r"bias has shape \(70, 99\)"),
        ({"mask": normal(70, 100)}, TypeError, "mask must be bool"),
        ({"dropout_rate": 1.5}, ValueError, "dropout_rate must be from 0 to 1, got 1.5"),
        ({"dropout_key": None}, ValueError, "dropout_key is None"),
        ({"dropout_key": 3}, TypeError, "dropout_key must be a PRNG key"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, r"query_seq_lengths must have shape \(2,\)"),
        ({"segment_ids": SEGMENTS[0]}, ValueError, "segment_ids for the keys"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size"),
        ({"implementation": "cudnn"}, ValueError, "has no dropout"),
        ({"implementation": "flash"}, ValueError, "implementation must be one of"),
        ({"axis_name": "data"}, ValueError, "axis_name names 'data'"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        attention(**dict(zip(("query", "key", "value"), operands(), strict=True)) | change)
