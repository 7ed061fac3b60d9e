"""A whole random word for each element, where one bit is not enough."""

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from jdrop import _sharding
from jdrop._fusion import materialize
from jdrop._threefry import random_words


@jax.jit(static_argnames=("shape", "sharding"))
def element_words(key: Array, shape: tuple[int, ...], sharding: NamedSharding | None) -> Array:
    """Random uint32. Along the last axis, element `i` is word `i % 4` of block `i // 4`."""
    *rows, length = shape or (1,)
    blocks = -(-length // 4)
    whole_blocks = _sharding.for_words(sharding, shape, -1)
    words = random_words(key, (*rows, blocks), 1, whole_blocks)

    # Stacking would run the cipher once for each of its four outputs. A selection is one
    # kernel, whose innermost loop of four has the cipher hoisted out of it.
    words = [lax.broadcast_in_dim(w, (*w.shape, 4), range(w.ndim)) for w in words]
    lane = lax.broadcasted_iota(
        np.int32, words[0].shape, len(rows) + 1, out_sharding=_sharding.explicit(words[0])
    )
    chosen = words[0]
    for number in (1, 2, 3):
        chosen = jax.numpy.where(lane == number, words[number], chosen)
    flat = lax.reshape(materialize(chosen, 0), (*rows, 4 * blocks), out_sharding=whole_blocks)
    return _sharding.reshard(flat[..., :length].reshape(shape), sharding)
