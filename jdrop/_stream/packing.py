"""Where each decision lives: 32 to a uint32 word, along one axis."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

WORD = 32
_FEW_WORDS = 1024


def word_grid(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    """The shape of the words that hold a mask of `shape`, packed along `axis`."""
    grid = list(shape) or [1]
    grid[axis] = -(-grid[axis] // WORD)
    return tuple(grid)


def packed_axis(shape: Sequence[int]) -> int:
    """The axis, counted from the end, along which a mask of `shape` is packed.

    It is the last axis that padding lengthens by a third at most, or else the one
    that wastes least. Small masks keep the last, so no word spans two examples.
    """
    axes = range(-1, -max(len(shape), 1) - 1, -1)
    words = {axis: math.prod(word_grid(shape, axis)) for axis in axes}
    if words[-1] <= _FEW_WORDS:
        return -1
    tight = (axis for axis in axes if 3 * WORD * words[axis] <= 4 * math.prod(shape))
    return next(tight, min(axes, key=words.__getitem__))


def bit_values(ndim: int, axis: int, count: int = WORD) -> Array:
    """1, 2, 4, ... along `axis` of an array that is otherwise of size 1."""
    shape = [1] * ndim
    shape[axis] = count
    return lax.shift_left(np.uint32(1), lax.broadcasted_iota(np.uint32, shape, axis % ndim))


def split_bits(words: Array, axis: int) -> Array:
    """Each word's 32 bits as bools, along a new axis after `axis`, counted from the end."""
    return jnp.expand_dims(words, axis) & bit_values(words.ndim + 1, axis) != 0


def join_bits(bits: Array, axis: int) -> Array:
    """The inverse of `split_bits`."""
    return jnp.where(bits, bit_values(bits.ndim, axis), np.uint32(0)).sum(axis, dtype=np.uint32)
