"""The run whose checkpoint is in tests/data/released. It uses only names that 0.1.0 had.

To write the checkpoint again, with commit 6e30f75 unpacked in OLD:

    PYTHONPATH=OLD python tests/support/released.py tests/data/released
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx, serialization

import jdrop
import jdrop.linen
import jdrop.nnx

X = np.arange(1, 2 * 4 * 8 + 1, dtype=np.float32).reshape(2, 4, 8) / 64
LAYERS = [
    *("Dropout", "ChannelDropout", "DropPath", "RecurrentDropout"),
    *("AlphaDropout", "GaussianDropout", "TokenDropout"),
]


def nnx_model(seed):
    """One of each module. All of its state, the array rate too, depends on the seed."""
    rngs = nnx.Rngs(seed)
    model = {name: getattr(jdrop.nnx, name)(0.4, rngs=rngs) for name in LAYERS}
    model["DropBlock"] = jdrop.nnx.DropBlock(0.4, 2, rngs=rngs)
    model["array rate"] = jdrop.nnx.Dropout(jnp.float32(0.3 + seed / 10), rngs=rngs)
    model["Zoneout"] = jdrop.nnx.Zoneout(0.4, rngs=rngs)
    for name in ("ZoneoutCell", "RecurrentDropoutCell"):
        cell = getattr(jdrop.nnx, name)(nnx.LSTMCell(8, 4, rngs=rngs), 0.4, rngs=rngs)
        model[name] = nnx.RNN(cell)
    model["attention"] = nnx.MultiHeadAttention(
        2, 8, dropout_rate=0.4, deterministic=False, decode=False, rngs=rngs
    )
    model["converted"] = nnx.Dropout(0.4, rngs=rngs)
    return jdrop.nnx.convert(nnx.Dict(model))


@nnx.jit
def nnx_step(model):
    return {
        name: layer((-X, 2 * X), (X, X))[1] if name == "Zoneout" else layer(X)
        for name, layer in model.items()
    }


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self):
        layers = {name: getattr(jdrop.linen, name)(0.4, deterministic=False) for name in LAYERS}
        layers["DropBlock"] = jdrop.linen.DropBlock(0.4, 2, deterministic=False)
        for name in ("ZoneoutCell", "RecurrentDropoutCell"):
            layers[name] = nn.RNN(getattr(jdrop.linen, name)(nn.LSTMCell(4), 0.4))
        layers["attention"] = nn.MultiHeadAttention(
            2, dropout_rate=0.4, deterministic=False, attention_fn=jdrop.linen.attention_fn
        )
        return {name: layer(X) for name, layer in layers.items()}


@jax.jit
def linen_step(variables):
    return LinenModel().apply(variables, rngs={"dropout": jax.random.key(5)})


def as_numpy(tree):
    """A tree with NumPy leaves, and keys as their words."""

    def leaf(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(leaf, tree)


def write(folder):
    model = nnx_model(seed=1)
    nnx_step(model)
    variables = jax.jit(LinenModel().init)(jax.random.key(1))
    checkpoint = as_numpy({"nnx": nnx.to_pure_dict(nnx.state(model)), "linen": variables})
    checkpoint["next"] = as_numpy({"nnx": nnx_step(model), "linen": linen_step(variables)})
    (folder / "checkpoint.msgpack").write_bytes(serialization.msgpack_serialize(checkpoint))

    masks = [jdrop.draw_mask(jax.random.key(7), shape, 0.3) for shape in [(), (2, 40), (1100, 3)]]
    objects = {"masks": as_numpy(masks), "rate": jdrop.nnx.DropoutRate(np.float32(0.3))}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects, protocol=4))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
