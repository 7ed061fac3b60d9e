"""Keeping the cipher in one vectorised kernel, away from whatever reads its words."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._xla.barriers import compute_once, divide_by_one, in_own_kernel
from jdrop._xla.lone_cpu import on_lone_cpu

Shape = tuple[int, ...]

_VECTOR = 8
_ROW_STEP = 16
# About how many multiplies one random word costs.
WORD_COST = 16


def key_in_own_kernel(key: Array) -> Array:
    """Gives a key's words.

    XLA's CPU back end (JAX 0.10 to 0.12) would fuse each layer's key derivation into its
    cipher, and compile a cipher for each layer. With the key outside, all share one.
    """
    return lax.platform_dependent(key, cpu=divide_by_one, default=lambda key: key)


def compute_along_longest(words: Array, axis: int) -> Array:
    """`compute_once` for words packed along `axis`.

    A CPU kernel is vectorised only along its result's last axis (JAX 0.10 to 0.12). If that
    one is short, the words are computed transposed.
    """
    longest = int(np.argmax(words.shape))
    run = math.prod(words.shape[axis:][1:])
    narrow = words.shape[-1] % _VECTOR and words.shape[-1] < 4 * _VECTOR
    if not narrow or run > _VECTOR // 2 or longest == words.ndim - 1:
        return compute_once(words)

    def transposed(words: Array) -> Array:
        return jnp.swapaxes(divide_by_one(jnp.swapaxes(words, longest, -1)), longest, -1)

    return lax.platform_dependent(words, cpu=transposed, default=lax.optimization_barrier)


def lengthen_lone_row(
    words: Callable[[Shape], Array], grid: Shape, usual: Callable[[], Array]
) -> Array:
    """Gives `usual()`, which is `words(grid)`.

    A CPU (JAX 0.10 to 0.12) does not vectorise the cipher along a single row that its threads
    split unevenly, so such a row is drawn a little longer.
    """
    if math.prod(grid) > max(grid) or max(grid) % _ROW_STEP == 0:
        return usual()

    def lengthened() -> Array:
        longer = tuple(n + -n % _ROW_STEP if n > 1 else n for n in grid)
        return in_own_kernel(lambda: words(longer))[tuple(map(slice, grid))]

    return on_lone_cpu(WORD_COST * math.prod(grid), lengthened, usual)


def words_in_own_kernel(words: Callable[[Shape], Array], grid: Shape, axis: int) -> Array:
    """Gives `words(grid)`, packed along `axis`.

    On every back end XLA (JAX 0.10 to 0.12) would run the cipher again for each of a word's
    32 bits.
    """
    return lengthen_lone_row(words, grid, lambda: compute_along_longest(words(grid), axis))
