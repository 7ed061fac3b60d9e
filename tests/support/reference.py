"""The mask stream of docs/stream.md, one element at a time, with no use of JAX or jdrop."""

import functools
import math
from fractions import Fraction

import numpy as np

WRAP = 2**32
MULTIPLIER = 0x93D765DD
ROTATIONS = [(10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)]


def threefry(key, counter, rounds=12):
    k = [*key, key[0] ^ key[1] ^ key[2] ^ key[3] ^ 0x1BD11BDA]
    x = [(counter[i] + k[i]) % WRAP for i in range(4)]
    for number in range(rounds):
        partners = (3, 1) if number % 2 else (1, 3)
        for i, j, turn in zip((0, 2), partners, ROTATIONS[number % 8], strict=True):
            x[i] = (x[i] + x[j]) % WRAP
            x[j] = ((x[j] << turn) % WRAP | x[j] >> (32 - turn)) ^ x[i]
        if number % 4 == 3:
            s = (number + 1) // 4
            x = [(x[i] + k[(s + i) % 5] + (s if i == 3 else 0)) % WRAP for i in range(4)]
    return x


def grid(shape, axis):
    sizes = list(shape)
    sizes[axis] = (sizes[axis] + 31) // 32
    return sizes


@functools.cache
def packed_axis(shape):
    words = {axis: math.prod(grid(shape, axis)) for axis in range(-len(shape), 0)}
    if words[-1] <= 1024:
        return -1
    tight = [axis for axis in words if 3 * 32 * words[axis] <= 4 * math.prod(shape)]
    return max(tight or [axis for axis in words if words[axis] == min(words.values())])


@functools.lru_cache(4096)
def eight_words(key, row, column):
    return [word for block in (0, 1) for word in threefry(key, (2 * column + block, row, 0, 0))]


def decide(words, bit, rate):
    """Whether the element at `bit` is kept, given its eight random words."""
    leading, trailing = divmod(math.floor(Fraction(float(np.float32(rate))) * 2**39), WRAP)

    def number(b):
        return sum((words[plane] >> b & 1) << (6 - plane) for plane in range(7))

    if number(bit) != leading:
        return number(bit) > leading
    earlier_ties = sum(number(b) == leading for b in range(bit))
    return words[7] * MULTIPLIER ** min(earlier_ties, 3) % WRAP >= trailing


def is_kept(key_data, shape, rate, index):
    key = (0,) * (4 - len(key_data)) + tuple(map(int, key_data))
    shape, point = tuple(shape) or (1,), list(index) or [0]
    axis = packed_axis(shape)
    point[axis], bit = divmod(point[axis], 32)
    row = 0
    for coordinate, size in zip(point[:-1], grid(shape, axis)[:-1], strict=True):
        row = row * size + coordinate
    return decide(eight_words(key, row, point[-1]), bit, rate)


def mask(key_data, shape, rate):
    """The whole mask, as bools."""
    key_data = np.asarray(key_data).tolist()
    kept = [is_kept(key_data, shape, rate, index) for index in np.ndindex(*shape)]
    return np.array(kept, bool).reshape(shape)


def pack(keep):
    """The words of a mask's `PackedMask`."""
    if keep.ndim == 0:
        return keep.astype(np.uint32)
    axis = packed_axis(keep.shape)
    words = np.zeros(grid(keep.shape, axis), np.uint32)
    for index in np.argwhere(keep).tolist():
        index[axis], bit = divmod(index[axis], 32)
        words[tuple(index)] |= np.uint32(1 << bit)
    return words


def apply(keep, x, rate):
    """Dropout's output: scaled in float32 at least, and rounded once."""
    x = np.asarray(x)
    if np.iscomplexobj(x):
        y = apply(keep, x.real, rate).astype(x.dtype)
        y.imag = apply(keep, x.imag, rate)
        return y
    wide = np.float64 if x.dtype == np.float64 else np.float32
    scale = wide(1) / (wide(1) - wide(rate)) if wide(rate) < 1 else wide(1)
    return np.where(keep, x.astype(wide) * scale, 0).astype(x.dtype)
