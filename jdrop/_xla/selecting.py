"""Selecting without a masked load."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A row with fewer decisions is not vectorised along them, so it gets no masked load.
_SHORTEST_ROW = 9
# Fewer elements come from the cache, where a masked load costs nothing.
_FEWEST = 2**16


def _by_minimum(keep: Array, x: Array, other: Array) -> Array:
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    bits, others = (lax.bitcast_convert_type(array, unsigned) for array in (x, other))
    none = jnp.zeros_like(bits)
    change = lax.min(bits ^ others, jnp.where(keep, ~none, none))
    return lax.bitcast_convert_type(others ^ change, x.dtype)


@jax.custom_jvp
def _unmasked(keep: Array, x: Array, other: Array) -> Array:
    return lax.platform_dependent(keep, x, other, cpu=_by_minimum, default=jnp.where)


@_unmasked.defjvp
def _tangent(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    _, of_x, of_other = tangents
    return _unmasked(*primals), jnp.where(primals[0], of_x, of_other)


def select(keep: Array, x: Array, other: Array) -> Array:
    """`jnp.where(keep, x.astype(other.dtype), other)`, for real floating-point values.

    With AVX-512, LLVM (JAX 0.10 to 0.12) turns that into a masked load, which takes a Zen 5 up
    to 1.8 times as long from memory. It does the same to an `and`, but not to a minimum. Half
    precision is bound by arithmetic, and gains nothing.
    """
    lengths = zip(reversed(keep.shape), reversed(x.shape), strict=False)
    row = next((decisions for decisions, length in lengths if length != 1), 1)
    is_long = isinstance(x.size, int) and x.size >= _FEWEST and row >= _SHORTEST_ROW
    choose = _unmasked if is_long and x.dtype.itemsize > 2 else jnp.where
    return choose(keep, x.astype(other.dtype), other)
