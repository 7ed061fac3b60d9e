"""Steering XLA's fusion and its CPU loops. Nothing here changes more than the order of a sum."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop import _sharding

Shape = tuple[int, ...]

_VECTOR = 8
_STREAMS = 16
_ROW_STEP = 16
# Below this many elements a slow loop costs less than one more kernel.
_WORTH_A_KERNEL = 2**15


def pin(words: Array) -> Array:
    """Gives unsigned `words`, which XLA will not compute again for each use."""
    # JAX 0.10 removes the barrier on CPU before it fuses, but never repeats a division.
    # XLA cannot tell that the divisor is 1. LLVM can, and emits nothing for it.
    return lax.optimization_barrier(lax.div(words, (words | 1) & 1))


@jax.custom_jvp
def pin_floats(x: Array) -> Array:
    """`pin` for floating-point values."""
    words = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(pin(words), x.dtype)


pin_floats.defjvps(lambda tangent, *_: tangent)


def apart(compute: Callable[[], Array]) -> Array:
    """Gives `compute()` from a branch, out of which nothing fuses, not even into a sole user."""
    compute = jax.jit(compute)
    opaque = lax.optimization_barrier(jnp.asarray(True))
    return lax.cond(opaque, compute, lambda: jnp.zeros_like(compute()))


def on_one_cpu(size: int, special: Callable[[], Array], usual: Callable[[], Array]) -> Array:
    """`special()` for unsharded work on a CPU that costs `size` multiplies, or else `usual()`."""
    result = usual()
    # An Explicit mesh puts its axes in the types even if it has only one device.
    if size < _WORTH_A_KERNEL or _sharding.may_be_sharded() or _sharding.explicit(result):
        return result
    return lax.platform_dependent(cpu=special, default=usual)


def _pin_along_longest(words: Array, axis: int) -> Array:
    longest = int(np.argmax(words.shape))
    run = math.prod(words.shape[axis:][1:])
    narrow = words.shape[-1] % _VECTOR and words.shape[-1] < 4 * _VECTOR
    if not narrow or run > _VECTOR // 2 or longest == words.ndim - 1:
        return pin(words)

    # A CPU kernel is vectorised along its result's last axis, so make that the long one.
    def pin_transposed(words: Array) -> Array:
        return jnp.swapaxes(pin(jnp.swapaxes(words, longest, -1)), longest, -1)

    return lax.platform_dependent(words, cpu=pin_transposed, default=pin)


def materialize(words: Callable[[Shape], Array], grid: Shape, axis: int) -> Array:
    """Gives `words(grid)`, packed along `axis`, computed by a kernel of their own."""

    def usual() -> Array:
        return _pin_along_longest(words(grid), axis)

    if math.prod(grid) > max(grid) or max(grid) % _ROW_STEP == 0:
        return usual()
    # A single row's loop is not vectorised if the threads split it unevenly.
    longer = tuple(n + -n % _ROW_STEP if n > 1 else n for n in grid)
    crop = tuple(map(slice, grid))
    return on_one_cpu(math.prod(grid) * 16, lambda: apart(lambda: words(longer))[crop], usual)


def reduce(operation: Any, x: Array, axis: int) -> Array:
    """Reduces one axis with a `jax.numpy` ufunc, and keeps it with size 1."""

    def usual() -> Array:
        return operation.reduce(x, axis, keepdims=True)

    # JAX 0.10's CPU reductions crawl along any axis but the last. Elementwise loops do not.
    def fold(x: Array) -> Array:
        length = x.shape[axis]
        step = max(length // _STREAMS, 1)
        parts = jnp.split(x, [*range(step, length, step)], axis)
        if step == 1:
            return functools.reduce(operation, parts)
        rest = [fold(parts.pop())] if length % step else []
        return functools.reduce(operation, rest, fold(functools.reduce(operation, parts)))

    if jax.__version_info__ >= (0, 11) or math.prod(x.shape[axis + 1 :]) < _STREAMS:
        return usual()
    return on_one_cpu(x.size, lambda: pin_floats(fold(x)), usual)
