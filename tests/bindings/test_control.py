"""`with_dropout` and `with_masks`, against models that are built with the rates in question."""

import functools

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
from tests.support import KEY, assert_close, make_mesh, normal, place

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("standard_promotion"),  # Flax's attention needs it.
]

X = normal(4, 5, 8)
RNGS = {"dropout": KEY}
RATES = (0.25, 0.125, 0.375)


class NNXNet(nnx.Module):
    def __init__(self, rates, **options):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(
            2, 8, dropout_rate=rates[0], decode=False, rngs=nnx.Rngs(0, dropout=1), **options
        )
        self.dropout = nnx.Dropout(rates[1], rngs=rngs)
        self.path = jdrop.nnx.DropPath(rates[2], rngs=rngs)
        self.train()

    def __call__(self, x):
        return x + self.path(self.dropout(self.attention(x)))


class LinenNet(nn.Module):
    rates: tuple
    options: tuple = ()

    @nn.compact
    def __call__(self, x, train=True):
        options = dict(self.options, dropout_rate=self.rates[0], name="attention")
        y = nn.MultiHeadAttention(2, **options)(x, deterministic=not train)
        y = nn.Dropout(self.rates[1], name="dropout")(y, not train)
        return x + jdrop.linen.DropPath(self.rates[2], name="path")(y, not train)


@functools.cache
def linen_variables():
    return jax.jit(lambda: LinenNet(RATES).init(KEY, X, False))()


class NNX:
    api, build = jdrop.nnx, NNXNet

    def run(self, model, x=X):
        return model(x)

    def capture(self, model, x=X):
        y, sown = nnx.capture(model, nnx.Intermediate)(x)
        return y, {name: state["mask"].get_value() for name, state in sown.items()}

    def attention_parameters(self):
        return nnx.to_pure_dict(nnx.state(NNXNet(RATES).attention, nnx.Param))


class Linen:
    api = jdrop.linen

    def build(self, rates, **options):
        return LinenNet(rates, tuple(options.items()))

    def run(self, model, x=X):
        return model.apply(linen_variables(), x, rngs=RNGS)

    def capture(self, model, x=X):
        y, sown = model.apply(linen_variables(), x, rngs=RNGS, mutable="intermediates")
        return y, {name: state["mask"] for name, state in sown.get("intermediates", {}).items()}

    def attention_parameters(self):
        return linen_variables()["params"]["attention"]


@pytest.fixture(params=[NNX(), Linen()], ids=["nnx", "linen"])
def flax(request):
    linen_variables()
    return request.param


@functools.cache
def built_with(flax, rates):
    return jax.jit(lambda: flax.run(flax.api.convert(flax.build(rates))))()


def controlled(flax, **change):
    return jax.jit(lambda: flax.run(flax.api.with_dropout(flax.build(RATES), **change)))()


def dense_attention(flax, keep):
    """The attention layer's output under a mask, not yet scaled. Its biases are 0."""
    weights = jax.tree.map(np.asarray, flax.attention_parameters())
    q, k, v = (
        np.einsum("btf,fhd->bthd", X, weights[name]["kernel"]) for name in ("query", "key", "value")
    )
    scores = np.exp(np.einsum("bthd,bshd->bhts", q, k) / 2)
    scores = scores / scores.sum(-1, keepdims=True) * keep
    return np.einsum("bhts,bshd,hdf->btf", scores, v, weights["out"]["kernel"])


def test_static_values_give_the_model_built_with_those_rates(flax):
    assert_close(controlled(flax, rate=0.5), built_with(flax, (0.5,) * 3))
    assert_close(controlled(flax, scale=np.int64(2)), built_with(flax, (0.5, 0.25, 0.75)))
    assert_close(controlled(flax, off=True), built_with(flax, (0.0,) * 3))
    only = controlled(flax, rate=0, only=lambda path, layer: path != ("dropout",))
    assert_close(only, built_with(flax, (0.0, RATES[1], 0.0)))


def test_traced_values_compile_once_and_leak_nothing(flax):
    traces = []

    @jax.jit
    def step(rate, scale, off):
        traces.append(None)
        model = flax.api.with_dropout(flax.build(RATES), rate=rate)
        return flax.run(flax.api.with_dropout(model, scale=scale, off=off))

    with jax.checking_leaks():
        assert_close(step(0.25, jnp.bfloat16(2), False), built_with(flax, (0.5,) * 3))
        assert_close(step(0.5, jnp.bfloat16(1), True), built_with(flax, (0.0,) * 3))
        assert_close(step(0.0, jnp.bfloat16(1), False), built_with(flax, (0.0,) * 3))
    assert len(traces) == 1


def test_a_sweep_over_scales_can_be_mapped(flax):
    def run(scale):
        return flax.run(flax.api.with_dropout(flax.build(RATES), scale=scale))

    expected = [built_with(flax, rates) for rates in [(0.0,) * 3, (0.5, 0.25, 0.75)]]
    assert_close(jax.jit(jax.vmap(run))(jnp.array([0.0, 2.0])), np.stack(expected))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rate": 10}, ValueError, "rate must be from 0 to 1"),
        ({"scale": -1}, ValueError, "scale must be one finite number"),
        ({"scale": float("nan")}, ValueError, "scale must be one finite number"),
        ({"scale": "half"}, TypeError, "scale must be one finite number"),
        ({"scale": [1.0, 2.0]}, TypeError, "scale must be one finite number"),
        ({"scale": 3}, ValueError, r"takes a layer's rate of 0\.375 above 1"),
        ({"off": "yes"}, TypeError, "off must be True or False"),
        ({"only": nn.Dropout}, TypeError, "only must be a function"),
    ],
)
def test_bad_values_are_named(flax, change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: flax.run(flax.api.with_dropout(flax.build(RATES), **change)))


@pytest.mark.parametrize("broadcast", [True, False])
def test_the_masks_reproduce_the_output(flax, broadcast):
    model = functools.partial(flax.build, RATES, broadcast_dropout=broadcast)
    y, masks = jax.jit(lambda: flax.capture(flax.api.with_masks(model())))()
    assert all(isinstance(mask, jdrop.PackedMask) for (mask,) in masks.values())
    keep = {name: np.asarray(mask.unpack()) for name, (mask,) in masks.items()}
    assert keep["attention"].shape == ((1, 1, 5, 5) if broadcast else (4, 2, 5, 5))

    out = dense_attention(flax, keep["attention"])
    assert_close(y, X + out * keep["dropout"] * keep["path"] / np.prod(1 - np.array(RATES)))
    if broadcast:
        assert_close(y, built_with(flax, RATES))


def test_the_masks_follow_the_control_and_the_filter(flax):
    def masks(off, **options):
        model = flax.api.with_masks(flax.build(RATES), **options)
        return flax.capture(flax.api.with_dropout(model, rate=0.75, off=off))[1]

    run = jax.jit(masks)
    assert not any(mask.unpack().all() for (mask,) in run(False).values())
    assert [bool(mask.unpack().all()) for (mask,) in run(True).values()] == [True] * 3
    assert not jax.eval_shape(lambda: masks(True))
    some = jax.eval_shape(lambda: masks(False, only=lambda path, layer: "path" in path))
    assert list(some) == ["path"]


def test_masks_cost_nothing_unless_they_are_used(flax):
    def flops(run):
        return jax.jit(run).lower(X).compile().cost_analysis()["flops"]

    plain = flops(lambda x: flax.run(flax.api.convert(flax.build(RATES)), x))
    assert flops(lambda x: flax.capture(flax.api.with_masks(flax.build(RATES)), x)[0]) == plain
    assert not jax.eval_shape(lambda: flax.capture(flax.api.convert(flax.build(RATES)))[1])


@pytest.mark.parametrize("broadcast", [True, False])
def test_attentions_mask_is_each_shards_own(flax, broadcast):
    def run(x):
        model = flax.build((0.5, 0.0, 0.0), broadcast_dropout=broadcast)
        model = flax.api.convert(model, axis_name="data" if broadcast else None)
        y, masks = flax.capture(flax.api.with_masks(model), x)
        return y, masks["attention"][0].unpack()

    mesh, spec = make_mesh(), jax.P("data")
    mapped = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec))
    y, keep = map(np.asarray, mapped(place(X, mesh, "data")))
    assert len({shard.tobytes() for shard in keep}) == 4
    assert_close(y, X + dense_attention(flax, keep) / 0.5)


def test_layers_that_cannot_be_reached_are_refused(flax):
    custom = functools.partial(jdrop.dot_product_attention)
    model = flax.build(RATES, attention_fn=custom)
    with pytest.raises(TypeError, match=r"with_masks cannot reach attention: .*custom.*only="):
        jax.eval_shape(lambda: flax.capture(flax.api.with_masks(model)))
    with pytest.raises(TypeError, match="model must be"):
        flax.api.with_dropout({"kernel": X}, rate=0.1)


def test_a_custom_attention_function_gets_the_new_rate(flax):
    rates = []

    def custom(query, key, value, dropout_rate, **_):
        rates.append(dropout_rate)
        return value

    model = functools.partial(flax.build, RATES, attention_fn=custom)
    for change in ({"scale": 2}, {"off": True}):
        jax.eval_shape(lambda change=change: flax.run(flax.api.with_dropout(model(), **change)))
    assert rates == [0.5, 0.0]


def test_subclasses_are_refused_unless_left_out():
    class NNXMine(nnx.Dropout):
        pass

    class LinenMine(nn.Dropout):
        pass

    with pytest.raises(TypeError, match="with_dropout cannot reach 0: NNXMine is a subclass"):
        jdrop.nnx.with_dropout([NNXMine(0.5)], off=True)
    with pytest.raises(TypeError, match="the model: LinenMine is a subclass"):
        jdrop.linen.with_dropout(LinenMine(0.5), off=True).apply({}, X, True)
    layers = [NNXMine(0.5), nnx.Dropout(0.5)]
    view = jdrop.nnx.with_dropout(layers, off=True, only=lambda path, layer: path != (0,))
    assert view[1](X) is X


def test_cells_follow_the_control():
    def nnx_outputs(name, rate, /, **change):
        rngs = nnx.Rngs(0)
        cell = getattr(jdrop.nnx, name)(nnx.SimpleCell(8, 4, rngs=rngs), rate, rngs=rngs)
        return jdrop.nnx.with_dropout(nnx.RNN(cell), **change)(X)

    def linen_outputs(name, rate, /, **change):
        rnn = nn.RNN(getattr(jdrop.linen, name)(nn.SimpleCell(4), rate))
        return jdrop.linen.with_dropout(rnn, **change).apply(rnn.init(KEY, X), X, rngs=RNGS)

    for outputs in (nnx_outputs, linen_outputs):
        for name in ("ZoneoutCell", "RecurrentDropoutCell"):
            run = functools.partial(outputs, name)
            traced = jax.jit(lambda rate, off, run=run: run(0.0, rate=rate, off=off))
            on, off = jax.jit(lambda run=run: (run(0.5), run(0.0)))()
            assert_close(traced(0.5, False), on)
            assert_close(traced(0.5, True), off)
            assert not np.allclose(on, off)


def test_an_rnn_stacks_its_cells_masks_with_no_edit():
    def nnx_mask():
        rngs = nnx.Rngs(0)
        rnn = nnx.RNN(jdrop.nnx.ZoneoutCell(nnx.SimpleCell(8, 3, rngs=rngs), 0.5, rngs=rngs))
        y, sown = nnx.capture(jdrop.nnx.with_masks(rnn), nnx.Intermediate)(X)
        return y, sown["cell"]["mask"][0]

    def linen_mask():
        rnn = jdrop.linen.with_masks(nn.RNN(jdrop.linen.ZoneoutCell(nn.SimpleCell(3), 0.5)))
        y, sown = rnn.apply(rnn.init(KEY, X), X, rngs=RNGS, mutable="intermediates")
        return y, sown["intermediates"]["cell"]["mask"][0]

    for run in (nnx_mask, linen_mask):
        y, mask = jax.jit(run)()
        changed = np.diff(y, axis=1, prepend=0) != 0
        assert_array_equal(mask.unpack(), changed.swapaxes(0, 1))


@pytest.mark.parametrize("seed", range(6))
def test_nested_controls_apply_in_order_whether_numbers_or_arrays(seed):
    random, rate, off = np.random.default_rng(seed), 0.5, False
    views = jdrop.nnx.Dropout(rate), jdrop.linen.Dropout(rate)
    for name in random.choice(["rate", "scale", "scale", "off"], 4):
        value = random.random() < 0.25 if name == "off" else random.integers(4) / 4
        rate = {"rate": value, "scale": rate * value, "off": rate}[name]
        off = off or (name == "off" and value)
        change = {str(name): jnp.asarray(value) if random.integers(2) else value}
        views = (
            jdrop.nnx.with_dropout(views[0], **change),
            jdrop.linen.with_dropout(views[1], **change),
        )
    expected, _ = jdrop.dropout(KEY, X, rate, deterministic=off)
    assert_array_equal(views[0](X, rngs=KEY), expected)
    assert_array_equal(views[1].apply({}, X, False, KEY), expected)


def test_an_nnx_view_trains_the_model_and_keeps_its_layout():
    model, rngs = NNXNet((0.0, 0.0, 0.0)), nnx.Rngs(dropout=1)
    graphdef = nnx.graphdef(model)

    @nnx.jit
    def step(model, rngs, rate):
        view = jdrop.nnx.with_dropout(model, rate=rate, rngs=rngs)
        return nnx.grad(lambda view: view.attention(X).sum() + view(X).sum())(view)

    first, second = step(model, rngs, 0.5), step(model, rngs, 0.5)
    assert jax.tree.structure(first) == jax.tree.structure(nnx.state(model, nnx.Param))
    assert not np.allclose(*(g["attention"]["value"]["kernel"][...] for g in (first, second)))
    assert (rngs.dropout.count[...], model.dropout.rngs.count[...]) == (2, 2)
    assert nnx.graphdef(model) == graphdef
    with pytest.raises(ValueError, match=r"no RNG stream.*rngs= to with_dropout"):
        step(model, None, 0.5)
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs"):
        jdrop.nnx.with_dropout(nnx.Dropout(0.5, rngs=rngs), rate=0.5, rngs=KEY)


def test_nnx_views_with_equal_numbers_share_a_compiled_program():
    model = NNXNet(RATES)
    graphdefs = [nnx.graphdef(jdrop.nnx.with_dropout(model, rate=rate)) for rate in (0.5, 0.5, 0.1)]
    assert graphdefs[0] == graphdefs[1] != graphdefs[2]


def test_a_stack_of_nnx_layers_gets_a_key_and_a_mask_for_each():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda _: NNXNet((0.0, 0.0, 0.0)))(jnp.arange(3))

        def __call__(self, x):
            scan = nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return scan(lambda x, layer: layer(x))(x, self.layers)

    @jax.jit
    def masks(rate):
        view = jdrop.nnx.with_masks(jdrop.nnx.with_dropout(Stack(), rate=rate, rngs=nnx.Rngs(0)))
        return nnx.capture(view, nnx.Intermediate)(X)[1]["layers"]["attention"]["mask"][0]

    keep = np.asarray(masks(0.5).unpack())
    assert keep.shape == (3, 1, 1, 5, 5)
    assert len({layer.tobytes() for layer in keep}) == 3


def test_a_bridged_linen_module_is_converted_and_controlled():
    def bridge():
        return nnx.bridge.ToNNX(nn.Dropout(0.5, deterministic=False))

    assert_array_equal(jdrop.nnx.convert(bridge())(X, rng=KEY), jdrop.dropout(KEY, X, 0.5)[0])
    run = jax.jit(lambda rate: jdrop.nnx.with_dropout(bridge(), rate=rate)(X, rng=KEY))
    assert_array_equal(run(0.25), jdrop.dropout(KEY, X, 0.25)[0])


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dropout(0.5)(x, False), None


def test_linen_stacks_scanned_masks_or_warns_that_they_are_lost():
    def run(**axes):
        stack = nn.scan(nn.remat(Step), variable_axes=axes, split_rngs={"dropout": True}, length=3)
        return jdrop.linen.with_masks(stack()).apply({}, X, None, rngs=RNGS, mutable=True)

    (y, _), sown = run(intermediates=0)
    (mask,) = sown["intermediates"]["Dropout_0"]["mask"]
    assert_array_equal(y, X * np.asarray(mask.unpack()).all(0) * 8)
    with pytest.warns(UserWarning, match="lost the mask of Dropout_0.*variable_axes"):
        run()


def test_a_jitted_linen_submodule_never_keeps_an_old_rate():
    class Inner(nn.Module):
        @nn.compact
        def __call__(self, x, key):
            return nn.Dropout(0.5)(x, False, key)

    model = nn.jit(Inner)()
    for rate in (0.25, 0.25, jnp.float32(0.5), jnp.float32(0.75)):
        y = jdrop.linen.with_dropout(model, rate=rate).apply({}, X, KEY)
        assert_array_equal(y, jdrop.dropout(KEY, X, rate)[0])


def test_linen_init_gives_the_originals_variables():
    model = jdrop.linen.with_masks(jdrop.linen.with_dropout(LinenNet((0.0,) * 3), rate=0.5))
    variables = jax.eval_shape(lambda: model.init(KEY, X, mutable=True))
    assert jax.tree.structure(variables) == jax.tree.structure(linen_variables())


def test_a_linen_mask_that_no_layer_draws_is_reported():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5)(jdrop.dropout(self.make_rng("dropout"), x, 0.5)[0], False)

    with pytest.warns(UserWarning, match=r"cannot reach the mask drawn at Model .*test_control"):
        jdrop.linen.with_dropout(Model(), off=True).apply({}, X, rngs=RNGS)
    with pytest.warns(UserWarning, match="found no dropout or attention layer"):
        jdrop.linen.with_dropout(nn.Sequential([nn.relu]), rate=0.1).apply({}, X)
    with pytest.warns(UserWarning, match="found no dropout or attention layer"):
        jdrop.nnx.with_dropout(nnx.Sequential(nnx.relu), off=True)
