"""The NNX modules: the shared suite, and what only NNX has."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jdrop
import jdrop.nnx
from tests.support import KEY, lower_for_accelerators, make_mesh, place
from tests.support.flax_suite import ROWS, SEQUENCES, Suite, assert_trees_equal, distinct


def seeded(key):
    return None if key is None else nnx.Rngs(dropout=key)


def snapshot(model):
    """The state as NumPy arrays, by path."""

    def plain(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(plain, nnx.state(model))


class TestNNX(Suite):
    api = jdrop.nnx

    def layer(self, name, rate, key, **options):
        return getattr(jdrop.nnx, name)(rate, rngs=seeded(key), **options)

    def first_key(self, key):
        return nnx.Dropout(0.5, rngs=seeded(key)).rngs()


class Block(nnx.Module):
    def __init__(self, dropout=nnx.Dropout, seed=0, **options):
        rngs = nnx.Rngs(seed, dropout=seed + 1)
        self.attention = nnx.MultiHeadAttention(
            2, 6, dropout_rate=0.25, decode=False, deterministic=False, rngs=rngs, **options
        )
        self.dropout = dropout(0.5, broadcast_dims=(1,), rngs=rngs)

    def __call__(self, x, mask=None):
        return self.dropout(self.attention(x, mask=mask))


def ours(seed=0):
    return Block(jdrop.nnx.Dropout, seed, attention_fn=jdrop.nnx.attention_fn)


forward = nnx.jit(lambda model, mask=None: model(SEQUENCES, mask))


@pytest.mark.parametrize("rate", [0.0, 0.5, np.float32(0.5), 1])
def test_streams_and_state_stay_in_step_with_flaxs(rate):
    def history(dropout):
        rngs = nnx.Rngs(0, noise=1)
        layers = dropout(rate, rng_collection="noise", rngs=rngs), dropout(rate, rngs=rngs.default)
        for layer in layers:
            layer(ROWS)
            layer(ROWS, deterministic=True)
            for source in (rngs, rngs.noise, KEY, jax.random.PRNGKey(0)):
                layer(ROWS, rngs=source)
        return snapshot((rngs, layers, dropout(rate)))

    assert_trees_equal(history(jdrop.nnx.Dropout), history(nnx.Dropout))


def test_each_source_of_keys_is_used():
    layer = jdrop.nnx.Dropout(0.5, rngs=nnx.Rngs(9))
    expected, _ = jdrop.dropout(nnx.Rngs(0)(), ROWS, 0.5)
    for source in (nnx.Rngs(dropout=0), nnx.Rngs(0).default, nnx.Rngs(0)()):
        assert_array_equal(layer(ROWS, rngs=source), expected)


def test_train_eval_view_and_reseed():
    model = nnx.Sequential(jdrop.nnx.Dropout(0.5, rngs=seeded(KEY)), jdrop.nnx.DropPath(0.0))
    model.eval()
    assert_array_equal(model(ROWS), ROWS)
    nnx.reseed(model, dropout=1)
    first = nnx.view(model, deterministic=False)(ROWS)
    assert model.layers[1].deterministic
    model.train()
    assert distinct([ROWS, first, model(ROWS)]) == 3
    nnx.reseed(model, dropout=1)
    assert_array_equal(model(ROWS), first)
    assert "turns dropout off" in nnx.view_info(model)


def test_errors_have_flaxs_types():
    with pytest.raises(ValueError, match="deterministic is None"):
        jdrop.nnx.Dropout(0.5, deterministic=None)(ROWS)
    with pytest.raises(ValueError, match="rngs is None"):
        jdrop.nnx.Dropout(0.5)(ROWS)
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs"):
        jdrop.nnx.Dropout(0.5, rngs=KEY)
    with pytest.raises(TypeError, match="rngs must be a PRNG key"):
        jdrop.nnx.Dropout(0.5)(ROWS, rngs=0)


def test_a_schedule_takes_the_same_keys_eagerly_and_under_jit():
    def step(layer, count):
        return layer(ROWS, rate=optax.linear_schedule(0.0, 0.5, 2)(count))

    eager, compiled = (jdrop.nnx.Dropout(0.0, rngs=seeded(KEY)) for _ in range(2))
    for count in jnp.arange(3):
        assert_array_equal(nnx.jit(step)(compiled, count), step(eager, count))


def test_vmapped_layers_hold_their_own_rates_under_scan_and_remat():
    rates, keys = jnp.array([0.0, 0.25, 0.5, 1.0]), jax.random.split(KEY, 4)
    stack = nnx.vmap(lambda rate, key: jdrop.nnx.Dropout(rate, rngs=seeded(key)))(rates, keys)
    assert not nnx.state(stack, nnx.Param)
    assert_array_equal(nnx.state(stack, jdrop.nnx.DropoutRate)["rate"][...], rates)

    @nnx.jit
    @functools.partial(nnx.grad, argnums=1, has_aux=True)
    def run(stack, x):
        y = nnx.scan(nnx.remat(lambda layer, x: layer(x)), in_axes=0, out_axes=0)(stack, x)
        return y.sum(), y

    gradient, y = run(stack, jnp.stack([ROWS] * 4))
    pairs = zip(rates.tolist(), keys, strict=True)
    assert_array_equal(y, [jdrop.nnx.Dropout(rate, rngs=seeded(key))(ROWS) for rate, key in pairs])
    assert_array_equal(gradient, y)


def test_a_stream_advances_through_shard_map():
    layer, mesh = jdrop.nnx.Dropout(0.5, rngs=seeded(KEY)), make_mesh()
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    run = nnx.jit(nnx.shard_map(lambda layer, x: layer(x), mesh=mesh, **specs))
    steps = [np.split(np.asarray(run(layer, place(ROWS, mesh, "data"))), 4) for _ in range(2)]
    assert distinct([*steps[0], *steps[1]]) == 8


def test_orbax_checkpoints_pass_between_flax_and_jdrop(tmp_path):
    def load(model, source, name):
        forward(source)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, nnx.state(source))
            checkpointer.wait_until_finished()
            nnx.update(model, checkpointer.restore(tmp_path / name, nnx.state(model)))
        assert_trees_equal(snapshot(model), snapshot(source))
        return model

    written = load(ours(2), Block(), "first")
    back = load(Block(seed=4), written, "second")
    converted = load(jdrop.nnx.convert(Block(seed=6)), back, "third")
    real = np.arange(5) < np.array([5, 2, 0])[:, None]
    mask = nnx.make_attention_mask(real, real)
    converted.eval()
    back.eval()
    assert_allclose(forward(converted, mask), forward(back, mask), atol=1e-6)


def test_a_converted_model_is_the_model_written_with_jdrop():
    model = Block()
    graphdef, state = nnx.graphdef(model), snapshot(model)
    assert_array_equal(forward(jdrop.nnx.convert(model)), forward(ours()))
    assert nnx.graphdef(model) == graphdef
    assert_trees_equal(snapshot(model), state)


def test_convert_reaches_containers_and_keeps_sharing():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.shared = nnx.Dropout(0.1, rngs=rngs)
            self.pair = nnx.data((self.shared, nnx.Dropout(0.2)))
            self.nested = nnx.data({"a": [nnx.Dropout(0.3, rngs=rngs)]})
            self.listed = nnx.List([nnx.Dict(a=nnx.Dropout(0.4))])

    model = Model(nnx.Rngs(0))
    copy = jdrop.nnx.convert(model)
    assert copy.pair[0] is copy.shared
    for layer in (*copy.pair, copy.nested["a"][0], copy.listed[0]["a"]):
        assert type(layer) is jdrop.nnx.Dropout
    assert type(model.pair[1]) is nnx.Dropout
    assert_trees_equal(snapshot(copy), snapshot(model))


def test_convert_passes_on_its_options():
    model = jdrop.nnx.convert(Block(), axis_name=["i"], forward_mode=True)

    def run(x):
        copy = nnx.clone(model)
        return copy.attention(x), copy.dropout(x)

    def jvp(x):
        return jax.jvp(jax.vmap(run, axis_name="i"), (x,), (x,))

    x = np.stack([SEQUENCES] * 2)
    assert list(map(distinct, jax.jit(jvp)(x)[0])) == [2, 2]
    lower_for_accelerators(jvp, x)


def test_convert_warns_of_each_skip_and_of_finding_nothing():
    class Mine(nnx.Dropout):
        pass

    custom = functools.partial(nnx.dot_product_attention)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        model, _ = jdrop.nnx.convert([Block(Mine, attention_fn=custom), ours()])
    assert type(model.dropout) is Mine
    assert model.attention.attention_fn is custom
    attention, subclass, nothing = caught
    assert "0/attention: it has a custom attention_fn" in str(attention.message)
    assert "0/dropout: Mine is a subclass" in str(subclass.message)
    assert "found nothing" in str(nothing.message)
    assert nothing.filename == __file__
