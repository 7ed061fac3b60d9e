"""The packed mask: 32 keep-or-drop decisions in each uint32 word."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jdrop import _checks, _sharding
from jdrop._fusion import apart, on_one_cpu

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


def _bit_values(ndim: int, axis: int) -> Array:
    """1, 2, 4, ... along `axis` of an array that is otherwise of size 1."""
    shape = [1] * ndim
    shape[axis] = WORD
    # Computed, not a constant: looking it up makes the loop several times slower on CPU.
    return lax.shift_left(np.uint32(1), lax.broadcasted_iota(np.uint32, shape, axis % ndim))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedMask:
    """A keep mask at one bit an element, from `draw_mask` or `PackedMask.pack`.

    It is a pytree whose one leaf is `words`, so it passes through `jit`, and `vmap`
    and `scan` stack it along new leading axes.

    Attributes:
        words: uint32. Along `axis`, element `i` is bit `i % 32` of word `i // 32`.
            A set bit keeps, and padding bits are clear.
        axis: The packed axis, counted from the end. A scalar mask has none: it is
            bit 0 of a scalar word.
        length: The mask's size along `axis`, or `None` if it fills its words.
    """

    words: Array
    axis: int | None = dataclasses.field(metadata={"static": True})
    length: int | None = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the unpacked mask."""
        shape = list(self.words.shape)
        if self.axis is not None:
            shape[self.axis] = self.length or shape[self.axis] * WORD
            if word_grid(shape, self.axis) != self.words.shape:
                raise ValueError(
                    f"words of shape {self.words.shape} cannot hold {self.length} elements along "
                    f"axis {self.axis}. Unpack a mask before you split or join it along that axis."
                )
        return tuple(shape)

    @jax.jit
    def unpack(self) -> Array:
        """The mask as a bool array, True where kept."""
        if self.axis is None:
            return self.words & 1 != 0
        bits = jnp.expand_dims(self.words, self.axis) & _bit_values(self.words.ndim + 1, self.axis)
        padded = list(self.words.shape)
        padded[self.axis] *= WORD
        keep = lax.reshape(bits != 0, padded, out_sharding=_sharding.explicit(self.words))
        length = self.shape[self.axis]
        if length == padded[self.axis]:
            return keep
        # Cutting the padding off a split axis would shift every shard into its neighbour.
        keep = lax.slice_in_dim(_sharding.unsplit(keep, self.axis), 0, length, axis=self.axis)
        return _sharding.unsplit(keep, self.axis)

    @staticmethod
    def pack(mask: ArrayLike) -> "PackedMask":
        """Packs a bool array, in the layout that `draw_mask` uses for its shape."""
        mask = _checks.bool_mask(mask)
        return pack_along(mask, packed_axis(mask.shape))

    def __repr__(self) -> str:
        if not isinstance(self.words, Array | np.ndarray):  # A tree map can put anything here.
            return f"PackedMask(words={self.words!r})"
        size = math.prod(self.shape)
        if isinstance(self.words, Tracer) or size == 0:
            return f"PackedMask(shape={self.shape})"
        kept = float(lax.population_count(self.words).astype(np.float32).sum())
        return f"PackedMask(shape={self.shape}, kept={kept / size:.1%})"


def from_words(words: Array, shape: Sequence[int], axis: int) -> PackedMask:
    """Wraps the words of `word_grid(shape, axis)`."""
    if not shape:
        return PackedMask(words[0], None, None)
    return PackedMask(words, axis, shape[axis] if shape[axis] % WORD else None)


def unpack_beside(mask: PackedMask, x: Array) -> Array:
    """`mask.unpack()`, in a kernel of its own where a CPU would not vectorise it beside `x`."""
    if mask.axis is None:
        return mask.unpack()
    shape, axis = mask.shape, mask.axis
    size, run = math.prod(shape), math.prod(shape[axis:][1:])
    one_ragged_row = mask.length == size == x.size
    short_half_rows = x.dtype.itemsize == 2 and run >= WORD and shape[-1] < WORD // 2
    short_shared_rows = 1 < shape[-1] < WORD and size * WORD <= x.size
    if not (one_ragged_row or short_half_rows or short_shared_rows):
        return mask.unpack()

    def in_long_rows() -> Array:
        bits = apart(lambda: mask.words.reshape(-1, 1, run) & _bit_values(3, -2) != 0)
        padded = bits.reshape(*shape[:axis], -1, *shape[axis:][1:])
        return lax.slice_in_dim(padded, 0, shape[axis], axis=axis)

    return on_one_cpu(x.size // 8, in_long_rows, mask.unpack)


@jax.jit(static_argnames="axis")
def pack_along(mask: Array, axis: int) -> PackedMask:
    """Packs a bool array along `axis`, counted from the end."""
    keep = jnp.atleast_1d(mask)
    sharding = _sharding.for_words(_sharding.explicit(keep), keep.shape, axis)
    widths = [(0, 0)] * keep.ndim
    widths[axis] = (0, -keep.shape[axis] % WORD)
    keep = jnp.pad(_sharding.reshard(keep, sharding), widths)
    split = list(word_grid(keep.shape, axis))
    split.insert(keep.ndim + axis + 1, WORD)
    bits = jnp.where(keep.reshape(split), _bit_values(len(split), axis), np.uint32(0))
    return from_words(bits.sum(axis, dtype=np.uint32), mask.shape, axis)
