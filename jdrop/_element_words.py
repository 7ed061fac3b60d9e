"""A whole random word for each element, where one bit is not enough."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from jdrop import _sharding
from jdrop._fusion import apart, on_one_cpu
from jdrop._threefry import random_words


def _interleave(words: list[Array]) -> Array:
    # `jnp.stack` runs the cipher once for each of its four outputs. A selection is one
    # kernel, and the compiler hoists the cipher out of its innermost loop of four.
    shape = (*words[0].shape, 4)
    a, b, c, d = (lax.broadcast_in_dim(word, shape, range(word.ndim)) for word in words)
    sharding = _sharding.explicit(a)
    lane = lax.broadcasted_iota(np.int32, shape, len(shape) - 1, out_sharding=sharding)
    return jnp.where(lane < 2, jnp.where(lane == 0, a, b), jnp.where(lane == 2, c, d))


@jax.jit(static_argnames=("shape", "sharding"))
def element_words(key: Array, shape: tuple[int, ...], sharding: NamedSharding | None) -> Array:
    """Random uint32. Along the last axis, element `i` is word `i % 4` of block `i // 4`."""
    *rows, length = shape or (1,)
    blocks = -(-length // 4)
    whole_blocks = _sharding.for_words(sharding, shape, -1)

    def compute() -> Array:
        return _interleave(random_words(key, (*rows, blocks), 1, whole_blocks))

    # An elementwise consumer's loop has no four to hoist from, so the words must stay apart.
    words = on_one_cpu(16 * math.prod(shape), lambda: apart(compute), compute)
    words = lax.reshape(words, (*rows, 4 * blocks), out_sharding=whole_blocks)
    return _sharding.reshard(words[..., :length].reshape(shape), sharding)
