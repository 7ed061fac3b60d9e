"""Monte Carlo dropout: its flags, its keys, its moments, and that no result is stale."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jdrop
import jdrop.linen
import jdrop.nnx
from tests.support import (
    KEY,
    allow_promotion,
    lower_for_accelerators,
    make_mesh,
    mesh_kinds,
    place,
)
from tests.support.flax_suite import ROWS, SEQUENCES, distinct

LEGACY_KEY = np.array([0, 3], np.uint32)


def nnx_samples(model, *args, **kwargs):
    return jdrop.nnx.mc_samples(KEY, model, *args, num_samples=4, **kwargs)


def linen_samples(model, *args, variables=None, **kwargs):
    return jdrop.linen.mc_samples(KEY, model, variables or {}, *args, num_samples=4, **kwargs)


def flax_dropout():
    return nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))


class Function(nn.Module):
    """A Linen model that calls `function(key, *args)`."""

    function: object

    def __call__(self, *args):
        return self.function(self.make_rng("dropout"), *args)


def samples_of(function, *args):
    return linen_samples(Function(function), *args)


def moments_of(function, *args, count):
    return jdrop.linen.mc_moments(KEY, Function(function), {}, *args, num_samples=count)


def noise(key):
    return jax.random.uniform(key, (3,))


# Both of these run BatchNorm with mean 1 and variance 4, then dropout at rate 0.25, and pass
# each layer the wrong flag.
def batch_norm(kind=nnx.BatchNorm):
    norm = kind(64, use_bias=False, use_scale=False, epsilon=0, rngs=nnx.Rngs(0))
    norm.mean[...], norm.var[...] = jnp.full(64, 1.0), jnp.full(64, 4.0)
    return norm


class NNXNormalized(nnx.Module):
    def __init__(self, norm=nnx.BatchNorm):
        self.norm = batch_norm(norm)
        self.dropout = nnx.Dropout(0.25, deterministic=True, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.dropout(self.norm(x, False), deterministic=True)


class LinenNormalized(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_bias=False, use_scale=False, epsilon=0)(x, False)
        return nn.Dropout(0.25, deterministic=True)(x)


STATISTICS = {"mean": np.full(64, 1, np.float32), "var": np.full(64, 4, np.float32)}
LINEN_VARIABLES = {"batch_stats": {"BatchNorm_0": STATISTICS}}


def run_nnx(name, key, x, count):
    return getattr(jdrop.nnx, name)(key, NNXNormalized(), x, num_samples=count)


def run_linen(name, key, x, count):
    model = jdrop.linen.convert(LinenNormalized())  # Flax's Dropout fails on an Explicit mesh.
    return getattr(jdrop.linen, name)(key, model, LINEN_VARIABLES, x, num_samples=count)


both_apis = pytest.mark.parametrize("run", [run_nnx, run_linen], ids=["nnx", "linen"])


def assert_normalized_and_dropped(samples):
    """The samples of those models on `7 * ROWS`. Batch statistics would give NaN."""
    assert distinct(samples) == len(samples)
    assert_allclose(np.unique(samples), [0, (7 - 1) / 2 / 0.75], rtol=1e-6)


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA is asked for a program."""
    events = []

    def listen(event, _seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@both_apis
class TestBothAPIs:
    def test_samples_have_dropout_on_and_batch_norm_in_evaluation(self, run):
        samples = np.asarray(run("mc_samples", KEY, 7 * ROWS, 20))
        assert samples.shape == (20, *ROWS.shape)
        assert_normalized_and_dropped(samples)
        assert abs((samples == 0).mean() - 0.25) < 4 * np.sqrt(0.25 * 0.75 / samples.size)
        assert_array_equal(run("mc_samples", KEY, 7 * ROWS, 20), samples)
        assert distinct([*samples, *run("mc_samples", LEGACY_KEY, 7 * ROWS, 20)]) == 40

    def test_moments_are_those_of_the_samples(self, run):
        samples = np.asarray(run("mc_samples", KEY, 7 * ROWS, 20), np.float64)
        mean, variance = run("mc_moments", KEY, 7 * ROWS, 20)
        assert_allclose(mean, samples.mean(0), rtol=1e-6)
        assert_allclose(variance, samples.var(0), rtol=2e-6)

    def test_moments_need_no_more_memory_for_more_samples(self, run):
        def memory(count):
            moments = jax.jit(lambda x: run("mc_moments", KEY, x, count))
            return moments.lower(ROWS).compile().memory_analysis().temp_size_in_bytes

        assert memory(100_000) == memory(10)

    @mesh_kinds
    def test_moments_on_a_mesh(self, run, kind):
        expected, mesh = run("mc_moments", KEY, 7 * ROWS, 20), make_mesh(kind)
        with jax.set_mesh(mesh):
            moments = run("mc_moments", KEY, place(7 * ROWS, mesh, "data"), 20)
        assert_allclose(moments, expected, rtol=1e-6)
        assert moments[1].sharding.shard_shape(ROWS.shape) == (2, 64)

    def test_in_shard_map_and_on_accelerators(self, run):
        def mean(x):
            return run("mc_moments", KEY, x, 3)[0]

        mesh = make_mesh()
        mapped = jax.shard_map(mean, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
        means = jax.jit(mapped)(place(7 * ROWS, mesh, "data"))
        assert_allclose(np.unique(np.round(means, 4)), np.arange(4) * 4 / 3, atol=1e-4)
        lower_for_accelerators(mean, ROWS)

    def test_the_gradient_of_the_mean_follows_the_masks(self, run):
        def total(x):
            mean, _ = run("mc_moments", KEY, x, 5)
            return mean.sum(), mean

        gradient, mean = jax.grad(total, has_aux=True)(7 * ROWS)
        assert_allclose(gradient, mean / (7 - 1), atol=1e-6)

    @pytest.mark.parametrize(
        "mode", [jax.debug_key_reuse, jax.debug_nans, jax.check_tracer_leaks, jax.disable_jit]
    )
    def test_under_a_debugging_mode(self, run, mode):
        expected = run("mc_moments", jax.random.key(0), 7 * ROWS, 2)
        with mode(True):
            assert_array_equal(run("mc_moments", jax.random.key(0), 7 * ROWS, 2), expected)

    def test_a_repeated_call_compiles_nothing(self, run, compilations):
        run("mc_samples", KEY, ROWS[:3], 2)
        first = len(compilations)
        run("mc_samples", KEY, 2 * ROWS[:3], 2)
        assert 0 < first == len(compilations)

    def test_bad_arguments_are_named(self, run):
        with pytest.raises(ValueError, match="num_samples must be at least 1"):
            run("mc_samples", KEY, ROWS, 0)
        with pytest.raises(TypeError, match="key must be a PRNG key"):
            run("mc_samples", None, ROWS, 2)


@dataclasses.dataclass(frozen=True)
class Config:
    deterministic: bool = True
    use_running_average: bool = False


class TestNNXFlags:
    def test_every_layer_is_on_and_the_model_is_left_alone(self):
        rngs = nnx.Rngs(0)
        attention = functools.partial(nnx.MultiHeadAttention, 2, 6, dropout_rate=0.25, decode=False)
        cell = jdrop.nnx.RecurrentDropoutCell(nnx.SimpleCell(6, 4, rngs=rngs), 0.5, rngs=rngs)
        layers = [
            attention(rngs=rngs),
            attention(attention_fn=jdrop.nnx.attention_fn, rngs=rngs),
            jdrop.nnx.Dropout(0.5, rngs=rngs),
            nnx.RNN(cell),
        ]
        model = nnx.List(layers)
        model.eval()
        graphdef, counts = nnx.graphdef(model), jax.tree.leaves(nnx.state(model, nnx.RngCount))
        with allow_promotion():
            samples = nnx_samples(model, SEQUENCES, method=lambda m, x: [each(x) for each in m])
        assert list(map(distinct, samples)) == [4] * 4
        assert nnx.graphdef(model) == graphdef
        assert jax.tree.leaves(nnx.state(model, nnx.RngCount)) == counts

    def test_a_flag_that_a_subclass_passes_to_its_base(self):
        class Mixin:
            def __call__(self, x, use_running_average):
                return super().__call__(x, False) * (1 if use_running_average else -1)

        class Norm(Mixin, nnx.BatchNorm):
            def __call__(self, x, train):
                return super().__call__(x, False)

        assert_normalized_and_dropped(nnx_samples(NNXNormalized(Norm), 7 * ROWS))

    @pytest.mark.parametrize("pytree", [True, False])
    def test_the_flags_of_the_users_own_module(self, pytree):
        class Mine(nnx.Module, pytree=pytree):
            use_running_average = False

            def __init__(self):
                self.dropout, self.config = flax_dropout(), Config()
                self.deterministic = nnx.Variable(jnp.array([True, True]))

            def positional(self, deterministic, use_running_average=False, /):
                return deterministic, use_running_average

            def default(self, *, deterministic=True, use_running_average=False):
                return deterministic, use_running_average

            def keywords(self, **options):
                return options["deterministic"], options["use_running_average"]

            @functools.partial(nnx.jit, static_argnums=(1, 2))
            def compiled(self, deterministic, use_running_average):
                return bool(deterministic), bool(use_running_average)

            def __call__(self):
                return self.dropout(ROWS), [
                    (self.deterministic[1], self.use_running_average),
                    dataclasses.astuple(self.config),
                    self.positional(True, False),
                    self.default(),
                    self.keywords(deterministic=True, use_running_average=False),
                    self.compiled(True, False),
                ]

        model = Mine()
        _, seen = nnx_samples(model)
        assert np.asarray(seen)[..., 0].tolist() == [[False, True]] * 6
        assert model.config == Config()
        assert model.deterministic[...].all()

    @pytest.mark.parametrize(
        "turn_off",
        [
            lambda layer: nnx.view(layer, deterministic=True),
            lambda layer: nnx.with_attributes(layer, deterministic=True),
            lambda layer: layer.eval() or layer,
        ],
        ids=["view", "with_attributes", "eval"],
    )
    def test_the_model_cannot_turn_a_layer_off_as_it_runs(self, turn_off):
        layers = nnx.List([flax_dropout(), jdrop.nnx.Dropout(0.5, rngs=nnx.Rngs(0))])
        samples = nnx_samples(layers, method=lambda m: [turn_off(each)(ROWS) for each in m])
        assert list(map(distinct, samples)) == [4, 4]

    def test_stacked_layers_under_scan_and_remat(self):
        def run(stack):
            step = nnx.remat(lambda layer: layer(ROWS, deterministic=True))
            return nnx.scan(step, in_axes=0, out_axes=0)(stack)

        stack = nnx.vmap(lambda rngs: nnx.Dropout(0.5, rngs=rngs))(nnx.Rngs(0).split(2))
        assert distinct(nnx_samples(stack, method=run).reshape(8, -1)) == 8

    def test_a_method_is_overruled_however_it_is_named(self):
        class Model(nnx.Module):
            def predict(self, key, deterministic):
                return 0.0 if deterministic else noise(key)

        model = Model()
        for method in ("predict", model.predict, Model.predict):
            assert distinct(nnx_samples(model, KEY, True, method=method)) == 4

    def test_a_linen_model_inside(self):
        model = nnx.bridge.ToNNX(LinenNormalized(), rngs=nnx.Rngs(0)).lazy_init(ROWS)
        for name, value in STATISTICS.items():
            model.BatchNorm_0[name][...] = jnp.asarray(value)
        assert_normalized_and_dropped(nnx_samples(model, 7 * ROWS))
        layer = nnx.bridge.ToNNX(nn.Dropout(0.5), rngs=nnx.Rngs(0))
        for model in (layer, jdrop.nnx.convert(layer)):
            assert distinct(nnx_samples(model, ROWS, True)) == 4

    def test_the_whole_models_control_still_sets_the_rate(self):
        attention = nnx.MultiHeadAttention(2, 6, dropout_rate=0.1, decode=False, rngs=nnx.Rngs(0))
        model = nnx.List([flax_dropout(), attention])
        model.eval()
        model = jdrop.nnx.with_dropout(model, rate=0.75)
        with allow_promotion():
            rows, mixed = nnx_samples(model, method=lambda m: (m[0](ROWS), m[1](SEQUENCES)))
        assert np.unique(rows).tolist() == [0, 4]
        assert distinct(mixed) == 4


class TestLinenFlags:
    @pytest.mark.parametrize("convert", [lambda model: model, jdrop.linen.convert])
    @allow_promotion()
    def test_attention_is_on(self, convert):
        model = nn.MultiHeadAttention(2, dropout_rate=0.25, deterministic=True)
        variables = jax.jit(model.init)(KEY, SEQUENCES)
        assert distinct(linen_samples(convert(model), SEQUENCES, variables=variables)) == 4

    @pytest.mark.parametrize("args", [(), (True,)])
    @pytest.mark.parametrize("lift", [lambda kind, **_: kind, nn.remat, nn.jit])
    def test_attention_written_by_hand_is_on(self, lift, args):
        class Attention(nn.Module):
            def __call__(self, x, deterministic=True):
                rng = None if deterministic else self.make_rng("dropout")
                return nn.dot_product_attention_weights(
                    x, x, dropout_rng=rng, dropout_rate=0.5, deterministic=deterministic
                )

        with allow_promotion():
            assert distinct(linen_samples(lift(Attention)(), SEQUENCES, *args)) == 4

    @pytest.mark.parametrize(
        "field, argument", [(None, None), (True, None), (None, True), (True, True)]
    )
    def test_a_flag_that_is_both_a_field_and_an_argument(self, field, argument):
        class Mine(nn.Module):
            deterministic: bool | None

            def __call__(self, deterministic=None):
                off = nn.merge_param("deterministic", self.deterministic, deterministic)
                return 0.0 if off else noise(self.make_rng("dropout"))

        assert distinct(linen_samples(Mine(field), argument)) == 4

    def test_the_flags_of_the_users_own_module(self):
        class Mine(nn.Module):
            config: Config
            deterministic: bool = True
            use_running_average: bool = False

            def setup(self):
                self.at_setup = self.deterministic, self.use_running_average

            def keywords(self, **options):
                return options["deterministic"], options["use_running_average"]

            def __call__(self):
                return noise(self.make_rng("dropout")), [
                    (self.deterministic, self.use_running_average),
                    self.at_setup,
                    dataclasses.astuple(self.config),
                    self.keywords(deterministic=True, use_running_average=False),
                ]

        _, seen = linen_samples(Mine(Config()))
        assert np.asarray(seen)[..., 0].tolist() == [[False, True]] * 4

    def test_flags_that_are_properties(self):
        class Mine(nn.Module):
            training: bool
            deterministic = property(lambda self: not self.training)
            use_running_average = property(lambda self: self.training)

            @nn.compact
            def __call__(self):
                return nn.Dropout(0.5)(ROWS, False), (self.deterministic, self.use_running_average)

        _, seen = linen_samples(Mine(False))
        assert np.asarray(seen)[:, 0].tolist() == [False, True]

    def test_a_flag_that_a_subclass_passes_to_its_base(self):
        class Mine(nn.Dropout):
            def __call__(self, x, train):
                return super().__call__(x, not train)

        assert distinct(linen_samples(Mine(0.5), ROWS, False)) == 4

    def test_an_nnx_model_inside(self):
        model = nnx.bridge.ToLinen(NNXNormalized, skip_rng=True)
        with pytest.raises(TypeError, match="cannot refresh"):  # It seeds its own stream.
            linen_samples(model, 7 * ROWS)
        model = nnx.bridge.to_linen(nnx.Dropout, 0.5, deterministic=True)
        assert distinct(linen_samples(model, ROWS)) == 4

    def test_a_lifted_layer_shares_no_trace_with_the_plain_model(self):
        model = nn.jit(nn.Dropout)(0.5, deterministic=True)
        for _ in range(2):
            assert_array_equal(model.apply({}, ROWS, rngs={"dropout": KEY}), ROWS)
            assert distinct(linen_samples(model, ROWS)) == 4


def test_what_is_only_named_like_a_flag_is_left_alone():
    class NNXModel(nnx.Module):
        def __init__(self):
            self.deterministic = nnx.Sequential(jnp.negative)

        def __call__(self, key, deterministic):
            return noise(key), self.deterministic(deterministic)

    class LinenModel(nn.Module):
        def deterministic(self, x):
            return -x

        def __call__(self, key, deterministic):
            return noise(key), self.deterministic(deterministic)

    assert_array_equal(nnx_samples(NNXModel(), KEY, ROWS)[1], [-ROWS] * 4)
    assert_array_equal(linen_samples(LinenModel(), KEY, ROWS)[1], [-ROWS] * 4)


def test_a_hugging_face_bert_has_the_samples_of_its_training_mode():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 4}
    config = transformers.BertConfig(
        num_hidden_layers=1, num_attention_heads=2, hidden_dropout_prob=0.0, **sizes
    )  # So the only dropout is the one that its attention writes by hand.
    bert = transformers.FlaxBertModel(config, _do_init=False).module
    inputs = np.array([[0, 1, 2, 3]]), np.ones((1, 4), np.int32)
    with allow_promotion():
        variables = jax.jit(bert.init)(KEY, *inputs)
        samples = linen_samples(bert, *inputs, variables=variables).last_hidden_state
        rngs = {"dropout": jax.random.fold_in(KEY, jax.random.bits(KEY, dtype=np.uint32))}
        train = jax.jit(functools.partial(bert.apply, deterministic=False))
        expected = train(variables, *inputs, rngs=rngs).last_hidden_state
    assert distinct(samples) == 4
    assert_allclose(samples[0], expected, atol=1e-6)


class TestKeys:
    def test_each_sample_folds_its_number_into_the_keys(self):
        first = jax.random.bits(KEY, dtype=np.uint32)
        given = jax.random.key(3)
        expected = [noise(jax.random.fold_in(given, first + number)) for number in range(4)]
        assert_array_equal(samples_of(lambda _, key: noise(key), given), expected)

    def test_samples_are_the_first_releases(self):
        def digits(samples):
            return "".join(str(int(value)) for value in np.ravel(samples[:2]))

        layer = jdrop.nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        assert digits(nnx_samples(layer, ROWS[0, :8])) == "2022220220020202"
        assert digits(linen_samples(jdrop.linen.Dropout(0.5), ROWS[0, :8])) == "2202222220200200"

    def test_nnx_refreshes_keys_given_to_the_call(self):
        def predict(layer, streams, keys, rngs):
            return layer(ROWS, rngs=streams), layer(ROWS, rngs=keys[1]), layer(ROWS, rngs=rngs)

        layer, keys = jdrop.nnx.Dropout(0.5, deterministic=True), jax.random.split(KEY)
        samples = nnx_samples(layer, nnx.Rngs(0), keys, rngs=LEGACY_KEY, method=predict)
        assert list(map(distinct, samples)) == [4, 4, 4]

    def test_linen_refreshes_other_collections_and_cells(self):
        class Model(nn.Module):
            rate: jax.Array

            @nn.compact
            def other(self, x):
                cell = jdrop.linen.RecurrentDropoutCell(nn.SimpleCell(4), 0.5, deterministic=True)
                dropout = jdrop.linen.Dropout(self.rate, rng_collection="noise")
                return nn.RNN(cell)(x), dropout(x, True)

        model = Model(jnp.float32(0.5))
        options = {"method": "other", "rngs": {"noise": LEGACY_KEY}}
        with allow_promotion():
            variables = jax.jit(lambda: model.init(KEY, SEQUENCES, method="other"))()
            samples = linen_samples(model, SEQUENCES, variables=variables, **options)
        assert list(map(distinct, samples)) == [4, 4]

    @pytest.mark.parametrize(
        "draw",
        [
            noise,
            lambda key: jdrop.dropout(key, ROWS, 0.5)[0],
            lambda key: jdrop.gaussian_dropout(key, ROWS, 0.5)[0],
        ],
        ids=["jax", "dropout", "gaussian"],
    )
    @pytest.mark.parametrize(
        "argument, to_key",
        [
            (LEGACY_KEY, lambda key: key),
            (np.stack([LEGACY_KEY] * 3), lambda keys: keys[1]),
            (np.array(3), jax.random.key),
            (None, lambda _: KEY),
            (None, lambda _: LEGACY_KEY),
        ],
        ids=["legacy", "legacy batch", "seed", "closed over", "legacy closed over"],
    )
    def test_a_key_that_cannot_be_refreshed_is_refused(self, draw, argument, to_key):
        with pytest.raises(TypeError, match=r"cannot refresh.*legacy PRNG key"):
            samples_of(lambda key, given: (noise(key), draw(to_key(given))), argument)

    def test_a_legacy_key_in_the_models_state_is_refused(self):
        model = nnx.Dict(dropout=flax_dropout(), key=nnx.Variable(LEGACY_KEY))
        with pytest.raises(TypeError, match="cannot refresh"):
            nnx_samples(model, method=lambda m: (m["dropout"](ROWS), noise(m["key"][...])))

    def test_what_only_looks_like_a_fixed_key_is_accepted(self):
        def model(key, tokens):
            noise(jax.random.key(1))  # It reaches no output.
            mixed = jax.random.fold_in(jax.random.split(LEGACY_KEY)[0], jax.random.bits(key))
            return noise(mixed), tokens

        samples, tokens = samples_of(model, LEGACY_KEY)
        assert distinct(samples) == 4
        assert_array_equal(tokens, [LEGACY_KEY] * 4)


# Each gives its two arguments back in their order, through one kind of inner program. The loops
# hand a value on from carry to carry, so that it shows only after several steps.
def through_scan(first, second):
    def step(carry, _):
        return (first, carry[0], second, carry[2]), (carry[1], carry[3])

    _, (firsts, seconds) = jax.lax.scan(step, (jnp.zeros(3),) * 4, length=3)
    return firsts[-1], seconds[-1]


def through_while(first, second):
    def step(carry):
        return carry[0] + 1, first, carry[1], second, carry[3]

    carry = jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, *[jnp.zeros(3)] * 4))
    return carry[2], carry[4]


def through_refs(first, second):
    refs = [jax.new_ref(jnp.zeros(3)) for _ in range(2)]
    refs[0][...], refs[1][...] = first, second
    return refs[0][...], refs[1][...]


def pair(first, second):
    return first, second


with_own_derivative = jax.custom_vjp(pair)
with_own_derivative.defvjp(lambda *both: (both, None), lambda _, both: both)

inner_programs = pytest.mark.parametrize(
    "through",
    [
        jax.jit(pair),
        jax.checkpoint(pair),
        with_own_derivative,
        lambda *both: jax.lax.cond(True, pair, lambda a, b: (2 * a, 2 * b), *both),
        through_scan,
        through_while,
        through_refs,
    ],
    ids=["jit", "remat", "custom_vjp", "cond", "scan", "while", "refs"],
)


class TestEqualSamples:
    @inner_programs
    def test_the_key_is_followed_through(self, through):
        def model(which, other):
            return lambda key: through(noise(key), other())[which]

        assert distinct(samples_of(model(0, lambda: noise(KEY)))) == 4
        with pytest.raises(ValueError, match=r"No output depends.*none reaches its outputs"):
            samples_of(model(1, lambda: jnp.ones(3)))
        with pytest.raises(TypeError, match="cannot refresh"):
            samples_of(model(1, lambda: noise(KEY)))

    def test_a_random_branch_or_number_of_steps_counts(self):
        def branch(key):
            return jax.lax.cond(noise(key)[0] > 0.5, lambda: 1, lambda: 0)

        def steps(key):
            limit = 1000 * noise(key)[0]
            return jax.lax.while_loop(lambda n: n < limit, lambda n: n + 1, 0.0)

        draws = np.asarray(samples_of(noise))[:, 0]
        assert_array_equal(samples_of(branch), draws > 0.5)
        assert_array_equal(samples_of(steps), np.ceil(1000 * draws))

    def test_a_model_that_skips_its_dropout_is_told_so(self):
        def predict(layer, train):
            return layer(ROWS) if train else ROWS

        assert distinct(nnx_samples(flax_dropout(), True, method=predict)) == 4
        with pytest.raises(ValueError, match=r"ran no dropout.*train=True"):
            nnx_samples(flax_dropout(), False, method=predict)
        with pytest.raises(ValueError, match=r"ran no dropout.*rate is 0"):
            jax.jit(lambda x: linen_samples(nn.Dropout(0.0), x))(ROWS)


class TestNothingIsStale:
    @pytest.mark.parametrize(
        "make", [float, np.float32, np.array, jnp.array, lambda v: np.full(3, v, np.float32)]
    )
    @pytest.mark.parametrize("inside", [lambda f: f, jax.jit], ids=["plain", "jit"])
    def test_a_changed_setting(self, make, inside):
        class Model(nnx.Module):
            def __call__(self, key):
                return inside(lambda key: noise(key) * self.config.temperature)(key)

        class Settings:
            pass

        model = Model()
        model.config = Settings()
        results = []
        for temperature in (1.0, 2.0, 1.0):
            model.config.temperature = make(temperature)
            with allow_promotion():
                results.append(nnx_samples(model, KEY))
        assert_array_equal(results, [results[0], 2 * results[0], results[0]])

    def test_an_array_changed_in_place(self):
        first, second = np.ones(3, np.float32), np.ones(3, np.float32)
        before = np.array(samples_of(lambda key: noise(key) * first))
        first *= 2
        assert_array_equal(samples_of(lambda key: noise(key) * first), 2 * before)
        assert_array_equal(samples_of(lambda key: noise(key) * second), before)

    def test_a_changed_callback(self):
        def model(function):
            return lambda key: jax.pure_callback(function, ROWS[0, :3], noise(key))

        assert_array_equal(samples_of(model(np.negative)), -samples_of(model(np.positive)))

    def test_a_changed_derivative(self):
        def gradient(slope):
            identity = jax.custom_jvp(lambda x: x)
            identity.defjvp(lambda x, dx: (x[0], slope * dx[0]))

            def total(x):
                return samples_of(lambda key, x: identity(x) * noise(key), x).sum()

            total(jnp.ones(3))
            return jax.grad(total)(jnp.ones(3))

        assert_array_equal(gradient(2), 2 * gradient(1))

    def test_a_changed_structure(self):
        output = types.SimpleNamespace(name="old")
        model = Function(lambda key: {output.name: noise(key)})
        assert list(linen_samples(model)) == ["old"]
        output.name = "new"
        assert list(linen_samples(model)) == ["new"]


class TestMoments:
    def test_a_large_mean_and_other_dtypes(self):
        def model(key):
            y = jdrop.dropout(key, ROWS[0], 0.5)[0]
            kinds = {"half": jnp.bfloat16, "integer": jnp.int32, "complex": jnp.complex64}
            outputs = {name: y.astype(dtype) for name, dtype in kinds.items()}
            return outputs | {"offset": y + 4096, "complex": outputs["complex"] * (1 + 1j)}

        samples = jdrop.linen.mc_samples(KEY, Function(model), {}, num_samples=400)
        mean, variance = moments_of(model, count=400)
        assert mean["half"].dtype == mean["integer"].dtype == np.float32
        for name, values in samples.items():
            exact = np.asarray(values).astype(np.complex128)
            assert variance[name].dtype == np.float32
            assert_allclose(mean[name], exact.mean(0), rtol=3e-7)
            # A sum of squares would lose every digit: float32 steps by 2 at 4096**2.
            assert_allclose(variance[name], exact.var(0), rtol=3e-7)

    def test_a_million_samples(self):
        def model(key):
            return jdrop.dropout(key, 100 * ROWS[0, :4], 0.5)[0]

        samples = jdrop.linen.mc_samples(KEY, Function(model), {}, num_samples=10**6)
        exact = np.asarray(samples, np.float64)
        mean, variance = moments_of(model, count=10**6)
        assert_allclose(mean, exact.mean(0), rtol=1e-7)
        assert_allclose(variance, exact.var(0), rtol=1e-7)
        assert variance.max() <= 10_000

    def test_infinite_and_extreme_outputs(self):
        lowest = np.finfo(np.float32).min
        heads = np.array([-np.inf, -np.inf, np.inf, np.inf, np.nan, lowest, lowest, 1e19], "f4")
        tails = np.array([-np.inf, 1, 1, -np.inf, 1, lowest, -lowest, 0], "f4")

        def model(key):
            return jnp.where(jax.random.bernoulli(key), heads, tails)

        samples = jdrop.linen.mc_samples(KEY, Function(model), {}, num_samples=101)
        exact = np.asarray(samples, np.float64)
        mean, variance = moments_of(model, count=101)
        with np.errstate(invalid="ignore"):
            assert_allclose(mean, exact.mean(0), rtol=1e-5)
        assert not np.isfinite(variance[:5]).any()
        assert_allclose(variance[5:], [0, np.inf, exact[:, -1].var()], rtol=1e-6)
