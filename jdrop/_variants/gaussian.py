"""Gaussian dropout: multiplicative noise with the mean and variance of dropout's."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop import _xla
from jdrop._core import checks, meshes
from jdrop._core.meshes import AxisName
from jdrop._core.numerics import nan_unless_valid, working_dtype
from jdrop._core.switch import Switch
from jdrop._dropout.apply import masked_multiply
from jdrop._dropout.claim import claim_key
from jdrop._dropout.source import MaskSource, all_kept, mask_shape, mask_source
from jdrop._variants.element_words import element_words


def _normal(words: Array) -> Array:
    # Odd multiples of 2**-24: exact in float32, symmetric, and never 1, where erf_inv is infinite.
    odd = (lax.bitcast_convert_type(words, np.int32) >> 7) | 1
    return math.sqrt(2) * lax.erf_inv(odd.astype(np.float32) * 2.0**-24)


@jax.jit(static_argnames="shared")
def _multiply(
    key: Array | None, x: Array, rate: Array, shared: tuple[int, ...]
) -> tuple[Array, Array]:
    keeps_any = rate != 1
    multiplier = all_kept(x, shared, rate.dtype) * keeps_any.astype(rate.dtype)
    if key is not None:
        shape = mask_shape(x, shared)
        noise = element_words(key, shape, meshes.explicit(x, shape), _normal)
        variance = jnp.where(keeps_any, rate, 0) / jnp.where(keeps_any, 1 - rate, 1)
        multiplier += jnp.sqrt(nan_unless_valid(rate, variance)) * noise.astype(rate.dtype)
    # There is no packed mask for a custom_vjp to save, so forward mode comes free.
    return masked_multiply(keeps_any, x, multiplier, forward_mode=True), multiplier


@jax.jit(static_argnames="shared")
def _gaussian_dropout(source: MaskSource, x: Array, shared: tuple[int, ...]) -> tuple[Array, Array]:
    rate = lax.stop_gradient(jnp.asarray(source.active_rate, working_dtype(x.dtype)))
    key = None if source.key is None else claim_key(source.key, source.rate, mask_shape(x, shared))
    return _xla.redraw_on_accelerators(lambda x: _multiply(key, x, rate, shared), x)


def gaussian_dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    broadcast_dims: Sequence[int] = (),
    deterministic: ArrayLike = False,
    axis_name: AxisName = None,
) -> tuple[Array, Array]:
    """Multiplies `x` by normal noise of mean 1 and variance `rate / (1 - rate)`.

    A rate of 1 gives zeros. The noise is drawn in float32 for every dtype, and stays
    within 5.5 standard deviations. `jax.jvp` works as it is.

    Args:
        key: As in `dropout`.
        x: Floating-point or complex data.
        rate: The rate of the dropout whose variance to match. It may be traced.
        broadcast_dims: Axes along which one multiplier is shared.
        deterministic: As in `dropout`.
        axis_name: As in `dropout`.

    Returns:
        `(y, multiplier)`. The multiplier is float32, or float64 for 64-bit data, and of
        size 1 along `broadcast_dims`. It is all ones when deterministic.

    Example:
        >>> x = jnp.arange(6.0)
        >>> y, multiplier = jdrop.gaussian_dropout(jax.random.key(0), x, 0.2)
        >>> bool((y == x * multiplier).all())
        True

    Reference:
        Srivastava et al., "Dropout: a simple way to prevent neural networks from
        overfitting", 2014, section 10.
    """
    key, x = checks.key(key), checks.data(x)
    shared = checks.axes(broadcast_dims, x.ndim, "broadcast_dims")
    source = mask_source(key, x, Switch.of(rate, deterministic), axis_name, shared=bool(shared))
    if source is None:
        return x, all_kept(x, shared, working_dtype(x.dtype))
    return _gaussian_dropout(source, x, shared)
