"""Masks as the kernels read them: `(B, H, columns / 32, rows)` words, made outside the kernel.

A word holds 32 columns of one row. The eight of them that one thread owns share a byte, because
Hopper can turn several bits of one byte into predicates at once.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._attention.back_end import Dropout, Origin
from jdrop._attention.mosaic_gpu.slab import KEYS, QUERIES, Slab
from jdrop._stream.decision import mask_words
from jdrop._stream.packing import WORD, packed_axis, split_bits


def place[Column: (int, Array)](column: Column) -> Column:
    """The bit of its word that holds a column: bits 1 and 2 of its number swap with 3 and 4."""
    return (column & 1) | ((column & 6) << 2) | ((column >> 2) & 6)


def pack(bits: Array, slab: Slab) -> Array:
    """Words from a bool array of the slab's shape."""
    bits = slab.rows_first(bits).mT
    halves = bits.reshape(*bits.shape[:2], -1, 2, WORD // 2, bits.shape[-1])
    values = np.uint32([1 << place(i) for i in range(WORD)]).reshape(1, 1, 1, 2, -1, 1)
    # XLA gives a sum of 16 terms to one thread, but one of 32 to a whole warp.
    low, high = (
        jnp.where(halves[:, :, :, i], values[:, :, :, i], 0).sum(3, np.uint32) for i in range(2)
    )
    return low | high


def _reorder(words: Array) -> Array:
    """Moves bit `i` to `place(i)`."""
    for distance, lower in ((6, 0x00CC00CC), (12, 0x0000F0F0)):
        differences = (words ^ (words >> distance)) & np.uint32(lower)
        words ^= differences ^ (differences << distance)
    return words


def _box(dropout: Dropout, origin: Origin, slab: Slab) -> list[tuple[Array | int, int]]:
    """The slab's start and size along each axis of the whole mask."""
    box = [(0, 1) if dropout.shape[i] == 1 else (origin[i], slab.shape[i]) for i in (0, 1)]
    for axis in (QUERIES, KEYS):
        start, size = slab.extent(axis)
        box.append((origin[axis] + start, size))
    return box


def _stream_words(dropout: Dropout, origin: Origin, slab: Slab, axis: int) -> Array:
    """The slab's decisions, packed along `axis` as the stream packs them, from bit 0."""
    box = _box(dropout, origin, slab)
    start, size = box[axis]
    count = -(-size // WORD)
    cuts_a_word = slab.shape[axis] != dropout.shape[axis] and slab.shape[axis] % WORD != 0
    box[axis] = start // WORD, count + cuts_a_word
    words = mask_words(dropout.key, dropout.rate, dropout.shape, axis, box)
    if not cuts_a_word:
        return words
    words, shift = lax.optimization_barrier(words), jnp.asarray(start % WORD).astype(np.uint32)
    low, high = (lax.slice_in_dim(words, i, i + count, axis=axis) for i in (0, 1))
    return (low >> shift) | (high << 1 << (WORD - 1 - shift))


def suits_every_kernel(dropout: Dropout) -> bool:
    """Whether all three kernels read the same words, so that none is packed again.

    Reading those takes the keys' kernel longer, so a mask that all heads share is transposed.
    """
    return packed_axis(dropout.shape) == KEYS and dropout.shape[:2] != (1, 1)


def runs_along_rows(dropout: Dropout, slab: Slab) -> bool:
    """Whether `draw` gives `(B, H, rows / 32, columns)`, the words that the other kernels read."""
    return slab.row_axis == KEYS and suits_every_kernel(dropout)


def draw(dropout: Dropout, origin: Origin, slab: Slab) -> Array:
    """The words of a slab's part of the dropout mask."""
    axis = packed_axis(dropout.shape)
    words = _stream_words(dropout, origin, slab, axis)
    if axis == slab.column_axis or runs_along_rows(dropout, slab):
        # Where the kernels' words are the same, XLA draws them once for all.
        return _reorder(words).mT if axis == KEYS else _reorder(words)

    words = lax.optimization_barrier(words)  # Or each of its 32 readers would run the cipher.
    bits = lax.collapse(split_bits(words, axis), axis + 4, axis + 6)
    _, size = _box(dropout, origin, slab)[axis]
    return pack(lax.slice_in_dim(bits, 0, size, axis=axis), slab)
