"""The Linen modules: the shared suite, and what only Linen has."""

import functools
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization
from numpy.testing import assert_allclose, assert_array_equal

import jdrop
import jdrop.linen
from tests.support import KEY, lower_for_accelerators
from tests.support.flax_suite import ROWS, SEQUENCES, Suite, assert_trees_equal, distinct

RNGS = {"dropout": KEY}


class Key(nn.Module):
    def __call__(self):
        return self.make_rng("dropout")


class TestLinen(Suite):
    api = jdrop.linen

    def layer(self, name, rate, key, **options):
        module = getattr(jdrop.linen, name)(rate, **options)
        rngs = {} if key is None else {"dropout": key}
        return functools.partial(module.apply, {}, deterministic=False, rngs=rngs)

    def first_key(self, key):
        return Key().apply({}, rngs={"dropout": key})


class Block(nn.Module):
    dropout: type = nn.Dropout
    attention_fn: object = nn.dot_product_attention

    @nn.compact
    def __call__(self, x, train, mask=None):
        attention = nn.MultiHeadAttention(2, dropout_rate=0.25, attention_fn=self.attention_fn)
        x = attention(x, mask=mask, deterministic=not train)
        return self.dropout(0.5, (1,))(x, not train)


OURS = Block(jdrop.linen.Dropout, jdrop.linen.attention_fn)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(lambda: Block().init(KEY, SEQUENCES, False))()


def train(model, variables):
    return jax.jit(lambda: model.apply(variables, SEQUENCES, True, rngs=RNGS))()


def test_dropout_gets_the_keys_that_flaxs_gets(monkeypatch):
    class Twice(nn.Module):
        dropout: type

        @nn.compact
        def __call__(self, x):
            layer = self.dropout(0.5, rng_collection="noise")
            layer(x, True)  # Takes no key.
            return layer(x, False), layer(x, False), self.dropout(0.5, (), False)(x)

    rngs, keys = {"noise": KEY, "params": jax.random.key(1)}, []
    monkeypatch.setattr(jax.random, "bernoulli", lambda key, **_: keys.append(key) or True)
    Twice(nn.Dropout).apply({}, ROWS, rngs=rngs)
    expected = tuple(jdrop.dropout(key, ROWS, 0.5)[0] for key in keys)
    assert_trees_equal(Twice(jdrop.linen.Dropout).apply({}, ROWS, rngs=rngs), expected)


@pytest.mark.parametrize("layer", [jdrop.linen.Dropout, jdrop.linen.DropPath])
def test_the_flag_is_given_exactly_once(layer):
    with pytest.raises(ValueError, match="deterministic"):
        layer(0.5).apply({}, ROWS)
    with pytest.raises(ValueError, match="deterministic"):
        layer(0.5, deterministic=True).apply({}, ROWS, True)


@pytest.mark.parametrize("layer", [jdrop.linen.Dropout, jdrop.linen.ChannelDropout])
def test_a_layer_can_be_subclassed_and_lifted(layer):
    class Mine(layer):
        extra: int = 1

    expected = layer(0.5).apply({}, ROWS, False, KEY)
    for cls in (Mine, nn.remat(Mine), nn.jit(layer)):
        module = cls(0.5, deterministic=False, axis_name=[], name="mine")
        assert_array_equal(module.apply({}, ROWS, rng=KEY), expected)
        assert len({module, module.clone(), module.clone(rate=0.25)}) == 2


def test_scanned_and_rematted_layers_each_take_their_own_rate():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, rate):
            return x, jdrop.linen.Dropout(rate)(x, False)

    stack = nn.scan(nn.remat(Layer), split_rngs={"dropout": True})()
    _, y = stack.apply({}, ROWS, jnp.array([0, 0.5, 0.5, 1]), rngs=RNGS)
    assert [np.unique(layer).tolist() for layer in y] == [[1], [0, 2], [0, 2], [0]]
    assert distinct(y) == 4


def test_a_converted_model_is_the_model_written_with_jdrop(variables):
    model, before = Block(), train(Block(), variables)
    converted = jdrop.linen.convert(model)
    assert_array_equal(train(converted, variables), train(OURS, variables))
    assert_array_equal(train(model, variables), before)
    assert converted.dropout is nn.Dropout
    with pytest.raises(AttributeError, match="no bind"):
        converted.bind(variables)


def test_a_converted_model_loads_the_checkpoint_and_evaluates_alike(variables):
    converted = jdrop.linen.convert(Block())
    target = jax.eval_shape(lambda: converted.init(KEY, SEQUENCES, False))
    restored = serialization.from_bytes(target, serialization.to_bytes(variables))
    real = np.arange(5) < np.array([5, 2, 0])[:, None]
    mask = nn.make_attention_mask(real, real)
    expected = jax.jit(lambda: Block().apply(variables, SEQUENCES, False, mask))()
    actual = jax.jit(lambda: converted.apply(restored, SEQUENCES, False, mask))()
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("lift", [nn.jit, nn.remat])
def test_conversion_and_the_original_never_share_a_trace(lift):
    class Inner(nn.Module):
        @nn.compact
        def __call__(self, x, key):
            return nn.Dropout(0.5)(x, False, key)

    model = lift(Inner)()
    flaxs = 2 * np.asarray(jax.random.bernoulli(KEY, 0.5, ROWS.shape))
    converted = jax.jit(jdrop.linen.convert(model).apply)
    assert_array_equal(model.apply({}, ROWS, KEY), flaxs)
    for x in (ROWS, ROWS[:2]):
        assert_array_equal(converted({}, x, KEY), jdrop.dropout(KEY, x, 0.5)[0])
    assert_array_equal(model.apply({}, ROWS[:2], KEY), flaxs[:2])


def test_convert_passes_on_its_options(variables):
    converted = jdrop.linen.convert(Block(), axis_name="i", forward_mode=True)
    attention_fn = functools.partial(jdrop.linen.attention_fn, axis_name="i")
    ours = Block(functools.partial(jdrop.linen.Dropout, axis_name="i"), attention_fn)

    def run(model, x):
        return jax.vmap(lambda x: model.apply(variables, x, True, rngs=RNGS), axis_name="i")(x)

    x = np.stack([SEQUENCES] * 2)
    y, _ = jax.jit(lambda x: jax.jvp(functools.partial(run, converted), (x,), (x,)))(x)
    assert_allclose(y, jax.jit(functools.partial(run, ours))(x), atol=2e-6)
    lower_for_accelerators(jax.grad(lambda x: run(converted, x).sum()), x)


def test_convert_warns_once_of_each_skip_and_of_finding_nothing(variables):
    class Mine(nn.Dropout):
        pass

    model = Block(Mine, functools.partial(nn.dot_product_attention))
    converted = jdrop.linen.convert(model)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        y = train(converted, variables)
        jax.eval_shape(lambda: converted.apply(variables, SEQUENCES, False))
    assert_array_equal(y, train(model, variables))
    subclass, custom, nothing = caught
    assert "Mine_0: Mine is a subclass" in str(subclass.message)
    assert "MultiHeadAttention_0: it has a custom attention_fn" in str(custom.message)
    assert "found nothing" in str(nothing.message)
    assert nothing.filename == __file__


def test_convert_reaches_lifted_layers_without_a_warning():
    converted = jdrop.linen.convert(nn.remat(nn.Dropout)(0.5, deterministic=False))
    with warnings.catch_warnings(action="error", category=UserWarning):
        y = converted.apply({}, ROWS, rng=KEY)
    assert_array_equal(y, jdrop.dropout(KEY, ROWS, 0.5)[0])


def test_jdrop_loads_no_flax_and_says_what_to_install():
    script = """
import importlib, sys, jdrop
assert not [name for name in sys.modules if name.split(".")[0] == "flax"]
class Absent:
    def find_spec(self, name, path, target=None):
        if name == "flax":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
for name in ("jdrop.nnx", "jdrop.linen"):
    try:
        importlib.import_module(name)
    except ImportError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Flax is not installed") == 2
    assert result.stdout.count('pip install ".[flax]"') == 2
