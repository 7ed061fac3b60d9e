"""Reductions along an axis that is not the last."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdrop._xla.barriers import compute_floats_once
from jdrop._xla.lone_cpu import on_lone_cpu

# How many slices one loop reads at a time.
_STREAMS = 16


def reduce(kind: Literal["sum", "max"], x: Array, axis: int) -> Array:
    """Reduces one axis, and keeps it with size 1.

    JAX 0.10's CPU reductions are not vectorised along any axis but the last. Combining
    slices elementwise is.
    """

    operation, reduction = (jnp.add, jnp.sum) if kind == "sum" else (jnp.maximum, jnp.max)

    def usual() -> Array:
        return reduction(x, axis, keepdims=True)

    def combine_slices(x: Array) -> Array:
        length = x.shape[axis]
        step = max(length // _STREAMS, 1)
        parts = jnp.split(x, [*range(step, length, step)], axis)
        if step == 1:
            return functools.reduce(operation, parts)
        rest = [combine_slices(parts.pop())] if length % step else []
        return functools.reduce(operation, rest, combine_slices(functools.reduce(operation, parts)))

    inner = math.prod(x.shape[axis + 1 :])
    if jax.__version_info__ >= (0, 11) or jax.export.is_symbolic_dim(inner) or inner < _STREAMS:
        return usual()
    return on_lone_cpu(x.size, lambda: compute_floats_once(combine_slices(x)), usual)


def any_in_own_step(x: Array, axis: int) -> Array:
    """`x.any(axis)`, for a result that will be reduced again.

    XLA (JAX 0.10 to 0.12) would merge the two into one long reduction, which a CPU does not
    vectorise.
    """
    return lax.optimization_barrier(x.any(axis))
