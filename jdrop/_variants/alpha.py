"""Alpha dropout, for self-normalising networks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._core.numerics import nan_unless_valid, working_dtype
from jdrop._core.switch import Switch
from jdrop._dropout.apply import masked_multiply, unpack_for
from jdrop._dropout.source import MaskSource, all_kept, mask_source

# SELU tends to minus this for very negative input.
_SATURATION = 1.7580993408473766


@jax.jit(static_argnames=("shared", "forward_mode"))
def _alpha_dropout(
    source: MaskSource, x: Array, shared: tuple[int, ...], forward_mode: bool
) -> tuple[Array, Array]:
    mask = source.mask(x, shared)
    rate = lax.stop_gradient(jnp.asarray(source.active_rate, working_dtype(x.dtype)))
    variance = nan_unless_valid(rate, (1 - rate) * (1 + rate * _SATURATION**2))
    scale = jnp.where(rate == 1, 0, 1 / jnp.sqrt(jnp.where(rate == 1, 1, variance)))
    # Measured from the saturation, a dropped element is 0. Rate 0 must not round anything.
    shift = jnp.where(rate == 0, 0, jnp.asarray(_SATURATION, rate.dtype))
    y = masked_multiply(mask, x.astype(rate.dtype) + shift, scale, forward_mode)
    return (y + scale * shift * (rate - 1)).astype(x.dtype), unpack_for(mask, x)


def alpha_dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    broadcast_dims: Sequence[int] = (),
    deterministic: ArrayLike = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """Dropout for SELU networks: input of mean 0 and variance 1 keeps both.

    Dropped elements take SELU's lower limit, and then all are scaled and shifted.
    A rate of 1 gives zeros. Half precision is computed in float32 and rounded once.

    Args:
        key: As in `dropout`.
        x: Real floating-point data.
        rate: The probability of dropping. It may be traced.
        broadcast_dims: Axes along which one decision is shared. Name the spatial
            axes to drop whole channels.
        deterministic: As in `dropout`.
        axis_name: As in `dropout`.
        forward_mode: As in `dropout`.

    Returns:
        `(y, mask)`, with the mask that `dropout` draws.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (100_000,))
        >>> y, mask = jdrop.alpha_dropout(jax.random.key(1), x, 0.2)
        >>> round(float(y.var()), 1)
        1.0

    Reference:
        Klambauer et al., "Self-normalizing neural networks", 2017.
    """
    key, x = checks.key(key), checks.data(x, real=True)
    shared = checks.axes(broadcast_dims, x.ndim, "broadcast_dims")
    source = mask_source(key, x, Switch.of(rate, deterministic), axis_name, shared=bool(shared))
    if source is None:
        return x, all_kept(x, shared)
    return _alpha_dropout(source, x, shared, forward_mode)
