"""Every function under JAX's debugging modes, with awkward rates, keys and types."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.extend.random import define_prng_impl

import jdrop
from jdrop._variants.drop_connect import drop_connect
from jdrop.compat import ascend, mxnet, paddle
from tests.support import KEY, assert_close, assert_same, make_mesh, normal, reference

X = normal(4, 6, 40)


def two_leaves(key, x, rate, **options):
    return sum(jdrop.zoneout(key, (3 * x, 2 * x), (x, x), rate, **options)[0])


def through_bytes(key, x, rate, **options):
    return ascend.do_mask(x, ascend.gen_mask(key, x.shape, 1 - rate, **options), 1 - rate)


def through_mask(key, x, rate, **options):
    return jdrop.apply_mask(jdrop.draw_mask(key, x.shape, rate, **options), x, rate)


def output_of(function, *args):
    return lambda key, x, rate, **options: function(key, x, rate, *args, **options)[0]


FUNCTIONS = {
    "dropout": output_of(jdrop.dropout),
    "channel": output_of(jdrop.channel_dropout),
    "alpha": output_of(jdrop.alpha_dropout),
    "gaussian": output_of(jdrop.gaussian_dropout),
    "block": output_of(jdrop.drop_block, 2),
    "token": output_of(jdrop.token_dropout),
    "connect": output_of(drop_connect),
    "zoneout": two_leaves,
    "draw_mask": through_mask,
    "ascend": through_bytes,
    "mxnet": output_of(mxnet.dropout),
    "paddle": output_of(paddle.dropout),
}
every = pytest.mark.parametrize("name", FUNCTIONS)


def both_passes(name, key, x, rate):
    y, pull_back = jax.vjp(lambda x: FUNCTIONS[name](key, x, rate), x)
    return y, *pull_back(y)


@every
def test_no_false_nan_or_infinity_without_jit(name):
    for rate in (0.25, 1.0):
        want = both_passes(name, KEY, X, rate)
        with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
            got = both_passes(name, KEY, X, rate)
        jax.tree.map(assert_close, got, want)


@every
def test_checkify_objects_only_to_a_bad_rate(name):
    def run(rate):
        if name == "token":  # Its rate is static, and checkify fails on any batched scatter.
            return FUNCTIONS[name](KEY, X, 0.25)
        return both_passes(name, KEY, X, rate)

    checked = jax.jit(checkify.checkify(run, checkify.all_checks))
    for rate in (0.0, 0.25, 1.0):
        assert checked(rate)[0].get() is None
    assert (checked(1.5)[0].get() is None) == (name == "token")


@every
@pytest.mark.parametrize("axis_name", [None, "batch"])
def test_a_key_used_twice_is_reported(name, axis_name):
    def once(key):
        def run(x):
            return FUNCTIONS[name](key, x, 0.25, axis_name=axis_name)

        return jax.vmap(run, axis_name="batch")(X[None]) if axis_name else run(X)

    with jax.debug_key_reuse(True):
        for transform in (jax.jit, lambda function: function):
            key = jax.random.key(1)
            assert np.isfinite(transform(once)(key)).all()
            with pytest.raises(jax.errors.KeyReuseError):
                transform(once)(key)
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda key: (once(key), once(key)))(jax.random.key(1))


@every
def test_a_key_of_eight_words_is_refused(name):
    impl = define_prng_impl(
        key_shape=(8,),
        seed=lambda seed: jnp.full(8, seed, np.uint32),
        split=lambda key, shape: jnp.broadcast_to(key, (*shape, 8)),
        random_bits=lambda key, width, shape: jnp.zeros(shape, f"uint{width}"),
        fold_in=lambda key, data: key + data,
    )
    with pytest.raises(ValueError, match="key has 8 words"):
        FUNCTIONS[name](jax.random.key(0, impl=impl), X, 0.25)


@every
def test_reduced_data_stays_reduced(name):
    def run(x):
        y, pull_back = jax.vjp(lambda x: FUNCTIONS[name](KEY, x, 0.25), x)
        assert jax.typeof(y).sharding == jax.typeof(x).sharding
        # Each of the four devices along "data" adds its quarter of the cotangent.
        quarters = jnp.full(4, 0.25, out_sharding=jax.P("data"))
        copies = jnp.broadcast_to(want[0], (4, *y.shape), out_sharding=jax.P("data", "model"))
        partial_sums = jax.P("model", unreduced={"data"})
        cotangent = jnp.einsum("d,d...->...", quarters, copies, out_sharding=partial_sums)
        return jax.reshard((y, *pull_back(cotangent)), jax.P())

    want = both_passes(name, KEY, X, 0.25)
    with jax.set_mesh(make_mesh()):
        x = jax.reshard(X, jax.P("model", reduced={"data"}))
        got = jax.jit(run)(x)
    jax.tree.map(assert_close, got, want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_a_computed_narrow_rate_is_rounded_to_its_dtype(dtype):
    rng = np.random.default_rng(0)
    a, b = np.exp(rng.uniform(-7, 0, (2, 500))).astype(jnp.dtype(dtype))
    a[0], b[0] = 0.7, 0.43
    rates = (np.float32(a) * np.float32(b)).astype(a.dtype)

    @jax.jit
    @jax.vmap
    def computed(a, b):
        return jdrop.dropout(KEY, np.ones(4096, np.float32), a * b)

    given = jax.vmap(lambda rate: jdrop.dropout(KEY, np.ones(4096, np.float32), rate))
    y, mask = computed(a, b)
    assert_same((y, mask), given(np.float32(rates)))
    assert_same(mask[0], reference.mask([0, 7], (4096,), rates[0]))


def test_tracing_starts_no_back_end():
    code = """
import jax, jdrop
from jdrop._variants.drop_connect import drop_connect
from jdrop.compat import ascend

def run(x):
    key = jax.random.key(0)
    row = jdrop.dropout(key, x.ravel(), 0.1)[0].reshape(x.shape)
    y = jdrop.drop_block(key, jdrop.gaussian_dropout(key, row, 0.1)[0], 0.1, 3)[0]
    y = ascend.do_mask(y, ascend.gen_mask(key, y.shape, 0.9), 0.9)
    return jdrop.token_dropout(key, jdrop.zoneout(key, x, y, 0.1)[0], 0.1)[0].sum()

jax.eval_shape(jax.grad(run), jax.ShapeDtypeStruct((33, 99, 101), "float32"))
jax.config.update("jax_num_cpu_devices", 3)  # It raises once a back end is running.
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["dropout", "channel", "zoneout"])
def test_forward_mode_allows_linear_transpose(name):
    transpose = jax.linear_transpose(lambda x: FUNCTIONS[name](KEY, x, 0.25, forward_mode=True), X)
    y, gradient = both_passes(name, KEY, X, 0.25)
    assert_close(*transpose(y), gradient)


def test_zoneout_copies_each_value_exactly():
    new, previous = np.float32([[-0.0, np.inf] * 20, [np.nan, -0.0] * 20])
    state, taken = jdrop.zoneout(KEY, previous, new, 0.5)
    want = np.where(taken, new, previous)
    assert_same(state, want)
    assert np.signbit(state[want == 0]).all()
