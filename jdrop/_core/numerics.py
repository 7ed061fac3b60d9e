"""The precision to compute in, and what a bad traced argument gives."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The real dtype in which to compute on data of `dtype`: float32 at least."""
    return np.dtype(np.float64 if jnp.finfo(dtype).bits == 64 else np.float32)


def widen_exactly(x: Array) -> Array:
    """`x` as float32 at least, and still rounded to its own dtype.

    A compiler may skip a rounding that a wider cast follows, and do so in only some uses.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(np.float32)
    info = jnp.finfo(x.dtype)
    if info.bits >= 32:
        return x
    wide, wide_exponent = x.astype(np.float32), np.finfo(np.float32).nexp
    rounded = lax.reduce_precision(wide, wide_exponent, info.nmant)
    if info.nexp == wide_exponent:
        return rounded
    step = float(info.smallest_subnormal)
    return jnp.where(abs(wide) < float(info.tiny), jnp.round(wide / step) * step, rounded)


def nan_unless_valid(rate: Array, value: Array) -> Array:
    """`value`, or NaN for a rate that is no probability: a traced one cannot raise."""
    # Unlike a NaN constant, 0 / 0 does not trip jax.debug_nans when the rate is valid.
    return value + 0 / ((rate >= 0) & (rate <= 1)).astype(value.dtype)
