"""From random bits to a mask's words: 32 decisions from two cipher blocks."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jdrop._stream.cipher import Box, Key, random_words
from jdrop._stream.packing import WORD, word_grid

BLOCKS = 2
_PLANES = 7
_TIE_BREAKS = 4
# Odd, so it permutes the uint32s, and with good spectral figures (Steele and Vigna, 2022).
_NEXT_TIE_BREAK = np.uint32(0x93D765DD)
_NONE, _ALL = np.uint32(0), np.uint32(2**32 - 1)


def decide(random: Sequence[Array], rate: ArrayLike) -> Array:
    """Turns eight random words into one, each bit of which is clear with probability `rate`.

    Seven words are the bit planes of 32 uniform numbers, and bitwise operations
    compare all 32 with the rate's first seven binary digits. One number in 128 ties;
    the eighth word settles those against the next 32 digits.
    """
    *planes, tie_break = random
    rate = jnp.asarray(rate, np.float32)
    keeps_any = (rate >= 0) & (rate < 1)
    scaled = jnp.where(keeps_any, rate, 0) * 2**_PLANES
    leading = scaled.astype(np.uint32)
    trailing = ((scaled - jnp.floor(scaled)) * 2.0**32).astype(np.uint32)

    keep, tied = jnp.asarray(_NONE), jnp.where(keeps_any, _ALL, _NONE)
    for place, plane in zip(reversed(range(_PLANES)), planes, strict=True):
        digit = lax.neg((leading >> place) & 1)
        settled = tied & (plane ^ digit)
        keep, tied = keep | (settled & plane), tied ^ settled

    # Ties get a number each, lowest bit first; any after the fourth share its number.
    for turn in range(_TIE_BREAKS):
        later = tied & (tied - 1) if turn < _TIE_BREAKS - 1 else jnp.zeros_like(tied)
        keep |= jnp.where(tie_break >= trailing, tied ^ later, _NONE)
        tied, tie_break = later, tie_break * _NEXT_TIE_BREAK
    return keep


def mask_words(
    key: Key,
    rate: ArrayLike,
    shape: Sequence[int],
    axis: int,
    tile: Box | None = None,
    sharding: NamedSharding | None = None,
) -> Array:
    """The words of a mask packed along `axis`, or a `tile` of them. Padding bits are random."""
    return decide(random_words(key, word_grid(shape, axis), BLOCKS, sharding, tile), rate)


def clear_padding(
    words: Array, length: int, axis: int, sharding: NamedSharding | None = None
) -> Array:
    """Clears the bits that follow a mask's `length` elements along `axis`."""
    last, used = divmod(length, WORD)
    if not used:
        return words
    index = lax.broadcasted_iota(np.uint32, words.shape, axis % words.ndim, out_sharding=sharding)
    return words & jnp.where(index == np.uint32(last), np.uint32(2**used - 1), _ALL)
