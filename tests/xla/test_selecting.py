"""Arrays large enough for the select that works on bits, beside `jnp.where`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType

import jdrop
from tests.support import KEY, assert_same, collectives, make_mesh, normal, place

SHAPE = (8, 64, 128)
KEEP = np.asarray(jdrop.draw_mask(KEY, SHAPE, 0.5).unpack())


def dropout(x, **options):
    return jdrop.dropout(KEY, x, 0.5, **options)[0]


def plain_dropout(x):
    return jnp.where(KEEP, x, 0) * 2


def awkward(dtype, seed=0):
    values = [np.nan, np.inf, -np.inf, -0.0, 0.0, -1.5, 3.0, np.finfo(dtype).min / 2]
    return np.random.default_rng(seed).choice(np.array(values, dtype), SHAPE)


def assert_same_signs(got, want):
    assert_same(got, want)
    assert_same(np.signbit(got), np.signbit(want))


def test_this_size_takes_the_minimum_on_a_cpu_alone():
    traced = jax.jit(dropout).trace(normal(*SHAPE))
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.minimum" in text) == (platform == "cpu")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_kind_of_value_is_kept_or_cleared(dtype):
    x, previous = awkward(dtype), awkward(dtype, seed=1)
    with jax.enable_x64(dtype == np.float64):
        y, pull_back = jax.vjp(dropout, x)
        assert_same_signs(y, np.where(KEEP, x, 0) * 2)
        assert_same_signs(pull_back(previous)[0], np.where(KEEP, previous, 0) * 2)
        assert_same_signs(jdrop.zoneout(KEY, previous, x, 0.5)[0], np.where(KEEP, x, previous))


@pytest.mark.parametrize("forward_mode", [False, True])
def test_second_derivatives_follow_the_mask(forward_mode):
    def curvature(function):
        slope = jax.grad(lambda x: (function(x) ** 2).sum())
        return jax.grad(lambda x: slope(x).sum())(normal(*SHAPE))

    got = curvature(lambda x: dropout(x, forward_mode=forward_mode))
    assert_same(got, curvature(plain_dropout))


def test_tangents_follow_the_mask():
    def zoneout(previous, new):
        return jdrop.zoneout(KEY, previous, new, 0.5, forward_mode=True)[0]

    a, b = normal(*SHAPE), normal(*SHAPE, seed=1)
    got = jax.jvp(lambda x: dropout(x, forward_mode=True), (a,), (b,))
    assert_same(got, jax.jvp(plain_dropout, (a,), (b,)))
    assert_same(jax.jvp(zoneout, (a, b), (b, a))[1], np.where(KEEP, a, b))
    assert_same(jax.grad(lambda old: zoneout(old, b).sum())(a), np.float32(~KEEP))


def test_it_maps_over_masks_alone_and_passes_checkify():
    x, masks = normal(*SHAPE), np.stack([KEEP, ~KEEP])
    run = checkify.checkify(
        jax.vmap(lambda mask: jdrop.apply_mask(mask, x, 0.5)), checkify.all_checks
    )
    error, got = run(masks)
    error.throw()
    assert_same(got, np.where(masks, x, 0) * 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_it_stays_sharded(kind):
    x = place(normal(*SHAPE), make_mesh(kind), "data", None, "model")
    compiled = jax.jit(lambda x: jax.vjp(dropout, x)[1](x)[0]).lower(x).compile()
    assert not collectives(compiled)
    assert_same(compiled(x), plain_dropout(normal(*SHAPE)))


@pytest.mark.parametrize("forward_mode", [False, True])
def test_each_shard_of_a_shard_map_takes_it(forward_mode):
    def gradient(x):
        return jax.grad(lambda x: dropout(x, axis_name=(), forward_mode=forward_mode).sum())(x)

    mesh = make_mesh(shape=(8,), names=("data",))
    x = place(normal(64, *SHAPE[1:]), mesh, "data")
    got = jax.jit(jax.shard_map(gradient, mesh=mesh, out_specs=jax.P("data")))(x)
    assert_same(got, np.tile(np.float32(2 * KEEP), (8, 1, 1)))
