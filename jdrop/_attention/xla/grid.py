"""Cutting the weights into tiles, and looping over those that can be seen."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jdrop import _xla
from jdrop._attention.back_end import Call, Origin, Shape
from jdrop._attention.score_fn import Positions
from jdrop._attention.spec import Range, Spec, Visibility
from jdrop._attention.tile import KEYS, QUERIES, WEIGHTS, Tile, repeat
from jdrop._core import meshes


class Grid(NamedTuple):
    """A call and its tiles."""

    call: Call
    """With its arrays lengthened to whole tiles."""
    length: dict[str, int]
    """Of each axis, without that padding."""
    size: dict[str, int]
    """Of a tile."""
    on_cpu: bool
    by_band: Visibility
    """The call's visibility, whose mask has one row for each band: the keys that any there sees."""

    @classmethod
    def of(cls, call: Call, tile: Shape, on_cpu: bool) -> "Grid":
        """The grid whose tiles have this shape, `(B, H, T, S)`."""
        length, size = (dict(zip(WEIGHTS, shape, strict=True)) for shape in (call.shape, tile))
        length["k"] = call.key.shape[2]
        size["k"] = length["k"] * size["h"] // length["h"]
        grid, scoring = cls(call, length, size, on_cpu, Visibility()), call.spec.scoring
        padded = dataclasses.replace(
            call,
            query=grid.pad(call.query, QUERIES),
            key=grid.pad(call.key, KEYS),
            value=grid.pad(call.value, KEYS),
            spec=Spec(
                jax.tree.map(lambda x: grid.pad(x, mode="edge"), call.spec.visibility),
                dataclasses.replace(scoring, bias=jax.tree.map(grid.pad, scoring.bias)),
            ),
        )
        seen = padded.spec.visibility
        if seen.mask is not None and seen.mask.shape[2] != 1:
            *others, _, keys = seen.mask.shape
            bands = seen.mask.reshape(*others, grid.count("t"), size["t"], keys)
            seen = dataclasses.replace(seen, mask=_xla.any_in_own_step(bands, 3))
        return grid._replace(call=padded, by_band=seen)

    def count(self, axis: str) -> int:  # type: ignore[override]
        """How many tiles lie along an axis."""
        length, size = self.length[axis], self.size[axis]
        return 1 if length == size else -(-length // size)

    def padding(self, axis: str) -> int:
        """What an axis lacks to be whole tiles."""
        length, size = self.length[axis], self.size[axis]
        return 0 if length == size else -length % size

    def pad(self, x: Array, layout: str = WEIGHTS, mode: str = "constant") -> Array:
        """Lengthens `x` to whole tiles."""
        axes = zip(layout, x.shape, strict=True)
        extra = [self.padding(axis) if axis in "ts" and n != 1 else 0 for axis, n in axes]
        return jnp.pad(x, [(0, n) for n in extra], mode) if any(extra) else x

    def crop(self, x: Array, layout: str = WEIGHTS) -> Array:
        """The inverse of `pad`."""
        axes = zip(layout, x.shape, strict=True)
        shape = [self.length[axis] if axis in "ts" and n != 1 else n for axis, n in axes]
        return lax.slice(x, [0] * x.ndim, shape)

    def first(self, tile: Tile, axis: str) -> Array | int:
        """Where a tile starts along an axis of the whole attention."""
        return (self.call.origin or Origin())[WEIGHTS.index(axis)] + tile.start.get(axis, 0)

    def ends(self, tile: Tile, axis: str) -> Range:
        """A tile's first and last position along an axis of the whole attention."""
        first = self.first(tile, axis)
        return first, first + ((self.size if axis in tile.start else self.length)[axis] - 1)

    def indices(self, tile: Tile, axis: str) -> Array:
        """A tile's indices in the call along one axis, shaped to broadcast against its weights."""
        size = self.size[axis] if axis in tile.start else self.count(axis) * self.size[axis]
        shape = [size if name == axis else 1 for name in WEIGHTS]
        return tile.start.get(axis, 0) + lax.broadcasted_iota(np.int32, shape, WEIGHTS.index(axis))

    def positions(self, tile: Tile) -> Positions:
        """A tile's positions in the whole attention. Padding repeats the last real one."""

        def along(axis: str, origin: Array | int) -> Array:
            indices = self.indices(tile, axis)
            if self.padding(axis):
                indices = jnp.minimum(indices, self.length[axis] - 1)
            return origin + indices

        return Positions(*map(along, WEIGHTS, self.call.origin or Origin()))

    def over_rows[T](self, step: Callable[[T, Tile], T], state: T) -> T:
        """Folds `step` over the bands of rows, each a tile that spans all keys."""
        counts = {axis: self.count(axis) for axis in "bht" if self.count(axis) > 1}

        def at(state: T, number: Array) -> T:
            index = {}
            for axis, count in reversed(counts.items()):
                number, index[axis] = (
                    lax.div(number, np.int32(count)),
                    lax.rem(number, np.int32(count)),
                )
            if "h" in index:
                index["k"] = index["h"]
            return step(state, Tile({a: i * self.size[a] for a, i in index.items()}, self.size))

        return repeat(math.prod(counts.values()), at, state)

    def over_keys[T](self, rows: Tile, step: Callable[[T, Tile], T], state: T) -> T:
        """Folds `step` over a band's visible tiles. A static window also shortens the loop."""
        count, width = self.count("s"), self.size["s"]
        if count == 1:
            return step(state, rows)
        steps, first = count, jnp.int32(0)
        seen = self._visibility_here(rows)
        has_one_offset = self.call.spec.visibility.offset is None or (
            seen.offset is not None and seen.offset.size == 1
        )
        if seen.span is not None and seen.left is not None and has_one_offset:
            steps = min(count, (self.size["t"] + seen.span - 3) // width + 2)
            leftmost = seen.position(self.first(rows, "t")) - seen.left - self.first(rows, "s")
            first = jnp.clip(leftmost.reshape(()) // width, 0, count - steps)

        def at(state: T, number: Array) -> T:
            tile = Tile({**rows.start, "s": (first + number) * width}, self.size)
            return self._unless_hidden(tile, step, state)

        return repeat(steps, at, state)

    def _visibility_here(self, tile: Tile) -> Visibility:
        """As much of a tile's visibility as every device can read without asking the others."""
        seen = self.by_band
        if meshes.may_be_sharded(self.call):
            if seen.offset is not None and seen.offset.size != 1:
                seen = dataclasses.replace(seen, left=None, right=None)
            seen = jax.tree.map(lambda x: x if x.shape[:2] == (1, 1) else None, seen)
        number = tile.start.get("t", jnp.int32(0)) // self.size["t"]
        band = Tile({**tile.start, "t": number}, {**self.size, "t": 1})
        part = jax.tree.map(tile.read, dataclasses.replace(seen, mask=None))
        return dataclasses.replace(part, mask=jax.tree.map(band.read, seen.mask))

    def _unless_hidden[T](self, tile: Tile, step: Callable[[T, Tile], T], state: T) -> T:
        """`step(state, tile)`, or `state` if no query in the tile sees any of its keys."""
        may_see = self._visibility_here(tile).may_see(self.ends(tile, "t"), self.ends(tile, "s"))
        if may_see is None:
            return step(state, tile)
        is_needed = _for_any_mapped(may_see.any(), meshes.may_be_sharded(self.call))
        return lax.cond(is_needed, lambda state: step(state, tile), lambda state: state, state)


def _for_any_mapped(is_needed: Array, may_be_sharded: bool) -> Array:
    """`is_needed`, as one answer for all of a `vmap`, which would otherwise run both branches."""

    @custom_vmap
    def shared(is_needed: Array) -> Array:
        return is_needed

    @shared.def_vmap
    def _(size: int, is_mapped: list[bool], each: Array) -> tuple[Array, bool]:
        if may_be_sharded:  # The mapped axis may be split too, and agreeing would be a collective.
            return meshes.vary_like(jnp.ones((), bool), each), False
        return shared(each.any()), False

    return shared(is_needed)
