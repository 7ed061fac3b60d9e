"""One small transformer in each library that `jdrop.convert` is for, with that library's dropout.

Each builder gives `(apply, params)`, and `apply(params, key, x, training)` is pure.
"""

import os

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp

os.environ["KERAS_BACKEND"] = "jax"

HEADS = 4


def keras_model(layers, tokens, width, rate):
    import keras

    x = inputs = keras.Input((tokens, width))
    for _ in range(layers):
        h = keras.layers.LayerNormalization()(x)
        h = keras.layers.MultiHeadAttention(HEADS, width // HEADS, dropout=rate)(h, h)
        x = x + keras.layers.Dropout(rate)(h)
        h = keras.layers.Dense(4 * width, "relu")(keras.layers.LayerNormalization()(x))
        x = x + keras.layers.Dropout(rate)(keras.layers.Dense(width)(h))
    model = keras.Model(inputs, x)

    def apply(params, key, x, training):
        # The model's only other state is a seed for each dropout layer.
        seeds = jax.random.bits(key, (len(model.non_trainable_variables), 2), "uint32")
        return model.stateless_call(params, list(seeds), x, training=training)[0]

    return apply, [variable.value for variable in model.trainable_variables]


class EquinoxBlock(eqx.Module):
    norms: list
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, width, rate, key):
        first, second = jax.random.split(key)
        self.norms = [eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)]
        self.attention = eqx.nn.MultiheadAttention(HEADS, width, dropout_p=rate, key=first)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, depth=1, key=second)
        self.dropout = eqx.nn.Dropout(rate)

    def __call__(self, x, *, key):
        keys = jax.random.split(key, 3)
        h = jax.vmap(self.norms[0])(x)
        x = x + self.dropout(self.attention(h, h, h, key=keys[0]), key=keys[1])
        return x + self.dropout(jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x)), key=keys[2])


def equinox_model(layers, tokens, width, rate):
    keys = jax.random.split(jax.random.key(0), layers)
    model = eqx.nn.Sequential([EquinoxBlock(width, rate, key) for key in keys])
    params, rest = eqx.partition(model, eqx.is_array)

    def apply(params, key, x, training):
        model = eqx.nn.inference_mode(eqx.combine(params, rest), not training)
        return jax.vmap(model)(x, key=jax.random.split(key, len(x)))

    return apply, params


def haiku_model(layers, tokens, width, rate):
    @hk.transform
    def model(x, training):
        def drop(x):
            return hk.dropout(hk.next_rng_key(), rate, x) if training and rate else x

        for _ in range(layers):
            h = hk.LayerNorm(-1, True, True)(x)
            start = hk.initializers.VarianceScaling()
            x = x + drop(hk.MultiHeadAttention(HEADS, width // HEADS, w_init=start)(h, h, h))
            x = x + drop(hk.nets.MLP([4 * width, width])(hk.LayerNorm(-1, True, True)(x)))
        return x

    return model.apply, model.init(jax.random.key(0), jnp.ones((1, 1, width)), False)


def _hugging_face(model):
    def apply(params, key, x, training):
        ids = x.argmax(-1)
        return model(ids, params=params, dropout_rng=key, train=training).last_hidden_state

    return apply, model.params


def bert_model(layers, tokens, width, rate):
    import transformers

    config = transformers.BertConfig(
        vocab_size=width,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        intermediate_size=4 * width,
        max_position_embeddings=tokens,
        hidden_dropout_prob=rate,
        attention_probs_dropout_prob=rate,
    )
    return _hugging_face(transformers.FlaxBertModel(config))


def gpt2_model(layers, tokens, width, rate):
    import transformers

    rates = {"resid_pdrop": rate, "embd_pdrop": rate, "attn_pdrop": rate}
    config = transformers.GPT2Config(width, tokens, width, layers, HEADS, **rates)
    return _hugging_face(transformers.FlaxGPT2Model(config))


MODELS = {
    "Keras": keras_model,
    "Equinox": equinox_model,
    "Haiku": haiku_model,
    "BERT": bert_model,
    "GPT-2": gpt2_model,
}
