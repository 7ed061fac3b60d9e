"""The packed mask: 32 keep-or-drop decisions in each uint32 word.

A pickled mask names this module, so `PackedMask` must stay in it.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jdrop._core import checks, meshes
from jdrop._stream.packing import WORD, bit_values, join_bits, packed_axis, split_bits, word_grid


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
        length = self.shape[self.axis]
        if 0 < length < WORD:  # There is one word along the axis, so it broadcasts.
            return self.words & bit_values(self.words.ndim, self.axis, length) != 0
        bits = split_bits(self.words, self.axis)
        padded = list(self.words.shape)
        padded[self.axis] *= WORD
        keep = lax.reshape(bits, padded, out_sharding=meshes.explicit(self.words))
        if length == padded[self.axis]:
            return keep
        # Cutting the padding off a split axis would shift every shard into its neighbour.
        keep = lax.slice_in_dim(meshes.unsplit(keep, self.axis), 0, length, axis=self.axis)
        return meshes.unsplit(keep, self.axis)

    @staticmethod
    def pack(mask: ArrayLike) -> "PackedMask":
        """Packs a bool array, in the layout that `draw_mask` uses for its shape."""
        mask = checks.bool_mask(mask)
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


@jax.jit(static_argnames="axis")
def pack_along(mask: Array, axis: int) -> PackedMask:
    """Packs a bool array along `axis`, counted from the end."""
    keep = jnp.atleast_1d(mask)
    sharding = meshes.for_words(meshes.explicit(keep), keep.shape, axis)
    widths = [(0, 0)] * keep.ndim
    widths[axis] = (0, -keep.shape[axis] % WORD)
    keep = jnp.pad(meshes.reshard(keep, sharding), widths)
    split = list(word_grid(keep.shape, axis))
    split.insert(keep.ndim + axis + 1, WORD)
    return from_words(join_bits(keep.reshape(split), axis), mask.shape, axis)
