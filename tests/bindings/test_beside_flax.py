"""Whatever works with Flax's own layer works with jdrop's, and gives the usual values.

Each case is a pair of functions `(key, x, deterministic) -> y`: jdrop's module and Flax's.
"""

import contextlib
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.experimental import checkify

import jdrop.linen
import jdrop.nnx
from tests.support import KEY, allow_promotion, assert_close, make_mesh, normal

X = normal(4, 4, 8)
RATE = 0.25
# Each layer's arguments after the rate, and the axes along which Flax's `Dropout` would share.
LAYERS = {
    "Dropout": ((), ()),
    "ChannelDropout": ((), (1,)),
    "DropPath": ((), (1, 2)),
    "RecurrentDropout": ((), (1,)),
    "AlphaDropout": ((), ()),
    "GaussianDropout": ((), ()),
    "DropBlock": ((2,), ()),
    "TokenDropout": ((), ()),
    "Zoneout": ((), ()),
}
CELLS = ["ZoneoutCell", "RecurrentDropoutCell"]
ATTENTION = {"num_heads": 2, "dropout_rate": RATE}


def layer(api, name, ours):
    arguments, shared = LAYERS[name]
    if ours:
        module = getattr(getattr(jdrop, api), name)(RATE, *arguments)
    else:
        module = (nnx if api == "nnx" else nn).Dropout(RATE, broadcast_dims=shared)

    def run(key, x, deterministic):
        inputs = (2 * x, x) if ours and name == "Zoneout" else (x,)
        if api == "nnx":
            return module(*inputs, deterministic=deterministic, rngs=key)
        return module.apply({}, *inputs, deterministic=deterministic, rng=key)

    return run


def like(x, tree):
    """`tree`, with its float32 leaves in the dtype of `x`."""
    return jax.tree.map(lambda a: jnp.asarray(a, x.dtype) if a.dtype == np.float32 else a, tree)


def nnx_model(build):
    """Runs a copy of a model, whose dropout streams start from the key."""
    with allow_promotion():
        graph, state = nnx.split(build(nnx.Rngs(params=0, dropout=1, carry=2)))

    def run(key, x, deterministic):
        model = nnx.merge(graph, like(x, state), copy=True)
        nnx.reseed(model, dropout=key)
        model.eval() if deterministic else model.train()
        return model(x)

    return run


def linen_model(build):
    with allow_promotion():
        variables = jax.tree.map(np.asarray, jax.jit(build(True).init)(KEY, X))
    return lambda key, x, off: build(off).apply(like(x, variables), x, rngs={"dropout": key})


def first_carry(key, shape, dtype):
    """Zeros that are sharded as the batch is, which a scan needs on an Explicit mesh."""
    on_mesh = jax.sharding.get_abstract_mesh().explicit_axes
    return jnp.zeros(shape, dtype, out_sharding=jax.P("data") if on_mesh else None)


class NNXCell(nnx.GRUCell):
    def initialize_carry(self, input_shape, rngs=None):
        return first_carry(None, (*input_shape[:-1], self.hidden_features), np.float32)


def rnn(api, name, ours):
    def in_nnx(rngs):
        cell = NNXCell(8, 4, rngs=rngs)
        return nnx.RNN(getattr(jdrop.nnx, name)(cell, RATE, rngs=rngs) if ours else cell)

    def in_linen(deterministic):
        cell = nn.GRUCell(4, carry_init=first_carry)
        if ours:
            cell = getattr(jdrop.linen, name)(cell, RATE, deterministic=deterministic)
        return nn.RNN(cell)

    return nnx_model(in_nnx) if api == "nnx" else linen_model(in_linen)


def attention(api, name, ours):
    options = dict(ATTENTION)
    if ours and name == "attention_fn":
        options["attention_fn"] = getattr(jdrop, api).attention_fn
    converts = ours and name == "convert"

    def in_nnx(rngs):
        attend = nnx.MultiHeadAttention(in_features=8, decode=False, rngs=rngs, **options)
        model = (
            nnx.Sequential(attend, nnx.Dropout(RATE, rngs=rngs)) if name == "convert" else attend
        )
        return jdrop.nnx.convert(model) if converts else model

    def in_linen(deterministic):
        model = nn.MultiHeadAttention(deterministic=deterministic, **options)
        if name == "convert":
            model = nn.Sequential([model, nn.Dropout(RATE, deterministic=deterministic)])
        return jdrop.linen.convert(model) if converts else model

    return nnx_model(in_nnx) if api == "nnx" else linen_model(in_linen)


def loss(api, name, ours):
    """Flax has no loss, so Optax's stands in."""
    weights = {"kernel": normal(8, 6), "bias": normal(6)}

    def run(key, x, deterministic):
        labels, params = (x.sum(-1) > 0).astype(np.int32), like(x, weights)
        if not ours:
            if name == "LinearSoftmaxLoss":
                x = nn.Dense(6).apply({"params": params}, x)
            return optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()
        if name == "SoftmaxOutput":
            module = getattr(jdrop, api).SoftmaxOutput()
            return (module(x, labels) if api == "nnx" else module.apply({}, x, labels))[1]
        if api == "linen":
            return jdrop.linen.LinearSoftmaxLoss(6).apply({"params": params}, x, labels)
        module = jdrop.nnx.LinearSoftmaxLoss(8, 6, rngs=nnx.Rngs(0))
        nnx.update(module, params)
        return module(x, labels)

    return run


BUILDERS = {
    **dict.fromkeys(LAYERS, layer),
    **dict.fromkeys(CELLS, rnn),
    **dict.fromkeys(["attention_fn", "convert"], attention),
    **dict.fromkeys(["SoftmaxOutput", "LinearSoftmaxLoss"], loss),
}


@functools.cache
def function_of(api, name, ours):
    return BUILDERS[name](api, name, ours)


@functools.cache
def usual_values(api, name):
    with allow_promotion():
        return jax.jit(functools.partial(both_passes, function_of(api, name, True)))(KEY, X)


def both_passes(function, key, x):
    y, pull_back = jax.vjp(lambda x: function(key, x, False), x)
    return y, *pull_back(y)


def on_mesh(*spec):
    """Both passes on an Explicit mesh."""

    def run(function):
        with jax.set_mesh(make_mesh(shape=(2, 4))):
            x = jax.device_put(X, jax.P(*spec))
            return jax.jit(functools.partial(both_passes, function))(KEY, x)

    return run


def reduced(function):
    with jax.set_mesh(make_mesh(shape=(2, 4))):
        x = jax.reshard(X, jax.P("data", reduced={"model"}))
        jax.jit(lambda x: function(KEY, x, False)).lower(x)


def without_jit(function):
    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
        return both_passes(function, KEY, X)


def checked(function):
    run = checkify.checkify(functools.partial(both_passes, function), checkify.all_checks)
    error, values = jax.jit(run)(KEY, X)
    error.throw()
    return values


def traced_under(*settings, dtype=np.float32):
    """Only traces both passes, since these modes change nothing that runs."""

    def run(function):
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            x = jax.ShapeDtypeStruct(X.shape, dtype)
            jax.eval_shape(functools.partial(both_passes, function), KEY, x)

    return run


STRICT_DTYPES, STRICT_RANKS = (
    (jax.numpy_dtype_promotion, "strict"),
    (jax.numpy_rank_promotion, "raise"),
)
MODES = {
    "sharded batch": on_mesh("data"),
    "sharded batch and features": on_mesh("data", None, "model"),
    "reduced": reduced,
    "debug_nans without jit": without_jit,
    "checkify": checked,
    "checks": traced_under((jax.enable_checks, True), (jax.debug_key_reuse, True)),
    "leaks": traced_under((jax.check_tracer_leaks, True)),
    "strict ranks": traced_under(STRICT_RANKS),
    "strict bfloat16": traced_under(STRICT_DTYPES, dtype=jnp.bfloat16),
    "strict x64": traced_under(STRICT_DTYPES, (jax.enable_x64, True)),
}

pytestmark = [
    pytest.mark.parametrize("api", ["nnx", "linen"]),
    pytest.mark.usefixtures("standard_promotion"),
]
every_module = pytest.mark.parametrize("name", BUILDERS)


def as_flax_allows(mode, api, name):
    """What `mode` gives for jdrop's module. It may fail only where Flax's fails too."""
    try:
        return mode(function_of(api, name, True))
    except Exception:
        try:
            mode(function_of(api, name, False))
        except Exception as error:
            pytest.skip(f"Flax's counterpart of {api} {name} raises {error!r:.100}")
        raise


def test_every_module_has_a_case(api):
    package, base = getattr(jdrop, api), (nnx if api == "nnx" else nn).Module
    classes = inspect.getmembers(package, inspect.isclass)
    assert {name for name, value in classes if issubclass(value, base)} <= set(BUILDERS)


@every_module
@pytest.mark.parametrize("mode", MODES)
def test_mode(api, name, mode):
    if (name, mode) == ("TokenDropout", "checkify"):
        pytest.skip("checkify fails on the gradient of any batched gather")
    values = as_flax_allows(MODES[mode], api, name)
    if values is not None:
        jax.tree.map(assert_close, values, usual_values(api, name))


@every_module
def test_evaluation_exports_with_a_symbolic_batch(api, name):
    def export(function):
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 8"), np.float32)
        return jax.export.export(jax.jit(lambda x: function(jax.random.key(0), x, True)))(x)

    exported = as_flax_allows(export, api, name)
    if name in CELLS:  # A wrapped Linen cell's parameters have another path, so other values.
        want = function_of(api, name, True)(KEY, X[:3], True)
    else:
        want = function_of(api, name, False)(KEY, X[:3], True)
    assert_close(exported.call(X[:3]), want)


@pytest.mark.parametrize("name", LAYERS)
def test_a_key_used_twice_is_reported(api, name):
    for ours in (False, True):
        function = functools.partial(function_of(api, name, ours), x=X, deterministic=False)
        with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda key, run=function: (run(key), run(key)))(jax.random.key(1))
