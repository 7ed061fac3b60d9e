"""Converting between packed rows and one flat row of bytes."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jdrop._packed import PackedMask
from jdrop._stream.packing import WORD
from jdrop._xla.barriers import compute_once
from jdrop._xla.lone_cpu import on_lone_cpu


def _join_rows(words: Array, length: int) -> Array:
    """Closes the padding between packed rows, which are at least one word long."""
    width = words.shape[-1]
    first_bits = jnp.arange(0, words.size // width * length, WORD, dtype=np.uint32)
    row, column = jnp.divmod(first_bits, length)
    # Each new word takes from two words of its row and from the start of the next row.
    padded = jnp.pad(words.reshape(-1, width), (0, 1))
    word, bit = jnp.divmod(column, WORD)
    inside = (padded[row, word] >> bit) | (padded[row, word + 1] << (WORD - bit))
    return inside | (padded[row + 1, 0] << (length - column))


def join_rows_on_cpu(mask: PackedMask, usual: Callable[[], Array]) -> Array:
    """Gives `usual()`, which unpacks `mask`, flattens it and packs it again.

    On a CPU (JAX 0.10 to 0.12) that loop is scalar. Shifting whole words does a 32nd of the work.
    """
    size, length = math.prod(mask.shape), mask.length
    if mask.axis != -1 or length is None or length < WORD or size >= 2**31:
        return usual()
    return on_lone_cpu(size, lambda: _join_rows(mask.words, length), usual)


def words_from_bytes_once(words: Array) -> Array:
    """Gives `words`, which XLA (JAX 0.10 to 0.12) would assemble from bytes for each bit."""
    return compute_once(words)
