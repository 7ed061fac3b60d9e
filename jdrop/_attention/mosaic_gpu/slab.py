"""The part of the weights that one launch of a kernel covers, and how that kernel lays it out.

A kernel holds a block of rows and sweeps along the columns. Rows are queries and columns keys,
except for the keys' gradient, where it is the other way round. Whatever has an entry for each
weight, such as the dropout mask, is made for one slab of rows at a time.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._attention.back_end import Call
from jdrop._attention.mosaic_gpu.tuning import BLOCK

QUERIES, KEYS = -2, -1
_SLAB_BYTES = 300_000_000


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Slab:
    """Some rows and all the columns, both in whole blocks, so it may overhang the weights."""

    shape: tuple[int, ...]
    """The call's `(B, H, T, S)`."""
    row_axis: int
    """`QUERIES` or `KEYS`."""
    rows: int
    start: Array | int = 0

    @property
    def column_axis(self) -> int:
        return KEYS if self.row_axis == QUERIES else QUERIES

    def extent(self, axis: int) -> tuple[Array | int, int]:
        """Its start and size along the queries or the keys."""
        if axis == self.row_axis:
            return self.start, self.rows
        return 0, round_up(self.shape[axis], BLOCK)

    def cut(self, x: Array) -> Array:
        """Its part of an array that broadcasts to the weights. The overhang repeats the edge."""
        x = jnp.asarray(x)
        x = lax.expand_dims(x, range(4 - x.ndim))
        for axis in (self.row_axis, self.column_axis):
            start, size = self.extent(axis)
            if x.shape[axis] not in (1, size):
                x = jnp.take(x, start + lax.iota(np.int32, size), axis, mode="clip")
        return x

    def rows_first(self, x: Array) -> Array:
        """Turns `(..., queries, keys)` into `(..., rows, columns)`."""
        return x if self.row_axis == QUERIES else x.mT


def _budget(call: Call) -> int:
    """A slab's bytes. Growing with the operands keeps every multiprocessor busy at any length."""
    return max(_SLAB_BYTES, call.query.nbytes)


def over_slabs[T](run: Callable[[Slab], T], call: Call, row_axis: int, bytes_a_weight: float) -> T:
    """Stacks each slab's results. `bytes_a_weight` is summed over examples and heads."""
    whole = Slab(call.shape, row_axis, round_up(call.shape[row_axis], BLOCK))
    bytes_a_block = BLOCK * call.shape[whole.column_axis] * bytes_a_weight
    blocks = whole.rows // BLOCK
    count = -(-blocks // max(1, int(_budget(call) / max(1, bytes_a_block))))
    if count == 1:
        return jax.tree.map(lambda x: x[None], run(whole))
    rows = -(-blocks // count) * BLOCK
    starts = np.arange(0, whole.rows, rows, dtype=np.int32)
    return lax.map(lambda start: run(Slab(call.shape, row_axis, rows, start)), starts)


def join(stacked: Array, axis: int, length: int) -> Array:
    """Puts stacked results end to end along their `axis`, without the overhang."""
    joined = lax.collapse(jnp.moveaxis(stacked, 0, axis), axis, axis + 2)
    return lax.slice_in_dim(joined, 0, length, axis=axis)
