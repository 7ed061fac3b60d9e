"""Telling `jax.debug_key_reuse` that a key is spent."""

import jax
import jax.numpy as jnp
from jax import Array


def mark_used(key: Array) -> Array:
    """Gives `key`, which now counts as used. To JAX, neither folding nor reading it is a use."""
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        jax.random.bits(key, (0,))  # It lowers to nothing.
    return key
