"""Random bits: Threefry-4x32 (Salmon et al., 2011), counted by array coordinates."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

Key = Array | Sequence[Array]
"""A key's words, as one array or as scalars."""
Box = Sequence[tuple[Array | int, int]]
"""Part of an array: a start and a size for each axis."""

# The fewest rounds that pass BigCrush, according to the cipher's authors.
ROUNDS = 12

_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_KEY_PARITY = np.uint32(0x1BD11BDA)
_ZERO = np.uint32(0)
# A kind of key for each number of words that a legacy key can have.
_KEY_KINDS = {1: "philox2x32", 2: "threefry2x32", 4: "rbg"}


def _mix(a: Array, b: Array, rotation: int) -> tuple[Array, Array]:
    left = lax.shift_left(b, np.uint32(rotation))
    right = lax.shift_right_logical(b, np.uint32(32 - rotation))
    a = lax.add(a, b)
    return a, lax.bitwise_xor(lax.bitwise_or(left, right), a)


# A mask's second block reuses the first one's trace.
@jax.jit(static_argnames="rounds", inline=True)
def threefry4x32(
    key: Sequence[ArrayLike], counter: Sequence[ArrayLike], rounds: int = ROUNDS
) -> list[Array]:
    """Enciphers four uint32 counter words, elementwise, under four key words."""
    parity: ArrayLike = _KEY_PARITY
    for word in key:
        parity = lax.bitwise_xor(parity, word)
    schedule = [*key, parity]

    def add_subkey(state: Sequence[ArrayLike], number: int) -> list[Array]:
        subkey = [schedule[(number + i) % 5] for i in range(4)]
        subkey[3] = lax.add(subkey[3], np.uint32(number))
        return list(map(lax.add, state, subkey))

    a, b, c, d = add_subkey(counter, 0)
    for done in range(1, rounds + 1):
        first, second = _ROTATIONS[(done - 1) % 8]
        (a, d), (c, b) = _mix(a, b, first), _mix(c, d, second)
        if done % 4 == 0:
            a, b, c, d = add_subkey((a, b, c, d), done // 4)
    return [a, d, c, b] if rounds % 2 else [a, b, c, d]  # Each round swapped b and d.


def key_words(key: Array) -> Array:
    """The uint32 words of a typed or legacy key."""
    if key.dtype == np.uint32:
        # The round trip lowers to nothing, and shows in the traced program that this is a key.
        key = jax.random.wrap_key_data(key, impl=_KEY_KINDS[key.shape[-1]])
    return jax.random.key_data(key)


def words_at(key: Key, row: ArrayLike, column: ArrayLike, blocks: int) -> list[Array]:
    """Gives `4 * blocks` random uint32 for each point of a grid, from its uint32 coordinates."""
    # The key fills the last words and the counter the first, so that a step from
    # one seed to the next cannot be undone by a step in the counter.
    padded = [*[_ZERO] * (4 - len(key)), *key]
    first = lax.mul(column, np.uint32(blocks))
    counters = [(lax.add(first, np.uint32(block)), row, _ZERO, _ZERO) for block in range(blocks)]
    return [word for counter in counters for word in threefry4x32(padded, counter)]


def coordinates(
    grid: Sequence[int], sharding: NamedSharding | None = None, tile: Box | None = None
) -> tuple[ArrayLike, Array]:
    """The row and the column of each point of `grid`, or of a `tile` of it."""
    tile = tile or [(0, length) for length in grid]
    sizes = [size for _, size in tile]

    def coordinate(axis: int) -> Array:
        offset = lax.broadcasted_iota(np.uint32, sizes, axis, out_sharding=sharding)
        return lax.add(offset, lax.convert_element_type(tile[axis][0], np.uint32))

    row: ArrayLike = _ZERO
    for axis, length in enumerate(grid[:-1]):
        row = lax.add(lax.mul(row, np.uint32(length % 2**32)), coordinate(axis))
    return row, coordinate(len(grid) - 1)


def pick_word(block: Sequence[Array], lane: Array) -> Array:
    """Word `lane` of each cipher block."""
    a, b, c, d = block
    return lax.select(lane < 2, lax.select(lane == 0, a, b), lax.select(lane == 2, c, d))


def random_words(
    key: Key,
    grid: Sequence[int],
    blocks: int,
    sharding: NamedSharding | None = None,
    tile: Box | None = None,
) -> list[Array]:
    """Gives `4 * blocks` arrays of random uint32, with one word for each point of `grid`.

    A word depends only on the key and its coordinates. So a `tile` can be drawn
    alone, and each device draws only its shard.
    """
    rows, columns = math.prod(grid[:-1]), grid[-1] * blocks
    if max(rows, columns) > 2**32:
        raise ValueError(
            f"shape is too large: it needs {rows} rows of {columns} cipher blocks, and the "
            "counter's limit is 2**32 of each. Split the array, and give each part its own key."
        )
    row, column = coordinates(grid, sharding, tile)
    return words_at(key, row, column, blocks)
