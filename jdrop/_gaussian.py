"""Gaussian dropout: multiplicative noise with the mean and variance of dropout's."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop import _checks, _sharding
from jdrop._apply import masked_multiply, nan_unless_valid, working_dtype
from jdrop._dropout import Chance, all_kept, check_chance, mask_shape
from jdrop._element_words import element_words
from jdrop._fusion import on_one_cpu, pin_floats
from jdrop._sharding import AxisName


def _normal(words: Array) -> Array:
    # Odd multiples of 2**-24: exact in float32, symmetric, and never 1, where erf_inv is infinite.
    odd = (lax.bitcast_convert_type(words, np.int32) >> 7) | 1
    noise = math.sqrt(2) * lax.erf_inv(odd.astype(np.float32) * 2.0**-24)
    # With several consumers, XLA on CPU would split erf_inv into six passes over memory.
    return on_one_cpu(16 * noise.size, lambda: pin_floats(noise), lambda: noise)


@jax.jit(static_argnames="shared")
def _gaussian_dropout(chance: Chance, x: Array, shared: tuple[int, ...]) -> tuple[Array, Array]:
    rate = lax.stop_gradient(jnp.asarray(chance.active_rate, working_dtype(x.dtype)))
    keeps_any = rate != 1
    multiplier = all_kept(x, shared, rate.dtype) * keeps_any.astype(rate.dtype)
    if chance.key is not None:
        shape = mask_shape(x, shared)
        noise = _normal(element_words(chance.key, shape, _sharding.explicit(x, shape)))
        variance = nan_unless_valid(rate, jnp.where(keeps_any, rate / (1 - rate), 0))
        multiplier += jnp.sqrt(variance) * noise.astype(rate.dtype)
    # There is no packed mask for a custom_vjp to save, so forward mode comes free.
    return masked_multiply(keeps_any, x, multiplier, forward_mode=True), multiplier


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
    key, x = _checks.key(key), _checks.data(x)
    shared = _checks.axes(broadcast_dims, x.ndim, "broadcast_dims")
    chance = check_chance(key, x, rate, deterministic, axis_name, shared=bool(shared))
    if chance is None:
        return x, all_kept(x, shared, working_dtype(x.dtype))
    return _gaussian_dropout(chance, x, shared)
