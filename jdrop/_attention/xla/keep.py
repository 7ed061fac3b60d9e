"""The dropout mask of each tile."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdrop import _xla
from jdrop._attention.back_end import Dropout, Shape
from jdrop._attention.tile import WEIGHTS, Tile
from jdrop._attention.xla.grid import Grid
from jdrop._packed import from_words
from jdrop._stream.decision import mask_words
from jdrop._stream.packing import WORD, packed_axis, word_grid

# A mask with up to this many bits for each number in the query is drawn whole, before the loops.
BITS_BESIDE_A_QUERY = 16


@jax.jit(static_argnames="sizes")
def _draw(dropout: Dropout, starts: list[Array], sizes: Shape) -> Array:
    """The words of a box of the mask, from the word in which the box starts."""
    axis = packed_axis(dropout.shape)
    firsts = list(starts)
    firsts[axis] //= WORD

    def words(drawn: Shape) -> Array:
        box = list(zip(firsts, drawn, strict=True))
        return mask_words(dropout.key, dropout.rate, dropout.shape, axis, box)

    return _xla.words_in_own_kernel(words, word_grid(sizes, axis), axis)


class Keep:
    """Gives the tiles of one grid their masks, as bools."""

    def __init__(self, grid: Grid, dropout: Dropout) -> None:
        self.grid, self.dropout = grid, dropout
        self.axis = packed_axis(dropout.shape)
        self.shared = [a for a, size in zip(WEIGHTS, dropout.shape, strict=True) if size == 1]
        own = grid.length[WEIGHTS[self.axis]]
        # A device's part of the mask may start inside a word. It then draws one more.
        self.is_aligned = dropout.shape[self.axis] <= own or own % WORD == 0
        whole = self._sizes({axis: grid.count(axis) * grid.size[axis] for axis in WEIGHTS})
        is_small = math.prod(whole) <= BITS_BESIDE_A_QUERY * grid.call.query.size
        self.words = _draw(dropout, self._starts(Tile({}, {})), whole) if is_small else None

    def _starts(self, tile: Tile) -> list[Array]:
        return [jnp.int32(0 if a in self.shared else self.grid.first(tile, a)) for a in WEIGHTS]

    def _sizes(self, size: dict[str, int]) -> Shape:
        sizes = [1 if axis in self.shared else size[axis] for axis in WEIGHTS]
        sizes[self.axis] += 0 if self.is_aligned else WORD
        return tuple(sizes)

    def __call__(self, tile: Tile) -> Array:
        starts, sizes = self._starts(tile), self._sizes(self.grid.size)
        if self.words is None:
            words = _draw(self.dropout, starts, sizes)
        else:
            firsts = [jnp.int32(0 if a in self.shared else tile.start.get(a, 0)) for a in WEIGHTS]
            firsts[self.axis] //= WORD
            grid = word_grid(sizes, self.axis)
            words = lax.dynamic_slice(self.words, firsts, grid, allow_negative_indices=False)
        keep = from_words(words, sizes, self.axis).unpack()
        if self.is_aligned:
            return keep
        first, size = starts[self.axis] % WORD, sizes[self.axis] - WORD
        return lax.dynamic_slice_in_dim(keep, first, size, self.axis)
