"""Brings arrays that broadcast to the weights, such as a bias or segment ids, to a tile."""

import dataclasses
import enum

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._attention.mosaic_gpu import bits
from jdrop._attention.mosaic_gpu.pipeline import Ref, matrices
from jdrop._attention.mosaic_gpu.slab import Slab
from jdrop._attention.mosaic_gpu.tuning import BLOCK, ROWS, Tuning
from jdrop._stream.packing import WORD

TILE = plgpu.Layout.WGMMA
EACH_ROW, EACH_COLUMN = TILE.reduce(1), TILE.reduce(0)
# The tile's layout repeats after this many columns.
_STRIP = 8


class Form(enum.Enum):
    """What an operand has an entry for, after its example and head."""

    SCALAR = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    WEIGHT = enum.auto()
    BIT = enum.auto()
    BIT_OF_ROWS = enum.auto()
    """A bit for each weight too, but a word holds 32 rows of one column."""


def along_rows(x: Array, columns: int) -> Array:
    """A tile from a value for each row."""
    return lax.broadcast_in_dim(x, (ROWS, columns), [0])


def along_columns(x: Array) -> Array:
    """A tile from a value for each column."""
    return lax.broadcast_in_dim(x, (ROWS, *x.shape), [1])


def _iota(axis: int, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(np.int32, (ROWS, columns), axis), TILE)


def row_numbers(first: Array, columns: int) -> Array:
    """A tile that counts its rows from `first`."""
    return _iota(0, columns) + first


def column_numbers(first: Array, columns: int) -> Array:
    """A tile that counts its columns from `first`."""
    # A whole iota would be computed before the loop, and take a register for each column.
    strip = _iota(1, _STRIP) + first
    return lax.concatenate([strip + offset for offset in range(0, columns, _STRIP)], 1)


def entry(ref: Ref, example: Array, head: Array) -> tuple[Array | int, Array | int]:
    """The index into two leading axes, either of which may be broadcast."""
    return 0 if ref.shape[0] == 1 else example, 0 if ref.shape[1] == 1 else head


def _unpack(words: Ref, first_row: Array) -> Array:
    """A tile that is not 0 where a bit is set."""
    # A thread shifts its own byte down once. Which bit each register then tests is a constant.
    places = bits.place(_iota(1, _STRIP))
    parts = []
    for number in range(words.shape[0]):
        word = plgpu.load(words.at[number, pl.ds(first_row, ROWS)], layout=EACH_ROW)
        own = lax.shift_right_logical(along_rows(word, _STRIP), places & ~7)
        parts += [own & (1 << ((places & 7) + bits.place(i))) for i in range(0, WORD, _STRIP)]
    return lax.concatenate(parts, 1)


def _unpack_rows(words: Ref, warpgroup: Array) -> Array:
    """`_unpack` for words that run along the rows. A warpgroup's rows take two words a column."""
    columns = words.shape[1]
    first, second = (
        along_columns(plgpu.load(words.at[2 * warpgroup + i], layout=EACH_COLUMN)) for i in (0, 1)
    )
    # Only from an iota of its own does the compiler see that a thread's rows share their word.
    own = lax.select(_iota(0, columns) < WORD, first, second)
    return own & lax.concatenate([1 << bits.place(_iota(0, _STRIP))] * (columns // _STRIP), 1)


def where_set(flags: Array, x: Array) -> Array:
    """`x` where `flags` is not 0, and 0 elsewhere."""
    # Strip by strip, few predicates are live at once, so one instruction can set several.
    strips = [np.s_[:, first : first + _STRIP] for first in range(0, x.shape[1], _STRIP)]
    zeros = jnp.zeros((ROWS, _STRIP), x.dtype)
    selected = (lax.select(flags[at] != 0, x[at], zeros) for at in strips)
    # Without the barrier it would select after rounding, and have to pack the halves again.
    return lax.concatenate([lax.optimization_barrier(strip) for strip in selected], 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A slab's part of an array. Inside the kernel, `data` is a reference to global memory."""

    data: Ref
    form: Form = dataclasses.field(metadata={"static": True})
    is_bool: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, x: Array, slab: Slab) -> "Operand":
        """From the result of `slab.cut`."""
        has_rows, has_columns = (x.shape[axis] > 1 for axis in (slab.row_axis, slab.column_axis))
        is_bool = x.dtype == bool
        if has_rows and has_columns and is_bool:
            return cls.of_words(bits.pack(x, slab), is_bool=True)
        if has_rows and has_columns:
            is_narrow = x.dtype in (jnp.bfloat16, jnp.float16)
            return cls(slab.rows_first(x if is_narrow else x.astype(np.float32)), Form.WEIGHT)
        x = x.astype(np.int32 if is_bool or x.dtype == np.int32 else np.float32)
        form = Form.ROW if has_rows else Form.COLUMN if has_columns else Form.SCALAR
        return cls(x.reshape(*x.shape[:2], -1), form, is_bool)

    @classmethod
    def of_words(cls, words: Array, form: Form = Form.BIT, is_bool: bool = False) -> "Operand":
        return cls(lax.bitcast_convert_type(words, np.int32), form, is_bool)

    @property
    def is_streamed(self) -> bool:
        """Whether it changes from tile to tile, and so goes through shared memory."""
        return self.form not in (Form.SCALAR, Form.ROW)

    def buffer(self, tuning: Tuning) -> Ref:
        """The shared memory that a streamed operand needs."""
        if self.form == Form.WEIGHT:
            return matrices((tuning.stages, BLOCK, tuning.columns), self.data.dtype, tuning.columns)
        shape = {
            Form.BIT: (tuning.columns // WORD, BLOCK),
            Form.BIT_OF_ROWS: (BLOCK // WORD, tuning.columns),
            Form.COLUMN: (tuning.columns,),
        }[self.form]
        return plgpu.SMEM((tuning.stages, *shape), self.data.dtype)

    def source(self, example: Array, head: Array, block: Array, tile: Array, columns: int) -> Ref:
        """A streamed operand's part for one tile of one block."""
        at, rows = entry(self.data, example, head), pl.ds(block * BLOCK, BLOCK)
        part = pl.ds(tile * columns, columns)
        if self.form == Form.BIT:
            return self.data.at[*at, pl.ds(tile * (columns // WORD), columns // WORD), rows]
        if self.form == Form.BIT_OF_ROWS:
            return self.data.at[*at, pl.ds(block * (BLOCK // WORD), BLOCK // WORD), part]
        if self.form == Form.WEIGHT:
            return self.data.at[*at, rows, part]
        return self.data.at[*at, part]

    def read_fixed(self, example: Array, head: Array, first_row: Array, columns: int) -> Array:
        """The scalar or the tile of an operand that is not streamed."""
        at = entry(self.data, example, head)
        if self.form == Form.SCALAR:
            return self._typed(self.data[*at, 0])
        rows = self.data.at[*at, pl.ds(first_row, ROWS)]
        return self._typed(along_rows(plgpu.load(rows, layout=EACH_ROW, optimized=False), columns))

    def read_streamed(self, buffer: Ref, warpgroup: Array) -> Array:
        """A warpgroup's tile, from what `source` was copied to."""
        if self.form == Form.BIT:
            return self._typed(_unpack(buffer, warpgroup * ROWS))
        if self.form == Form.BIT_OF_ROWS:
            return _unpack_rows(buffer, warpgroup)
        if self.form == Form.WEIGHT:
            rows = buffer.at[pl.ds(warpgroup * ROWS, ROWS)]
            return plgpu.load(rows, layout=TILE).astype(np.float32)
        return self._typed(along_columns(plgpu.load(buffer, layout=EACH_COLUMN)))

    def _typed(self, x: Array) -> Array:
        return x != 0 if self.is_bool else x
