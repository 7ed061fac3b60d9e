"""`convert` on transformers built with Keras, Equinox, Haiku and Hugging Face's Flax models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdrop
from benchmarks.libraries import MODELS
from tests.support import KEY, allow_promotion, assert_same, normal

pytestmark = pytest.mark.filterwarnings("error:jdrop")
X = normal(2, 32, 16)
EXPECTED = {
    "Keras": ["multi_head_attention", "dropout", "dropout"],
    "Equinox": ["Sequential/layers/0/attention/dropout", *["Sequential/layers/0/dropout"] * 2],
    "Haiku": ["libraries.py"] * 2,
    "BERT": ["embeddings/dropout", "0/attention/self", "attention/output/dropout", "0/output"],
    "GPT-2": ["Module/dropout", "h/0/attn (", "attn/resid_dropout", "h/0/mlp/dropout"],
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    with allow_promotion():
        yield request.param, *MODELS[request.param](layers=1, tokens=32, width=16, rate=0.25)


def gradient(apply):
    def loss(params):
        y = apply(params, KEY, X, True)
        return (y * X).mean(), y

    return jax.grad(loss, has_aux=True)


def test_no_site_is_left(model):
    name, apply, params = model
    for fn, drawn_by in ((apply, "jax.random"), (jdrop.convert(apply), "jdrop")):
        found = jdrop.sites(fn, params, KEY, X, True)
        assert {(site.rate, site.drawn_by) for site in found} == {(0.25, drawn_by)}
        assert all(part in site.where for part, site in zip(EXPECTED[name], found, strict=True))


def test_evaluation_is_the_same(model):
    _, apply, params = model
    evaluate = functools.partial(apply, training=False)
    with pytest.warns(UserWarning, match="found no"):
        assert_same(
            jax.jit(jdrop.convert(evaluate))(params, KEY, X), jax.jit(evaluate)(params, KEY, X)
        )


def test_gradients_follow_the_forward_mask(model, monkeypatch):
    """The reference is the unconverted model, handed `draw_mask`'s masks."""
    _, apply, params = model
    converted = jax.jit(gradient(jdrop.convert(apply)))(params)
    with monkeypatch.context() as patch:
        patch.setattr(
            jax.random,
            "bernoulli",
            lambda key, p, shape: jdrop.draw_mask(key, shape, 1 - p).unpack(),
        )
        reference = jax.jit(gradient(apply))(params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), converted, reference)


@pytest.mark.parametrize("name", ["Keras", "Equinox"])
@allow_promotion()
def test_masks_stay_packed_and_memory_falls(name):
    apply, params = MODELS[name](layers=1, tokens=256, width=16, rate=0.1)

    def compiled(apply):
        step = jax.grad(lambda params, key, x: (apply(params, key, x, True) ** 2).mean())
        return jax.jit(step).lower(params, KEY, jnp.ones((2, 256, 16))).compile()

    own, converted = compiled(apply), compiled(jdrop.convert(apply))
    buffers = converted.as_text().partition("\nENTRY")[2]
    assert "u32[2,4,256,8]" in buffers and "pred[2,4,256,256]" not in buffers
    assert converted.memory_analysis().temp_size_in_bytes < own.memory_analysis().temp_size_in_bytes


@allow_promotion()
def test_keras_fit_draws_a_new_mask_each_step():
    import keras

    def fit(convert):
        """One step moves each weight by 1 if its input is kept, so the weights count the masks."""
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5, seed=3), dense])
        model.compile(keras.optimizers.SGD(0.5), loss=lambda _, y: -y)
        model.train_step = convert(model.train_step)
        model.fit(np.ones((3, 64)), np.ones(3), batch_size=1, verbose=0)
        return np.asarray(dense.kernel.value).T

    seeds = keras.random.SeedGenerator(3)
    masks = [jdrop.draw_mask(seeds.next(), (1, 64), 0.5).unpack() for _ in range(3)]
    assert_same(fit(jdrop.convert), np.sum(masks, 0, dtype="float32"))


@allow_promotion()
def test_a_keras_model_called_with_its_state_inside():
    import keras

    layer = keras.layers.Dropout(0.5)
    before = np.asarray(layer.seed_generator.state.value)
    assert len(jdrop.sites(layer, X, training=True)) == 1
    with pytest.raises(ValueError, match="must be pure"):
        jdrop.convert(layer)(X, training=True)
    assert_same(layer.seed_generator.state.value, before)
