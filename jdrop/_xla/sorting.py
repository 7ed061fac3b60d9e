"""Choosing each row's lowest scores."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._core import meshes


def lowest_indices(scores: Array, count: int) -> Array:
    """`jnp.sort(jnp.argsort(scores)[:, :count])`, as int32.

    A CPU (JAX 0.10 to 0.12) has a fast sort only for a single array, and argsort sorts two.
    """
    last = lax.sort(scores, is_stable=False)[:, count - 1 : count]
    below, tied = scores < last, scores == last
    room = count - below.sum(1, dtype=np.int32, keepdims=True)
    keep = below | (tied & (jnp.cumsum(tied, 1, dtype=np.int32) <= room))
    indices = lax.broadcasted_iota(np.int32, scores.shape, 1, out_sharding=meshes.explicit(scores))
    return lax.sort(jnp.where(keep, indices, scores.shape[1]), is_stable=False)[:, :count]
