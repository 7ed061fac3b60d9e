"""`convert` under and round every transform. The reference is `draw_mask`, called by hand."""

import functools
import itertools

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.random import bernoulli

import jdrop
from tests.support import (
    KEY,
    assert_same,
    collectives,
    lower_for_accelerators,
    make_mesh,
    mesh_kinds,
    normal,
    place,
)

pytestmark = pytest.mark.filterwarnings("error:jdrop")
X = normal(4, 32)
KEYS = jax.random.split(KEY, 4)


def by_hand(key, p, shape):
    return jdrop.draw_mask(key, shape, 1 - p, axis_name=()).unpack()


def drop(draw, key, x, p=0.75):
    return jnp.where(draw(key, p, x.shape), x, 0)


def in_scan(draw, x):
    return lax.scan(lambda x, key: (x + drop(draw, key, x), None), x, KEYS)[0]


def in_while(draw, x):
    def step(state):
        return state[0] + 1, state[1] + drop(draw, jax.random.fold_in(KEY, state[0]), state[1])

    return lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]


def in_custom_vjp(draw, x):
    """Its backward rule draws again, and marks the gradient so that a lost rule shows."""

    @jax.custom_vjp
    def layer(key, x):
        return drop(draw, key, x)

    layer.defvjp(lambda k, x: (layer(k, x), k), lambda k, g: (None, 3 * drop(draw, k, g)))
    return layer(KEY, x)


def in_reversible_layer(draw, x):
    def block(x):
        return in_scan(draw, x)

    layer = jax.custom_vjp(block)
    layer.defvjp(lambda x: (block(x), x), lambda x, g: jax.vjp(block, x)[1](g), optimize_remat=True)
    return layer(x)


def beside_custom_vjp(draw, x):
    """Only the backward rule of this `custom_vjp` draws."""
    gate = jax.custom_vjp(lambda x: x)
    gate.defvjp(lambda x: (x.value, None), lambda _, g: (drop(draw, KEY, g),), symbolic_zeros=True)
    return jax.jit(gate)(x) + lax.stop_gradient(drop(draw, KEY, x))


def in_custom_jvp(draw, x):
    layer = jax.custom_jvp(functools.partial(drop, draw, KEY))
    layer.defjvps(lambda t, *_: 3 * drop(draw, KEY, t))
    return layer(x)


def in_custom_vmap(draw, x):
    layer = jax.custom_batching.custom_vmap(functools.partial(drop, draw, KEY))
    layer.def_vmap(lambda _, __, x: (3 * drop(draw, KEY, x), True))
    return layer(x)


def in_linear_call(draw, x):
    def linear(_, x):
        return drop(draw, KEY, x)

    return jax.custom_derivatives.linear_call(linear, linear, (), x)


def in_linear_solve(draw, x):
    def solve(_, x):
        return x / (1 + drop(draw, KEY, jnp.ones_like(x)))

    return lax.custom_linear_solve(lambda x: x + drop(draw, KEY, x), x, solve, symmetric=True)


def with_policy(policy):
    return lambda draw, x: jax.checkpoint(functools.partial(in_scan, draw), policy=policy)(x)


INSIDE = {
    "jit": lambda draw, x: jax.jit(functools.partial(drop, draw))(KEY, x, 0.75),
    "scan": in_scan,
    "cond": lambda draw, x: lax.cond(x[0, 0] < 9, lambda: drop(draw, KEY, x), lambda: x),
    "remat": with_policy(None),
    "remat that saves": with_policy(jax.checkpoint_policies.everything_saveable),
    "vmap": lambda draw, x: jax.vmap(functools.partial(drop, draw))(KEYS, x),
    "differentiated p": lambda draw, x: drop(draw, KEY, x, 0.75 + 0 * x[0, 0]),
    "custom_vjp": in_custom_vjp,
    "reversible": in_reversible_layer,
    "backward rule": beside_custom_vjp,
    "custom_jvp": in_custom_jvp,
    "linear_call": in_linear_call,
    "linear_solve": in_linear_solve,
}


def both_passes(fn):
    def run(x):
        y, pull_back = jax.vjp(fn, x)
        return y, pull_back(x)

    return run


@pytest.mark.parametrize("name", INSIDE)
def test_both_passes_with_grad_inside_or_outside(name):
    model = functools.partial(INSIDE[name], bernoulli)
    want = jax.jit(both_passes(functools.partial(INSIDE[name], by_hand)))(X)
    for run in (both_passes(jdrop.convert(model)), jdrop.convert(both_passes(model))):
        assert_same(jax.jit(run)(X), want)


@pytest.mark.parametrize("model", [in_while, in_custom_jvp])
def test_jvp_inside_or_outside(model):
    def jvp(fn):
        return lambda x: jax.jvp(fn, (x,), (x,))

    want = jvp(functools.partial(model, by_hand))(X)
    assert_same(jvp(jdrop.convert(functools.partial(model, bernoulli)))(X), want)
    assert_same(jdrop.convert(jvp(functools.partial(model, bernoulli)))(X), want)


def test_a_rule_that_closes_over_a_key_needs_convert_outside_grad():
    def loss(x, key):
        layer = jax.custom_jvp(functools.partial(drop, bernoulli, key))
        layer.defjvps(lambda t, *_: drop(bernoulli, key, t))
        return layer(x).sum()

    assert_same(jdrop.convert(jax.grad(loss))(X, KEY), drop(by_hand, KEY, np.ones_like(X)))
    with pytest.raises(jax.errors.UnexpectedTracerError):  # As under `jit`.
        jax.grad(jdrop.convert(loss))(X, KEY)


def test_custom_vmap_rule():
    got = jax.vmap(jdrop.convert(functools.partial(in_custom_vmap, bernoulli)))(X)
    assert_same(got, 3 * drop(by_hand, KEY, X))


@pytest.mark.parametrize("model", [in_scan, in_custom_vjp, in_custom_jvp])
def test_disable_jit_changes_no_mask(model):
    want = jax.jit(both_passes(functools.partial(model, by_hand)))(X)
    with jax.disable_jit():
        assert_same(both_passes(jdrop.convert(functools.partial(model, bernoulli)))(X), want)


@pytest.mark.parametrize("mode", ["low", "high"])
@pytest.mark.parametrize("batch", [(2, 2, 2), (2, 1, 3)])
def test_nested_vmaps_give_each_key_its_own_mask(batch, mode):
    keys = jax.random.split(KEY, batch)
    masks = jax.vmap(lambda key: by_hand(key, 0.5, (2, 9)))(keys.ravel()).reshape(*batch, 2, 9)
    for outer, middle in itertools.product(range(3), range(2)):
        draw = functools.partial(bernoulli, shape=(2, 9), mode=mode)
        draw = jax.vmap(jax.vmap(jax.vmap(draw), middle), outer)
        same_layout = jax.vmap(jax.vmap(jax.vmap(lambda mask: mask), middle), outer)
        assert_same(jdrop.convert(draw)(keys), same_layout(masks))


def test_vmap_over_rates_goes_outside():
    ps = jnp.array([0.25, 0.5, 0.875])
    draw = functools.partial(bernoulli, KEY, shape=(3,))
    assert_same(jax.vmap(jdrop.convert(draw))(ps), jnp.stack([by_hand(KEY, p, (3,)) for p in ps]))
    with pytest.warns(UserWarning, match="vmap over rates goes outside"):
        assert_same(jdrop.convert(jax.vmap(draw))(ps), jax.vmap(draw)(ps))


@pytest.mark.parametrize(
    "key", [jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")], ids=["legacy", "rbg"]
)
def test_any_key(key):
    assert_same(jdrop.convert(bernoulli)(key, 0.5, (70,)), by_hand(key, 0.5, (70,)))


def test_one_probability_of_any_shape_or_dtype(x64):
    draw = jdrop.convert(bernoulli)
    for p in (np.full((1, 1), 0.75), jnp.bfloat16(0.75), np.float16(0.75), np.float32(0.75)):
        assert_same(draw(KEY, p, (3, 40)), by_hand(KEY, 0.75, (3, 40)))
    assert_same(draw(KEY), by_hand(KEY, 0.5, ()))


def test_probabilities_at_and_beyond_the_ends():
    draw = jax.jit(jdrop.convert(lambda p: bernoulli(KEY, p, (999,))))
    for p in (0.0, 1.0, -0.5, 1.5, np.nan, np.inf):
        assert_same(draw(p), bernoulli(KEY, p, (999,)))


def test_a_tiny_probability_keeps_its_value():
    """In float32, 1 - 2**-26 is 1. Sixteen hits are expected, and 4 to 36 have all but 1e-4."""
    count = jdrop.convert(lambda key: bernoulli(key, 2.0**-26, (2**12, 2**12)).sum())
    assert 4 <= lax.map(count, jax.random.split(KEY, 64)).sum() <= 36


@pytest.mark.parametrize("p", [0.001, 0.0078, 0.0079, 0.3, 0.999])
def test_share_kept(p):
    n = 2**20
    kept = jdrop.convert(bernoulli)(KEY, jnp.float32(p), (2**10, 2**10)).sum()
    assert abs(kept.item() - n * p) < 4 * np.sqrt(n * p * (1 - p))


def test_nothing_else_changes():
    def _bernoulli(key):
        return jax.random.uniform(key, (40,)) < 0.5

    def others(key):
        signs = jax.random.rademacher(key, (40,))
        return signs, jax.random.normal(key, (40,)), jax.jit(_bernoulli)(key)

    got, _ = jdrop.convert(lambda key: (others(key), bernoulli(key)))(KEY)
    assert_same(got, others(KEY))


def test_effects_survive():
    seen, total = [], jax.new_ref(jnp.zeros(32))

    def fn(total):
        jax.debug.callback(seen.append, 1)
        total[...] += drop(bernoulli, KEY, X[0])

    jdrop.convert(fn)(total)
    jax.jit(jdrop.convert(fn))(total)
    jax.effects_barrier()
    assert len(seen) == 2
    assert_same(total[...], 2 * drop(by_hand, KEY, X[0]))


def test_key_reuse_is_still_caught():
    once, twice = jdrop.convert(bernoulli), jdrop.convert(lambda k: bernoulli(k) & bernoulli(k))
    with jax.debug_key_reuse(True):
        jax.jit(once)(jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(twice)(jax.random.key(0))


def test_a_probability_for_each_element_is_left_with_a_warning():
    def fn(key):
        return bernoulli(key, jnp.linspace(0, 1, 64)), bernoulli(key, 0.5, (64,))

    line = fn.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"test_convert.py:{line} as it is.*several"):
        assert_same(jdrop.convert(fn)(KEY), (fn(KEY)[0], by_hand(KEY, 0.5, (64,))))


def test_a_draw_that_grad_splits_leaves_both_passes_alike():
    def loss(x):
        step = jax.checkpoint(lambda x, p: (drop(bernoulli, KEY, x, p), None))
        return lax.scan(step, x, jnp.array([0.5, 0.75]))[0].sum()

    layer = jax.custom_vjp(loss)
    layer.defvjp(lambda x: (loss(x), x), lambda x, g: jax.vjp(loss, x)[1](g))
    ours = by_hand(KEY, 0.5, X.shape).astype("float32")
    assert_same(jax.grad(jdrop.convert(loss))(X), ours)

    if jax.__version_info__ >= (0, 12, 2):  # It no longer splits the draw.
        value, gradient = jdrop.convert(jax.value_and_grad(loss))(X)
        assert_same((value, gradient), (jdrop.convert(loss)(X), ours))
        assert_same(jax.grad(jdrop.convert(layer))(X), ours)
        return
    with pytest.warns(UserWarning, match="split it in two|leaves all of fn"):
        assert_same(jdrop.convert(jax.grad(loss))(X), jax.grad(loss)(X))
    with pytest.raises(ValueError, match="cannot give both passes one mask"):
        jax.grad(jdrop.convert(layer))(X)


def test_a_long_key_is_left_with_a_warning():
    def words(key, shape):
        return jnp.broadcast_to(key[0] * np.uint32(2**29), shape)

    impl = jax.extend.random.define_prng_impl(
        key_shape=(8,),
        seed=lambda seed: jnp.full(8, seed, "uint32"),
        split=None,
        random_bits=lambda key, _, shape: words(key, shape),
        fold_in=None,
    )
    key = jax.random.key(3, impl=impl)
    with pytest.warns(UserWarning, match="longer than the four words"):
        assert_same(jdrop.convert(bernoulli)(key, 0.5, (3,)), np.ones(3, bool))


def test_a_symbolic_shape_is_left_with_a_warning():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32"), "float32")
    fn = functools.partial(drop, bernoulli, KEY)
    with pytest.warns(UserWarning, match="symbolic"):
        exported = jax.export.export(jax.jit(jdrop.convert(fn)))(x)
    assert_same(exported.call(X), fn(X))


def test_a_kernel_is_left_with_a_warning():
    from jax.experimental import pallas as pl

    def kernel(out):
        out[...] = bernoulli(jax.random.key(0), 0.5, (8, 128)).astype("int32")

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), "int32"), interpret=True)
    with pytest.warns(UserWarning, match="inside a pallas_call"):
        assert_same(jdrop.convert(call)(), call())


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3"])
def test_what_a_future_flag_encloses_is_left_with_a_warning(flag):
    def fn(x):
        return jax.checkpoint(functools.partial(in_custom_vjp, bernoulli))(x)

    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        with pytest.warns(UserWarning, match="inside a call_hi_primitive"):
            assert_same(jdrop.convert(fn)(X), drop(bernoulli, KEY, X))
    finally:
        jax.config.update(flag, before)


def test_debug_nans_still_works():
    with jax.debug_nans(True):
        jdrop.convert(lambda x: jnp.var(drop(bernoulli, KEY, x)))(X)
        with pytest.raises(FloatingPointError):
            jdrop.convert(lambda x: jnp.log(drop(bernoulli, KEY, x)))(X)


def test_accelerators():
    lower_for_accelerators(both_passes(jdrop.convert(functools.partial(in_scan, bernoulli))), X)


def test_layers_share_one_program():
    """So JAX differentiates and lowers it once, however deep the model is."""
    layer = jax.jit(lambda key, x: jax.nn.relu(drop(bernoulli, key, x)))

    def functions(depth):
        def model(x):
            for key in jax.random.split(KEY, depth):
                x = drop(bernoulli, key, layer(key, x))
            return x.sum()

        return jax.jit(jax.grad(jdrop.convert(model))).lower(X).as_text().count("func.func")

    assert functions(48) == functions(3)


def test_finding_nothing_warns():
    with pytest.warns(UserWarning, match="found no jax.random.bernoulli") as caught:
        assert_same(jdrop.convert(jax.nn.relu)(X), np.maximum(X, 0))
    assert caught[0].filename == __file__


@mesh_kinds
def test_sharded_masks_are_the_unsharded_ones_and_need_no_traffic(kind):
    mesh, x = make_mesh(kind), normal(8, 128)
    spec = jax.P("data", "model") if kind == jax.sharding.AxisType.Explicit else None

    def fn(key, x):
        return x * bernoulli(key, 0.75, x.shape, out_sharding=spec).astype(x.dtype)

    with jax.set_mesh(mesh):
        sharded = place(x, mesh, "data", "model")
        compiled = jax.jit(jdrop.convert(fn)).lower(KEY, sharded).compile()
        got = compiled(KEY, sharded)
    assert got.sharding == sharded.sharding and not collectives(compiled)
    assert_same(got, drop(by_hand, KEY, x))


@pytest.mark.parametrize("in_context", [True, False])
def test_vmap_over_sharded_keys(in_context):
    mesh = make_mesh()
    fn = jax.vmap(functools.partial(drop, bernoulli))
    args = place(KEYS, mesh, "data"), place(X, mesh, "data")
    with jax.set_mesh(mesh if in_context else None):
        got = jax.jit(jdrop.convert(fn))(*args)
    assert got.sharding.is_equivalent_to(args[1].sharding, 2)
    assert_same(got, jax.vmap(functools.partial(drop, by_hand))(KEYS, X))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axes", [{"data"}, {"data", "model"}], ids=["partial", "whole"])
def test_shard_map_inside_or_outside(axes, check_vma):
    """A key for each shard gives a mask for each, and one key gives one mask, as before."""
    mesh = make_mesh()
    spec = jax.P("data")
    mapped = functools.partial(
        jax.shard_map, in_specs=spec, out_specs=spec, axis_names=axes, check_vma=check_vma
    )

    def layer(draw, keys, x):
        return drop(draw, keys[0], x) + in_custom_vjp(draw, x)

    def run(fn):
        return jax.jit(lambda keys, x: both_passes(functools.partial(fn, keys))(x))(*args)

    model = functools.partial(layer, bernoulli)
    with jax.set_mesh(mesh):
        args = place(KEYS, mesh, "data"), place(X, mesh, "data")
        want = run(mapped(functools.partial(layer, by_hand)))
        assert_same(run(jdrop.convert(mapped(model))), want)
        assert_same(run(mapped(jdrop.convert(model))), want)


def test_nested_shard_maps():
    def model(draw):
        inner = jax.shard_map(
            lambda x: drop(draw, jax.random.fold_in(KEY, lax.axis_index("model")), x),
            in_specs=jax.P(None, "model"),
            out_specs=jax.P(None, "model"),
            axis_names={"model"},
        )
        return jax.shard_map(
            inner, in_specs=jax.P("data"), out_specs=jax.P("data"), axis_names={"data"}
        )

    with jax.set_mesh(mesh := make_mesh()):
        x = place(X, mesh, "data", "model")
        assert_same(jax.jit(jdrop.convert(model(bernoulli)))(x), jax.jit(model(by_hand))(x))


def test_pmap_inside_or_outside():
    model = functools.partial(drop, bernoulli)
    want = jax.vmap(functools.partial(drop, by_hand))(KEYS, X)
    assert_same(jdrop.convert(jax.pmap(model))(KEYS, X), want)
    assert_same(jax.pmap(jdrop.convert(model))(KEYS, X), want)
