"""Steering XLA's fusion, so that the cipher runs once a word and not once an element."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_VECTOR = 8


def _pin(words: Array) -> Array:
    # JAX 0.10 removes the barrier on CPU before it fuses, but never repeats a division.
    # XLA cannot tell that the divisor is 1. LLVM can, and emits nothing for it.
    return lax.optimization_barrier(lax.div(words, (words | 1) & 1))


def materialize(words: Array, axis: int) -> Array:
    """Gives `words`, packed along `axis`, computed by a kernel of their own."""
    longest = int(np.argmax(words.shape))
    run = math.prod(words.shape[axis:][1:])
    narrow = words.shape[-1] % _VECTOR and words.shape[-1] < 4 * _VECTOR
    if not narrow or run > _VECTOR // 2 or longest == words.ndim - 1:
        return _pin(words)

    # A CPU kernel is vectorised along its result's last axis, so make that the long one.
    def pin_transposed(words: Array) -> Array:
        return jnp.swapaxes(_pin(jnp.swapaxes(words, longest, -1)), longest, -1)

    return lax.platform_dependent(words, cpu=pin_transposed, default=_pin)
