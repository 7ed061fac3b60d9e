"""How large a tile is on each platform."""

import math
from collections.abc import Callable

import jax
from jax import lax

from jdrop._attention.back_end import Call
from jdrop._attention.xla.grid import Grid
from jdrop._core import meshes
from jdrop._stream.packing import WORD, packed_axis

# The weights in a tile. A CPU's should stay in its cache, and an accelerator's fill the device.
CPU_TILE, ACCELERATOR_TILE = 2**20, 2**27
# The side of one head's square below which a tile is cut only to skip hidden keys, and the least.
USUAL_SIDE, LEAST_SIDE = 512, 128
# An accelerator takes up to this many weights for each head as one tile, and keeps them.
ACCELERATOR_WHOLE = 1024**2


def _unit(call: Call, axis: int, usual: int = 1) -> int:
    """What a tile's side must be a multiple of, so that no tile starts inside a mask's word."""
    return WORD if call.dropout and packed_axis(call.dropout.shape) == axis else usual


def _even_part(length: int, limit: int, unit: int) -> int:
    """The side, in whole units, that cuts `length` into the fewest parts of about `limit`."""
    parts = -(-length // max(limit, WORD))
    return length if parts == 1 else -(-length // (parts * unit)) * unit


def _divisor(length: int, limit: int, unit: int) -> int:
    """The largest divisor of `length` up to `limit`, in whole units if there is one."""
    fits = [n for n in range(unit, min(length, max(limit, unit)) + 1, unit) if length % n == 0]
    return max(fits) if fits and limit < length else length


def _skipping_side(call: Call, least: int, most: int) -> int | None:
    """The side of a square that follows the edge of what is visible, if there is an edge."""
    visibility, shorter = call.spec.visibility, min(call.shape[2:])
    if not visibility.may_hide:
        return None
    side = min(shorter // 4, most)
    if visibility.query_segments is not None:
        side = min(side, most // 2)
    if visibility.span is not None:
        side = min(side, visibility.span // 2)
    return max(side, least) if shorter > least else None


def _sides(call: Call, area: int, side: int | None) -> tuple[int, int]:
    """The queries and keys in a tile of about `area` weights, or in a square of `side`."""
    *_, queries, keys = call.shape
    area = max(area if side is None else min(area, side * side), 1)
    width = _even_part(keys, area // min(queries, math.isqrt(area)), WORD)
    return _even_part(queries, area // width, _unit(call, -2, 8)), width


def for_accelerator(call: Call) -> Grid:
    """Large tiles over all examples and heads, which may be sharded."""
    batch, heads, queries, keys = call.shape
    if jax.export.is_symbolic_dim(queries * keys) or queries * keys <= ACCELERATOR_WHOLE:
        return Grid.of(call, call.shape, on_cpu=False)
    rows = heads if jax.export.is_symbolic_dim(batch) else batch * heads
    area = max(ACCELERATOR_TILE // rows, 3 * ACCELERATOR_WHOLE) // call.sequence_shards
    side = _skipping_side(call, 2 * LEAST_SIDE, 2 * USUAL_SIDE)
    # Each band of rows reads every key and adds to its gradient, so deep heads need tall bands.
    height = max(LEAST_SIDE + 2 * call.key.shape[3], ACCELERATOR_WHOLE // 2 // keys)
    if side is None and height * keys <= area:
        # Whole rows need no running sums, which cost more passes over memory.
        # XLA would pad each tile's weights, if the keys were not padded once.
        sides = _even_part(queries, height, _unit(call, -2, 8)), keys + -keys % LEAST_SIDE
    else:
        sides = _sides(call, area, side)
    return Grid.of(call, (batch, heads, *sides), on_cpu=False)


def for_cpu(call: Call) -> Grid:
    """Tiles that fit the cache, of a few examples and heads where those cannot be sharded."""
    if jax.export.is_symbolic_dim(size := math.prod(call.shape)):
        return for_accelerator(call)._replace(on_cpu=True)
    batch, heads, *_ = call.shape
    key_heads, depth = call.key.shape[2:]
    group, most = heads // key_heads, CPU_TILE // call.sequence_shards
    # A sixteenth keeps the memory far below the dense formula's, even for one head.
    area = min(most, max(size // 16, USUAL_SIDE**2 // call.sequence_shards)) // group
    height, width = _sides(call, area, _skipping_side(call, LEAST_SIDE, USUAL_SIDE))
    if size > most and not meshes.may_be_sharded(call):
        room = most // (group * height * width + 3 * depth * (group * height + width))
        key_heads = _divisor(key_heads, room, _unit(call, -3))
        batch = _divisor(batch, room // key_heads, _unit(call, -4))
    return Grid.of(call, (batch, key_heads * group, height, width), on_cpu=True)


def on_each_platform[T](call: Call, run: Callable[[Grid], T]) -> T:
    """Calls `run` with the grid for the platform that the program is compiled for."""
    return lax.platform_dependent(
        cpu=lambda: run(for_cpu(call)), default=lambda: run(for_accelerator(call))
    )
