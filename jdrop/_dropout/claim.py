"""The one place where an operation takes its key."""

import jax
from jax import Array

from jdrop._core.checks import Rate
from jdrop._stream.cipher import key_words


def claim_key(key: Array, rate: Rate, shape: tuple[int, ...]) -> Array:
    """The words of `key`, with which the caller draws one mask of this rate and shape."""
    words = key_words(key)
    if words.ndim != 1 or len(words) > 4:
        raise ValueError(
            f"key has {words.size} words, and jdrop's cipher takes four at most. Make one that "
            "fits with jax.random.wrap_key_data(jax.random.bits(key, (2,), 'uint32'))."
        )
    if key.dtype != words.dtype:
        jax.random.bits(key, (0,))  # It lowers to nothing, but jax.debug_key_reuse sees a use.
    return words
