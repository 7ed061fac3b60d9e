"""What the converters do about derivative rules, and about draws that are in no layer."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_array_equal

import jdrop
import jdrop.linen
import jdrop.nnx
from tests.support import KEY, make_mesh

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ONES = np.ones((4, 32), np.float32)
RNGS = {"dropout": KEY}


def block(x, key):
    """It is linear, so on ones its gradient is its value."""
    return nn.Dropout(0.5, parent=None).apply({}, x, False, key)


def with_custom_vjp(block, **options):
    """Runs the block again in the backward rule, as a reversible layer does."""
    function = jax.custom_vjp(block)
    function.defvjp(
        lambda x, key: (function(x, key), (x, key)),
        lambda saved, g: (jax.vjp(lambda x: block(x, saved[1]), saved[0])[1](g)[0], None),
        **options,
    )
    return function


def with_custom_jvp(block):
    function = jax.custom_jvp(block)
    function.defjvp(lambda xs, ts: (function(*xs), block(jnp.ones_like(xs[0]), xs[1]) * ts[0]))
    return function


def with_custom_gradient(block):
    @jax.custom_gradient
    def function(x, key):
        return block(x, key), lambda g: (block(g, key), None)

    return function


def in_scan(function):
    return lambda x, key: jax.lax.scan(lambda x, _: (function(x, key), None), x, length=1)[0]


def in_cond(function):
    return lambda x, key: jax.lax.cond(x.sum() > 0, function, lambda x, _: x, x, key)


def in_shard_map(function):
    mesh = make_mesh(jax.sharding.AxisType.Auto)
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


class Calls(nn.Module):
    function: object

    def __call__(self, x):
        return self.function(x, KEY)


def value_and_gradient(run, order):
    def loss(x):
        y = run(x)
        return y.sum(), y

    if order == "grad of jit":
        loss = jax.jit(loss)
    both = jax.grad(loss, has_aux=True)
    return (jax.jit(both) if order == "jit of grad" else both)(ONES)


each_order = pytest.mark.parametrize("order", ["eager", "jit of grad", "grad of jit"])


@each_order
@pytest.mark.parametrize(
    "wrap",
    [
        with_custom_vjp,
        with_custom_jvp,
        with_custom_gradient,
        jax.checkpoint,
        lambda block: jax.jit(with_custom_vjp(block)),
        lambda block: jax.checkpoint(with_custom_vjp(block)),
        lambda block: in_cond(in_scan(with_custom_vjp(block))),
        lambda block: in_shard_map(with_custom_vjp(block)),
        lambda block: with_custom_vjp(with_custom_vjp(block)),
        lambda block: in_scan(with_custom_jvp(with_custom_jvp(block))),
    ],
    ids=[
        "vjp",
        "jvp",
        "gradient",
        "remat",
        "jit",
        "remat vjp",
        "loop",
        "shard_map",
        "2 vjp",
        "2 jvp",
    ],
)
def test_a_rule_that_runs_its_block_again_draws_the_forward_mask(wrap, order):
    model = jdrop.linen.convert(Calls(wrap(lambda x, key: block(x, key))))
    gradient, y = value_and_gradient(functools.partial(model.apply, {}), order)
    assert_array_equal(y, jdrop.dropout(KEY, ONES, 0.5)[0])
    assert_array_equal(gradient, y)


@each_order
def test_rules_follow_the_control_once_and_leave_the_original_alone(order):
    model = Calls(jax.jit(with_custom_vjp(block)))
    for scale in (0.5, 0):
        halved = jdrop.linen.with_dropout(model, scale=scale)
        gradient, y = value_and_gradient(functools.partial(halved.apply, {}), order)
        assert_array_equal(y, jdrop.dropout(KEY, ONES, 0.5 * scale)[0])
        assert_array_equal(gradient, y)
    gradient, y = value_and_gradient(functools.partial(model.apply, {}), order)
    assert_array_equal(y != 0, jax.random.bernoulli(KEY, 0.5, ONES.shape))
    assert_array_equal(gradient, y)


@pytest.mark.parametrize("wrap", [with_custom_vjp, with_custom_jvp])
@pytest.mark.parametrize("order", ["eager", "grad of jit"])
def test_rules_draw_the_forward_mask_under_jaxs_next_implementation(wrap, order):
    flags = {"jax_custom_vjp3", "jax_custom_jvp3"} & jax.config.values.keys()
    before = {flag: jax.config.values[flag] for flag in flags}
    try:
        for flag in flags:
            jax.config.update(flag, True)
        model = jdrop.linen.convert(Calls(wrap(lambda x, key: block(x, key))))
        gradient, y = value_and_gradient(functools.partial(model.apply, {}), order)
    finally:
        for flag, value in before.items():
            jax.config.update(flag, value)
    assert_array_equal(y, jdrop.dropout(KEY, ONES, 0.5)[0])
    assert_array_equal(gradient, y)


def test_other_rules_that_jax_calls_late_draw_the_forward_mask():
    def run(function):
        return jax.jit(functools.partial(jdrop.linen.convert(Calls(function)).apply, {}))

    expected = jdrop.dropout(KEY, ONES, 0.5)[0]
    batched = jax.custom_batching.sequential_vmap(block)
    assert_array_equal(jax.vmap(run(batched))(ONES[None])[0], expected)
    # Where only the value is used, this goes back from the forward rule to the function.
    optimized = run(with_custom_vjp(lambda x, key: block(x, key), optimize_remat=True))
    assert_array_equal(jax.jit(lambda x: jax.vjp(optimized, x)[0])(ONES), expected)

    def linear(x, key):
        return jax.custom_derivatives.linear_call(
            lambda key, x: block(x, key), lambda key, g: block(g, key), key, x
        )

    assert_array_equal(jax.grad(lambda x: run(linear)(x).sum())(ONES), expected)


def test_second_derivatives_draw_the_forward_mask():
    function = with_custom_vjp(lambda x, key: block(x, key) ** 2 / 2)
    model = jdrop.linen.convert(Calls(function))
    first = jax.grad(jax.jit(lambda x: model.apply({}, x).sum()))
    second = jax.grad(lambda x: first(x).sum())(ONES)
    assert_array_equal(second, jdrop.dropout(KEY, ONES, 0.5)[0] ** 2)


@pytest.mark.parametrize("order", ["eager", "jit of grad"])
def test_a_rule_may_close_over_the_modules_key(order):
    class Reversible(nn.Module):
        @nn.compact
        def __call__(self, x):
            key = self.make_rng("dropout")
            return nn.custom_vjp(
                lambda _, x: block(x, key),
                forward_fn=lambda _, x: (block(x, key), None),
                backward_fn=lambda _, g: ({}, block(g, key)),
            )(self, x)

    model = jdrop.linen.convert(Reversible())
    gradient, y = value_and_gradient(lambda x: model.apply({}, x, rngs=RNGS), order)
    assert_array_equal(gradient, y)


def test_an_eager_gradient_still_sees_values_and_compiles_once(caplog):
    inner = jax.jit(with_custom_vjp(block))
    calls = []

    def function(x, key):
        calls.append(None)
        return inner(x, key) if x.sum() > 0 else x

    model = jdrop.linen.convert(Calls(function))
    gradient = jax.grad(lambda x: model.apply({}, x).sum())
    with jax.log_compiles():
        expected = gradient(ONES)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert_array_equal(gradient(ONES), expected)
    assert "Compiling" not in caplog.text
    assert len(calls) == 2


@each_order
def test_an_nnx_rule_that_runs_its_block_again_draws_the_forward_mask(order):
    def run(x):
        layer = jdrop.nnx.with_dropout(jdrop.nnx.convert(nnx.Dropout(0.5)), rate=0.25)
        return with_custom_vjp(lambda x, key: layer(x, rngs=key))(x, KEY)

    gradient, y = value_and_gradient(run, order)
    assert_array_equal(y, jdrop.dropout(KEY, ONES, 0.25)[0])
    assert_array_equal(gradient, y)


def by_hand(x, key):
    return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x, 0)


class Mixed(nn.Module):
    draw: object = by_hand

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.5)(x, not train) * jax.random.rademacher(KEY, x.shape, x.dtype)
        return self.draw(x, KEY) if train else x


@pytest.mark.parametrize("wrap", [lambda draw: draw, in_scan, with_custom_vjp])
@pytest.mark.parametrize("jit", [False, True])
def test_linen_warns_once_of_a_draw_by_hand(wrap, jit):
    apply = functools.partial(jdrop.linen.convert(Mixed(wrap(by_hand))).apply, {}, rngs=RNGS)
    apply = jax.jit(apply, static_argnums=1) if jit else apply
    apply(ONES, False)
    line = by_hand.__code__.co_firstlineno + 1
    with pytest.warns(
        UserWarning, match=rf"bernoulli at Mixed .*test_converters.py:{line}\).*sites"
    ):
        apply(ONES, True)
    apply(ONES[:2], True)


def test_linen_is_silent_about_a_draw_that_jdrop_convert_takes():
    apply = jdrop.convert(jdrop.linen.convert(Mixed()).apply)
    sites = jdrop.sites(apply, {}, ONES, True, rngs=RNGS)
    assert [site.drawn_by for site in sites] == ["jdrop", "jdrop"]


def test_linen_warns_of_a_bridged_nnx_layer():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            bridged = nnx.bridge.ToLinen(nnx.Dropout, args=(0.5,), skip_rng=True)
            return nn.Dropout(0.5)(bridged(x, rngs=KEY), False)

    with pytest.warns(UserWarning, match="skipped the jax.random.bernoulli at Model/ToLinen_0"):
        jax.eval_shape(lambda: jdrop.linen.convert(Model()).apply({}, ONES, rngs=RNGS))


def test_nnx_warns_of_a_module_that_may_draw_by_hand():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.rnn = nnx.RNN(nnx.SimpleCell(2, 2, rngs=rngs), rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.noise = rngs.fork()
            self.split = nnx.graphdef(self.dropout)

    model = nnx.eval_shape(lambda: Model(nnx.Rngs(0)))
    for change in (jdrop.nnx.convert, jdrop.nnx.with_dropout):
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            change([model])
        stream, graphdef = (str(warning.message) for warning in caught)
        assert "any mask that 0 draws from its own noise. jdrop.sites" in stream
        assert "0: its split is a GraphDef" in graphdef


def nnx_attention(**options):
    layer = nnx.MultiHeadAttention(
        2, 32, dropout_rate=0.5, deterministic=False, decode=False, rngs=nnx.Rngs(0)
    )
    return jdrop.nnx.convert(layer, **options)(ONES)


def linen_attention(**options):
    layer = nn.MultiHeadAttention(2, dropout_rate=0.5, deterministic=False)
    return jdrop.linen.convert(layer, **options).init_with_output(KEY, ONES)[0]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("run", [nnx_attention, linen_attention])
def test_implementation_reaches_the_attention_function(run):
    assert jax.eval_shape(lambda: run(implementation="xla")).shape == ONES.shape
    with pytest.raises(ValueError, match=r"cudnn.*dropout"):
        jax.eval_shape(lambda: run(implementation="cudnn"))
    with pytest.raises(ValueError, match="implementation must be one of"):
        jax.eval_shape(lambda: run(implementation="flash"))
    with pytest.raises(TypeError, match="forward_mode must be True or False"):
        jax.eval_shape(lambda: run(forward_mode="yes"))


def test_an_implementation_with_no_attention_to_take_it_is_not_ignored():
    with pytest.raises(ValueError, match="found no attention layer"):
        jdrop.nnx.convert(nnx.Dropout(0.5), implementation="xla")
    with pytest.warns(UserWarning, match="found no attention layer"):
        jdrop.linen.convert(nn.Dropout(0.5), implementation="xla").apply({}, ONES, True)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.filterwarnings("ignore:SelfAttention")
def test_converted_linen_attention_takes_a_traced_rate_and_flag():
    variables = jax.jit(lambda: nn.SelfAttention(2).init(KEY, ONES))()

    def run(rate, flag):
        model = jdrop.linen.convert(nn.SelfAttention(2, dropout_rate=rate))
        return model.apply(variables, ONES, None, flag, rngs=RNGS)

    for flag in (False, True):
        expected = jax.jit(lambda flag=flag: run(0.5, flag))()
        np.testing.assert_allclose(jax.jit(run)(0.5, flag), expected, atol=1e-5)
