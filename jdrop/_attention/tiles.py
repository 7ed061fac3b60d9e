"""Cutting attention's weights into tiles, and looping over the tiles that can be seen.

Axes are named by letters: batch, key-value heads, query heads in a group, queries (t),
keys (s) and depth (d). An array's layout is a string of them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jdrop._core import meshes
from jdrop._stream.packing import WORD, packed_axis

QUERIES, KEYS, WEIGHTS = "bthgd", "bshd", "bhgts"

# A tile's size and least side. A CPU's should stay in its cache, an accelerator's fill the device.
_CPU_TILE, _CPU_SIDE = 2**20, 512
_ACCELERATOR_TILE, _ACCELERATOR_SIDE = 2**26, 512


class Problem(NamedTuple):
    """What is known about one attention call at compile time."""

    shape: tuple[int, ...]
    """The weights' shape, in the `WEIGHTS` layout."""
    depth: int
    mask_shape: tuple[int, ...]
    """The dropout mask's shape: batch, query heads, queries, keys."""
    before: int | None
    after: int | None
    """How many keys before and after its own position a query sees, if that is limited."""
    precision: Any

    @property
    def banded(self) -> bool:
        return (self.before, self.after) != (None, None)

    def unit(self, axis: int, usual: int = 1) -> int:
        """What a tile's side must be a multiple of, along an axis of the dropout mask."""
        return WORD if packed_axis(self.mask_shape) == axis else usual


class Tile(NamedTuple):
    """A box of the weights: where it starts and how long it is along each axis."""

    start: dict[str, Any]
    size: dict[str, int]

    def _box(self, x: Array, layout: str) -> tuple[list[Any], list[int]]:
        axes = [
            (self.start[axis], self.size[axis])
            if length > self.size.get(axis, length)
            else (np.int32(0), length)
            for axis, length in zip(layout, x.shape, strict=True)
        ]
        return [start for start, _ in axes], [size for _, size in axes]

    def read(self, x: Array, layout: str) -> Array:
        """This tile's part of `x`. Axes of size 1 stay, to be broadcast."""
        return lax.dynamic_slice(x, *self._box(x, layout), allow_negative_indices=False)

    def write(self, x: Array, layout: str, part: Array) -> Array:
        """`x` with this tile's part replaced."""
        start, _ = self._box(x, layout)
        return lax.dynamic_update_slice(x, part, start, allow_negative_indices=False)

    def positions(self, axis: str) -> Array:
        """This tile's indices along one axis, shaped to broadcast against its weights."""
        shape = [self.size[axis] if name == axis else 1 for name in WEIGHTS]
        return self.start[axis] + lax.broadcasted_iota(np.int32, shape, WEIGHTS.index(axis))


class Tiling(NamedTuple):
    """A problem and the shape of its tiles."""

    problem: Problem
    tile: tuple[int, ...]
    on_cpu: bool

    def count(self, axis: str) -> int:
        """How many tiles lie along an axis."""
        index = WEIGHTS.index(axis)
        return -(-self.problem.shape[index] // self.tile[index])

    def revisits(self, layout: str) -> bool:
        """Whether two tiles may share their part of an array. The weights' axes may broadcast."""
        return layout == WEIGHTS or any(self.count(a) > 1 for a in WEIGHTS if a not in layout)

    def pad(self, x: Array, layout: str, value: float = 0) -> Array:
        """Lengthens `x` to whole tiles."""
        size = dict(zip(WEIGHTS, self.tile, strict=True))
        extra = [-n % size.get(a, 1) if n > 1 else 0 for a, n in zip(layout, x.shape, strict=True)]
        return lax.pad(x, np.array(value, x.dtype), [(0, n, 0) for n in extra]) if any(extra) else x

    def _corners(self) -> np.ndarray:
        """Where each tile that the band of visible keys crosses starts, one tile a row."""
        starts = map(range, [0] * len(WEIGHTS), self.problem.shape, self.tile)
        corners = np.stack(np.meshgrid(*starts, indexing="ij"), -1).reshape(-1, len(WEIGHTS))
        *_, t, s = corners.T
        *_, height, width = self.tile
        seen = np.ones(len(corners), bool)
        if self.problem.before is not None:
            seen &= s + width - 1 >= t - self.problem.before
        if self.problem.after is not None:
            seen &= s <= t + height - 1 + self.problem.after
        seen[0] = True  # Even an empty band needs a step.
        return corners[seen].astype(np.int32)

    def loop(self, step: Callable[[Any, Tile], Any], state: Any) -> Any:
        """Folds `step` over the visible tiles, in one scan: a while loop has no gradient."""
        size = dict(zip(WEIGHTS, self.tile, strict=True))
        corners = self._corners()

        def body(state: Any, corner: Any) -> tuple[Any, None]:
            return step(state, Tile(dict(zip(WEIGHTS, corner, strict=True)), size)), None

        return (lax.scan(body, state, corners) if len(corners) > 1 else body(state, corners[0]))[0]


def _even_part(length: int, limit: int, unit: int) -> int:
    """The side, in whole units, that cuts `length` into the fewest parts of about `limit`."""
    parts = -(-length // max(limit, WORD))
    return length if parts == 1 else -(-length // (parts * unit)) * unit


def _divisor(length: int, limit: int, unit: int) -> int:
    """The largest divisor of `length` up to `limit`, in whole units if there is one."""
    fits = [n for n in range(unit, min(length, max(limit, unit)) + 1, unit) if length % n == 0]
    return max(fits) if fits and limit < length else length


def _sides(problem: Problem, area: int) -> tuple[int, int]:
    """The queries and keys in a tile of about `area` weights."""
    *_, queries, keys = problem.shape
    side = math.isqrt(area)
    if problem.banded:  # Smaller tiles follow the band more closely.
        side = min(side, max(128, min(queries, keys) // 4))
        area = side * side if min(queries, keys) > side else area
    width = _even_part(keys, area // min(queries, side), WORD)
    return _even_part(queries, area // width, problem.unit(-2, 8)), width


def for_accelerator(problem: Problem) -> Tiling:
    """Large tiles over all examples and heads, which may be sharded."""
    batch, heads, group, *_ = problem.shape
    area = max(_ACCELERATOR_TILE // (batch * heads * group), _ACCELERATOR_SIDE**2)
    return Tiling(problem, (batch, heads, group, *_sides(problem, area)), on_cpu=False)


def for_cpu(problem: Problem) -> Tiling:
    """Tiles that fit the cache, of a few examples and heads where those cannot be sharded."""
    batch, heads, group, *_ = problem.shape
    size = math.prod(problem.shape)
    # A sixteenth keeps the memory far below the dense formula's, even for one head.
    height, width = _sides(problem, max(min(_CPU_TILE, size // 16), _CPU_SIDE**2) // group)
    if size > _CPU_TILE and not meshes.may_be_sharded():
        room = _CPU_TILE // (group * height * width + 3 * problem.depth * (group * height + width))
        heads = _divisor(heads, room, problem.unit(-3))
        batch = _divisor(batch, room // heads, problem.unit(-4))
    return Tiling(problem, (batch, heads, group, height, width), on_cpu=True)


def on_each_platform(problem: Problem, run: Callable[[Tiling], Any]) -> Any:
    """Calls `run` with the tiling for the platform that the program is compiled for."""
    return lax.platform_dependent(
        cpu=lambda: run(for_cpu(problem)),
        default=lambda: run(for_accelerator(problem)),
    )
