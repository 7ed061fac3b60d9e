"""Drawing a mask: 32 decisions from two cipher blocks. docs/stream.md is the specification."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jdrop import _checks, _sharding
from jdrop._checks import Rate
from jdrop._fusion import materialize
from jdrop._packed import WORD, PackedMask, from_words, packed_axis, word_grid
from jdrop._sharding import AxisName
from jdrop._threefry import random_words

BLOCKS = 2
_PLANES = 7
_TIE_BREAKS = 4
# Odd, so it permutes the uint32s, and with good spectral figures (Steele and Vigna, 2022).
_NEXT_TIE_BREAK = np.uint32(0x93D765DD)
_NONE, _ALL = np.uint32(0), np.uint32(2**32 - 1)


def decide(random: Sequence[Array], rate: Rate) -> Array:
    """Turns eight random words into one, each bit of which is clear with probability `rate`.

    Seven words are the bit planes of 32 uniform numbers, and bitwise operations
    compare all 32 with the rate's first seven binary digits. One number in 128 ties;
    the eighth word settles those against the next 32 digits.
    """
    *planes, tie_break = random
    rate = jnp.asarray(rate, np.float32)
    keeps_any = (rate >= 0) & (rate < 1)
    scaled = jnp.where(keeps_any, rate, 0) * 2**_PLANES
    leading = scaled.astype(np.uint32)
    trailing = ((scaled - jnp.floor(scaled)) * 2.0**32).astype(np.uint32)

    keep, tied = jnp.asarray(_NONE), jnp.where(keeps_any, _ALL, _NONE)
    for place, plane in zip(reversed(range(_PLANES)), planes, strict=True):
        digit = lax.neg((leading >> place) & 1)
        settled = tied & (plane ^ digit)
        keep, tied = keep | (settled & plane), tied ^ settled

    # Ties get a number each, lowest bit first; any after the fourth share its number.
    for turn in range(_TIE_BREAKS):
        later = tied & (tied - 1) if turn < _TIE_BREAKS - 1 else jnp.zeros_like(tied)
        keep |= jnp.where(tie_break >= trailing, tied ^ later, _NONE)
        tied, tie_break = later, tie_break * _NEXT_TIE_BREAK
    return keep


@jax.jit(static_argnames=("shape", "sharding", "axis"))
def draw(
    key: Array,
    rate: Rate,
    shape: tuple[int, ...],
    sharding: NamedSharding | None = None,
    axis: int | None = None,
) -> PackedMask:
    """Draws a whole mask of the given sharding, packed along `axis` if there is one."""
    axis = axis or packed_axis(shape)
    grid = word_grid(shape, axis)
    sharding = _sharding.for_words(sharding, shape, axis)

    def words(drawn: tuple[int, ...]) -> Array:
        keep = decide(random_words(key, grid, BLOCKS, sharding, [(0, n) for n in drawn]), rate)
        if used := (shape or (1,))[axis] % WORD:
            index = lax.broadcasted_iota(np.uint32, drawn, axis % len(grid), out_sharding=sharding)
            keep &= jnp.where(index == np.uint32(grid[axis] - 1), np.uint32(2**used - 1), _ALL)
        return keep

    return from_words(materialize(words, grid, axis), shape, axis)


def draw_tile(
    key: Array, rate: Rate, shape: tuple[int, ...], tile: Sequence[tuple[Array | int, int]]
) -> Array:
    """Draws one tile of `draw`'s mask, as bools. It must not start inside a word."""
    axis = packed_axis(shape)
    starts, sizes = map(list, zip(*tile, strict=True))
    starts[axis] //= WORD

    def words(drawn: tuple[int, ...]) -> Array:
        part = list(zip(starts, drawn, strict=True))
        return decide(random_words(key, word_grid(shape, axis), BLOCKS, tile=part), rate)

    return from_words(materialize(words, word_grid(sizes, axis), axis), sizes, axis).unpack()


def draw_mask(
    key: ArrayLike | None,
    shape: int | Sequence[int],
    rate: ArrayLike,
    *,
    axis_name: AxisName = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> PackedMask:
    """Draws the mask that `dropout` uses for this key, shape and rate.

    Args:
        key: One typed or legacy PRNG key. A static rate of 0 or 1 needs none.
        shape: The mask's shape.
        rate: The probability of dropping each element. A traced rate outside
            [0, 1] drops everything, and `apply_mask` then gives NaN.
        axis_name: The mapped axes along which masks differ. In `shard_map` it is
            required unless the key varies along every manual axis.
        out_sharding: The mask's sharding. Where shards would cut words, the packed
            axis is left unsharded.

    Returns:
        The packed mask.

    Example:
        >>> jdrop.draw_mask(jax.random.key(0), (512, 768), 0.25)
        PackedMask(shape=(512, 768), kept=74.9%)
    """
    key, shape, rate = _checks.key(key), _checks.shape(shape), _checks.rate(rate)
    sharding = _sharding.named(out_sharding)
    _sharding.check_fits(sharding, shape)
    if _checks.is_certain(rate):
        mask = PackedMask.pack(jnp.full(shape, rate == 0))
    else:
        key = _checks.required(key)
        axes = _sharding.differing_axes(axis_name, key, _sharding.tracked_axes(), shared=True)
        explicit = _sharding.explicit_part(sharding)
        key = _sharding.onto_mesh(_sharding.fold(key, axes), explicit)
        mask = draw(key, rate, shape, explicit)
    words = _sharding.constrain(mask.words, _sharding.for_words(sharding, shape, mask.axis or -1))
    return PackedMask(words, mask.axis, mask.length)
