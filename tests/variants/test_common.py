"""The core's promises, held against every variant."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_allclose, assert_array_equal

import jdrop
from tests.support import KEY, collectives, lower_for_accelerators, make_mesh, mesh_kinds, place

RATE = 0.25
X, COTANGENT = np.random.default_rng(0).normal(size=(2, 8, 4, 4, 64)).astype(np.float32)


def scaled(x, mask, rate):
    return jnp.where(mask, x / (1 - rate), 0)


def alpha(x, mask, rate):
    floor = -1.6732632423543772 * 1.0507009873554805
    gain = (1 - rate + floor**2 * rate * (1 - rate)) ** -0.5
    return gain * (jnp.where(mask, x, floor) - floor * rate)


def gathered(x, indices, rate):
    return x[np.arange(len(x))[:, None], indices]


def zoneout(key, x, rate, **options):
    return jdrop.zoneout(key, x / 2, x, rate, **options)


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    call: Callable
    reference: Callable
    """The output, from the input, the second result and the rate."""
    shared: bool = True
    custom_vjp: bool = True

    @functools.cache  # noqa: B019
    def with_gradient(self, **options):
        """`(key, x, rate) -> (y, second, gradient)`."""

        def run(key, x, rate=RATE, **more):
            y, pull, second = jax.vjp(
                lambda x: self.call(key, x, rate, **options, **more), x, has_aux=True
            )
            return y, second, pull(y)[0]

        return jax.jit(run)

    @functools.cached_property
    def baseline(self):
        return jax.device_get(self.with_gradient()(KEY, X))


GAUSSIAN = Variant("gaussian", jdrop.gaussian_dropout, lambda x, m, _: x * m, False, False)
TOKEN = Variant("token", jdrop.token_dropout, gathered, custom_vjp=False)
ALPHA = Variant("alpha", jdrop.alpha_dropout, alpha, shared=False)
ZONEOUT = Variant("zoneout", zoneout, lambda x, m, _: jnp.where(m, x, x / 2), shared=False)
VARIANTS = [
    Variant("channel", jdrop.channel_dropout, scaled),
    Variant("path", jdrop.drop_path, scaled),
    Variant("recurrent", jdrop.recurrent_dropout, scaled),
    Variant("block", functools.partial(jdrop.drop_block, block_size=2), scaled),
    ALPHA,
    GAUSSIAN,
    TOKEN,
    ZONEOUT,
]


def over(variants):
    return pytest.mark.parametrize("variant", variants, ids=lambda variant: variant.name)


every = over(VARIANTS)
traceable = over([variant for variant in VARIANTS if variant is not TOKEN])


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=2e-6, atol=2e-6)


def assert_same(actual, expected):
    """Masks and indices match exactly, and floats to rounding."""
    for have, want in zip(actual, expected, strict=True):
        assert (have.shape, have.dtype) == (want.shape, want.dtype)
        (assert_close if want.dtype == np.float32 else assert_array_equal)(have, want)


def assert_all_kept(variant, y, second):
    assert_array_equal(y, X)
    trained = variant.baseline[1]
    assert second.dtype == trained.dtype
    if variant is TOKEN:
        assert_array_equal(second, np.tile(np.arange(4), (8, 1)))
    else:
        assert_array_equal(second, np.ones_like(trained), strict=True)


@every
def test_output_and_gradient_match_the_reference(variant):
    y, second, gradient = variant.baseline
    expected, pull = jax.vjp(lambda x: variant.reference(x, second, RATE), jnp.asarray(X))
    assert_close(y, expected)
    assert_close(gradient, pull(y)[0])
    assert second.std() > 0


@every
def test_eager_with_a_legacy_key_equals_jit(variant):
    assert_same(variant.call(jax.random.key_data(KEY), X, RATE), variant.baseline[:2])


@every
@pytest.mark.parametrize(("rate", "deterministic"), [(RATE, True), (0, False)])
def test_off_needs_no_key_and_draws_nothing(variant, rate, deterministic):
    call = functools.partial(variant.call, rate=rate, deterministic=deterministic)
    assert_all_kept(variant, *call(None, X))
    assert "xor" not in str(jax.make_jaxpr(call)(KEY, X))


@every
def test_rate_one(variant):
    def run(x):
        y, pull, second = jax.vjp(lambda x: variant.call(None, x, 1), x, has_aux=True)
        return y, second, pull(jnp.ones_like(y))[0]

    x = X if variant is ZONEOUT else np.full_like(X, np.nan)
    y, second, gradient = jax.jit(run)(x)
    assert y.shape == ((8, 0, 4, 64) if variant is TOKEN else X.shape)
    assert_array_equal(y, X / 2 if variant is ZONEOUT else 0)
    assert_array_equal(gradient, 0.5 if variant is ZONEOUT else 0)
    assert not second.any()


@traceable
def test_traced_rate_and_flag(variant):
    def run(rate, deterministic=False):
        return variant.with_gradient()(KEY, X, rate, deterministic=deterministic)

    assert_same(run(RATE), variant.baseline)
    for y, second, gradient in (run(0.0), run(RATE, True), run(1.0, True)):
        assert_all_kept(variant, y, second)
        assert_array_equal(gradient, X)
    y, second, gradient = run(1.0)
    assert_array_equal(y, X / 2 if variant is ZONEOUT else 0)
    assert_array_equal(gradient, X / 4 if variant is ZONEOUT else 0)
    assert not second.any()
    for bad in (-0.1, 1.5, np.nan):
        assert np.isnan(run(bad)[0]).all()


@traceable
def test_the_rate_gets_no_gradient(variant):
    slope = jax.jit(jax.grad(lambda rate: (variant.call(KEY, X, rate)[0] ** 2).sum()))
    assert slope(RATE) == 0


@every
def test_half_precision_is_rounded_once(variant):
    x = X.astype(jnp.bfloat16)
    y, second, gradient = variant.with_gradient()(KEY, x)
    assert y.dtype == gradient.dtype == x.dtype
    assert_same([second], variant.baseline[1:2])
    assert_array_equal(y, variant.with_gradient()(KEY, x.astype(np.float32))[0].astype(x.dtype))


@every
def test_float64_has_the_same_mask_and_full_precision(variant):
    expected = variant.baseline[1]
    with jax.enable_x64():
        x = X.astype(np.float64) / 3
        y, second = variant.call(KEY, x, RATE)
        assert y.dtype == np.float64
        assert_allclose(y, variant.reference(x, second, RATE), rtol=1e-13, atol=1e-14)
    assert_same([np.asarray(second).astype(expected.dtype)], [expected])


@every
def test_complex_and_empty_input(variant):
    x = jax.ShapeDtypeStruct(X.shape, np.complex64)
    if variant is ALPHA:
        with pytest.raises(TypeError, match="real floating-point"):
            jax.eval_shape(variant.with_gradient(), KEY, x)
    else:
        y, _, gradient = jax.eval_shape(variant.with_gradient(), KEY, x)
        assert y.dtype == gradient.dtype == np.complex64
    assert variant.call(KEY, X[:0], RATE)[0].shape == (0, *variant.baseline[0].shape[1:])


@every
def test_forward_mode_and_second_derivatives(variant):
    options = {"forward_mode": True} if variant.custom_vjp else {}

    def derivatives(forward, backward):
        gradient = jax.grad(lambda x: (backward(x) ** 3).sum() / 100)
        curvature = jax.grad(lambda x: jnp.vdot(gradient(x), COTANGENT))
        return *jax.jvp(forward, [X], [COTANGENT]), curvature(X)

    def plain(x):
        return variant.reference(x, second, RATE)

    @jax.jit
    def run(key):
        return derivatives(
            lambda x: variant.call(key, x, RATE, **options)[0],
            lambda x: variant.call(key, x, RATE)[0],
        )

    second = variant.baseline[1]
    assert_same(run(KEY), jax.jit(lambda: derivatives(plain, plain))())


@over([variant for variant in VARIANTS if variant.custom_vjp])
def test_the_backward_pass_saves_only_packed_words(variant):
    def pull(x):
        return jax.vjp(lambda x: variant.call(KEY, x, RATE)[0], x)[1]

    saved = [leaf for leaf in jax.tree.leaves(jax.eval_shape(pull, X)) if leaf.ndim]
    assert {leaf.dtype for leaf in saved} == {np.dtype(np.uint32)}
    assert sum(leaf.size for leaf in saved) <= (2 if variant is ZONEOUT else 1) * X.size // 32


@every
@pytest.mark.parametrize("transform", [jax.vmap, functools.partial(jax.pmap, backend="cpu")])
def test_mapping_equals_a_loop_and_axis_name_folds_the_key(variant, transform):
    def run(key, x):
        return variant.call(key, x, RATE, axis_name="copy")

    keys, xs = jax.random.split(KEY), np.stack([X, COTANGENT])
    results = transform(run, axis_name="copy")(keys, xs)
    for index in range(2):
        expected = variant.with_gradient()(jax.random.fold_in(keys[index], index), xs[index])
        assert_same([np.asarray(result)[index] for result in results], expected[:2])


@every
def test_shard_map(variant):
    mesh, stacked = make_mesh(), np.concatenate([X] * 4)
    x, keys = place(stacked, mesh, "data"), place(jax.random.split(KEY, 4), mesh, "data")

    def mapped(function, **options):
        specs = {"in_specs": P("data"), "out_specs": P("data")}
        return jax.jit(jax.shard_map(function, mesh=mesh, **specs, **options))

    def default(x):
        return variant.with_gradient()(KEY, x)

    if variant.shared:
        with pytest.raises(ValueError, match="axis_name is needed"):
            mapped(default)(x)
    jax.eval_shape(mapped(default, check_vma=False), x)

    # The output specs also check that nothing varies along "model", where x is replicated.
    def cases(x, keys):
        named = variant.with_gradient(axis_name="data")(KEY, x) if variant.shared else default(x)
        by_key = variant.with_gradient()(keys[0], x)
        return named, by_key, variant.with_gradient(axis_name=())(KEY, x)

    results = jax.device_get(mapped(cases)(x, keys))
    for shard in range(4):
        shard_keys = jax.random.fold_in(KEY, shard), jax.random.split(KEY, 4)[shard], KEY
        for result, key in zip(results, shard_keys, strict=True):
            pieces = [np.split(array, 4)[shard] for array in result]
            assert_same(pieces, variant.with_gradient()(key, X))

    # A varying key on replicated data.
    jax.eval_shape(mapped(lambda keys: variant.with_gradient()(keys[0], jnp.asarray(X))[0]), keys)


@every
@mesh_kinds
def test_sharded_batch_and_features_need_no_traffic(variant, kind):
    x = place(X, make_mesh(kind), "data", None, None, "model")
    compiled = variant.with_gradient().lower(KEY, x).compile()
    y, second, gradient = compiled(KEY, x)
    assert not collectives(compiled)
    assert y.sharding.is_equivalent_to(x.sharding, 4)
    assert gradient.sharding.is_equivalent_to(x.sharding, 4)
    assert_same([y, second, gradient], variant.baseline)


@every
@mesh_kinds
def test_sharded_inner_axes_and_cut_words_keep_the_values(variant, kind):
    mesh = make_mesh(kind)
    x = place(X, mesh, None, "model", None, "data")
    with jax.set_mesh(mesh):
        assert_same(variant.with_gradient()(KEY, x), variant.baseline)
        for rate in (0, 1):
            jax.eval_shape(lambda x, rate=rate: variant.call(None, x, rate), x)


@every
def test_lowers_for_accelerators(variant):
    lower_for_accelerators(variant.with_gradient(), KEY, X)


@every
def test_bad_input_is_loud(variant):
    with pytest.raises(ValueError, match=r"rate must be from 0 to 1, got 10"):
        variant.call(KEY, X, 10)
    with pytest.raises(ValueError, match="key is None"):
        variant.call(None, X, RATE)
    with pytest.raises(TypeError, match="key must be a PRNG key"):
        variant.call(X, X, RATE)
    with pytest.raises(TypeError, match=r"must be .*floating-point"):
        variant.call(KEY, X.astype(np.int32), RATE)
    with pytest.raises(ValueError, match="axis_name names 'nowhere'"):
        variant.call(KEY, X, RATE, axis_name="nowhere")
