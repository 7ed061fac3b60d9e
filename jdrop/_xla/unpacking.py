"""Unpacking a mask whose layout a CPU would not vectorise."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._packed import PackedMask
from jdrop._stream.packing import WORD
from jdrop._xla.barriers import compute_once, in_own_kernel
from jdrop._xla.lone_cpu import on_lone_cpu

# By the bytes of an element, the lengths of row that LLVM would unroll and leave scalar.
_UNROLLED = {2: range(16, 20), 4: range(9, 24)}
# Taken greedily, these add up to any place in such a row.
_STEPS = (8, 4, 4, 2, 2, 2, 1)
# They pay for a word that at least this many rows share.
_SHARERS = 8


def shift_in_steps(mask: PackedMask) -> Array:
    """`mask.unpack()` for one word a row, in so many steps that a loop over it is not unrolled.

    LLVM (JAX 0.10 to 0.12) vectorises that loop instead, and then finds the steps to be constant.
    """
    words, length = mask.words, mask.shape[-1]
    left = lax.broadcasted_iota(np.uint32, (*[1] * (words.ndim - 1), length), words.ndim - 1)
    for step in _STEPS:
        far = left >= step
        words, left = jnp.where(far, words >> step, words), jnp.where(far, left - step, left)
    return words & 1 != 0


def unpack_beside(mask: PackedMask, x: Array) -> Array:
    """`mask.unpack()`, for a loop over `x`.

    On JAX 0.10 to 0.12, that loop is scalar on a CPU if it also unpacks one row of odd
    length, or very short rows. Those are unpacked first, by a kernel of their own. A short row
    that many share is unpacked in the loop, which does it only once.
    """
    if mask.axis is None:
        return mask.unpack()
    shape, axis = mask.shape, mask.axis
    size, run = math.prod(shape), math.prod(shape[axis:][1:])
    one_ragged_row = mask.length == size == x.size
    short_half_rows = x.dtype.itemsize == 2 and run >= WORD and shape[-1] < WORD // 2
    shared_rows = axis == -1 and size * _SHARERS <= x.size
    if shared_rows and mask.length in _UNROLLED.get(x.dtype.itemsize, ()):
        return lax.platform_dependent(mask, cpu=shift_in_steps, default=PackedMask.unpack)
    if not (one_ragged_row or short_half_rows):
        return mask.unpack()

    def shifted() -> Array:
        places = lax.broadcasted_iota(np.uint32, (1, WORD, 1), 1)
        return (mask.words.reshape(-1, 1, run) >> places).astype(np.uint8)

    def in_long_rows() -> Array:
        # LLVM vectorises the shifts only if it is the next loop that tests the low bit.
        once = compute_once(shifted()) if one_ragged_row else in_own_kernel(shifted)
        padded = once.reshape(*shape[:axis], -1, *shape[axis:][1:])
        return lax.slice_in_dim(padded, 0, shape[axis], axis=axis) & 1 != 0

    return on_lone_cpu(x.size // 8, in_long_rows, mask.unpack)
