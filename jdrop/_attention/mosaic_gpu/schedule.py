"""Which tiles each block of rows visits. It is worked out before the kernel starts."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._attention.back_end import Origin
from jdrop._attention.mosaic_gpu.slab import KEYS, QUERIES, Slab
from jdrop._attention.mosaic_gpu.tuning import BLOCK
from jdrop._attention.spec import Range, Visibility

WHOLE, PARTIAL, HIDDEN = range(3)


class Schedule(NamedTuple):
    """For each example, head and block of rows. The first two axes may have size 1."""

    tiles: Array
    """`(B, H, blocks, tiles)`: the whole tiles, then those that are partly hidden."""
    ends: Array
    """`(B, H, blocks, 2)`: where each of those two kinds ends."""


def _sees_all(tiled: Visibility, queries: Range, keys: Range) -> list[Array]:
    """The conditions for a tile to hide nothing."""
    every = functools.partial(jnp.all, axis=(-2, -1), keepdims=True)
    # A band and a pair of lengths that hide anything hide one of these two corners.
    band = dataclasses.replace(tiled, mask=None, query_segments=None, key_segments=None)
    corners = [
        band.sees(jnp.asarray(query), jnp.asarray(key))
        for query, key in zip(queries, reversed(keys), strict=True)
    ]
    conditions = [corner for corner in corners if corner is not None]
    if tiled.mask is not None:
        conditions.append(every(tiled.mask))
    if tiled.query_segments is not None and tiled.key_segments is not None:
        first = tiled.query_segments[..., :1, :1]
        lowest, highest = (
            reduce(tiled.key_segments, -1, keepdims=True) for reduce in (jnp.min, jnp.max)
        )
        conditions += [every(tiled.query_segments == first), lowest == first, highest == first]
    return conditions


def classify(visibility: Visibility, origin: Origin, slab: Slab, columns: int) -> Array | None:
    """Each tile's kind, `(B, H, blocks, tiles)`, or `None` if nothing is hidden.

    The visibility's arrays must be the slab's parts.
    """
    sizes = {slab.row_axis: BLOCK, slab.column_axis: columns}

    def in_tiles(x: Array) -> Array:
        queries, keys = (min(sizes[axis], x.shape[axis]) for axis in (QUERIES, KEYS))
        split = x.reshape(*x.shape[:2], -1, queries, x.shape[KEYS] // keys, keys)
        return split.swapaxes(3, 4)

    def firsts(axis: int) -> Array:
        start, size = slab.extent(axis)
        shape = [1] * 6
        shape[axis - 2] = size // sizes[axis]
        return start + lax.broadcasted_iota(np.int32, shape, axis + 4) * sizes[axis]

    def positions(axis: int) -> Range:
        last = jnp.minimum(firsts(axis) + sizes[axis], slab.shape[axis]) - 1
        return origin[axis] + firsts(axis), origin[axis] + last

    tiled, queries, keys = jax.tree.map(in_tiles, visibility), positions(QUERIES), positions(KEYS)
    if (may_see := tiled.may_see(queries, keys)) is None:
        return None
    row, column = firsts(slab.row_axis), firsts(slab.column_axis)
    length = slab.shape[slab.column_axis]
    is_seen = may_see & (row < slab.shape[slab.row_axis]) & (column < length)
    is_whole = functools.reduce(
        jnp.logical_and, _sees_all(tiled, queries, keys), column + columns <= length
    )
    kinds = jnp.where(is_seen, jnp.where(is_whole, WHOLE, PARTIAL), HIDDEN)
    return slab.rows_first(kinds[..., 0, 0].astype(np.int32))


def arrange(kinds: Array) -> Schedule:
    """Lists the tiles by kind, so that a loop with no masking can take the whole ones."""
    _, tiles = lax.sort_key_val(kinds, lax.broadcasted_iota(np.int32, kinds.shape, 3))
    ends = [jnp.sum(kinds <= kind, -1, np.int32) for kind in (WHOLE, PARTIAL)]
    return Schedule(tiles, jnp.stack(ends, -1))
