"""The precision to compute in, and what a bad traced argument gives."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The real dtype in which to compute on data of `dtype`: float32 at least."""
    return np.dtype(np.float64 if jnp.finfo(dtype).bits == 64 else np.float32)


def nan_unless_valid(rate: Array, value: ArrayLike) -> Array:
    """`value`, or NaN for a rate that is no probability: a traced one cannot raise."""
    return jnp.where((rate >= 0) & (rate <= 1), value, np.nan)
