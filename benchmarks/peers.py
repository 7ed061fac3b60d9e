"""Each operation as it is usually written with `jax.random`, and Flax modules around those."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.timing import RATE

KEEP = 1 - RATE
BLOCK = 3


def dropout(key, x, shared=()):
    return nnx.Dropout(RATE, broadcast_dims=shared)(x, rngs=key)


channel_dropout = functools.partial(dropout, shared=(1, 2))
drop_path = functools.partial(dropout, shared=(1, 2))
recurrent_dropout = functools.partial(dropout, shared=(1,))


def draw_mask(key, x):
    return jax.random.bernoulli(key, KEEP, x.shape)


def apply_mask(mask, x):
    return jnp.where(mask, x / KEEP, 0)


def with_mask(key, x, dtype):
    keep = draw_mask(key, x)
    return apply_mask(keep, x), keep.astype(dtype)


def alpha_dropout(key, x):
    low = -1.7580993408473766
    scale = (KEEP * (1 + RATE * low**2)) ** -0.5
    return scale * jnp.where(draw_mask(key, x), x, low) - scale * low * RATE


def gaussian_dropout(key, x):
    return x * (1 + (RATE / KEEP) ** 0.5 * jax.random.normal(key, x.shape, x.dtype))


def drop_block(key, x):
    seeds = jax.random.bernoulli(key, RATE / BLOCK**2, x.shape).astype(x.dtype)
    keep = 1 - nn.max_pool(seeds, (BLOCK, BLOCK), padding="SAME")
    return x * keep / KEEP


def token_dropout(key, x):
    order = jnp.argsort(jax.random.uniform(key, x.shape[:2]))
    return jnp.take_along_axis(x, order[:, : round(x.shape[1] * KEEP), None], 1)


def drop_connect(key, params):
    keys = jax.random.split(key, len(params))
    return [dropout(key, leaf) for key, leaf in zip(keys, params, strict=True)]


def zoneout(key, previous, new):
    return jnp.where(draw_mask(key, new), new, previous)


class NNXLayer(nnx.Module):
    def __init__(self, function, rngs):
        self.function, self.rngs = function, rngs.dropout.fork()

    def __call__(self, *inputs):
        return self.function(self.rngs(), *inputs)


class LinenLayer(nn.Module):
    function: Callable

    @nn.compact
    def __call__(self, *inputs):
        return self.function(self.make_rng("dropout"), *inputs)
