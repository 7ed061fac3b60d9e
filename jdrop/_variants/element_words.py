"""A whole random word for each element, where one bit is not enough."""

import math

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

from jdrop import _xla
from jdrop._core import meshes
from jdrop._stream.cipher import random_words


@jax.jit(static_argnames=("shape", "sharding"))
def element_words(key: Array, shape: tuple[int, ...], sharding: NamedSharding | None) -> Array:
    """Random uint32, from the words that `claim_key` gave.

    Along the last axis, element `i` is word `i % 4` of block `i // 4`.
    """
    *rows, length = shape or (1,)
    blocks = -(-length // 4)
    whole_blocks = meshes.for_words(sharding, shape, -1)

    key = _xla.key_in_own_kernel(key)
    words = _xla.interleave_in_own_kernel(
        lambda: random_words(key, (*rows, blocks), 1, whole_blocks), math.prod(shape)
    )
    words = lax.reshape(words, (*rows, 4 * blocks), out_sharding=whole_blocks)
    return meshes.reshard(words[..., :length].reshape(shape), sharding)
