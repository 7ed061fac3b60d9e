"""Dropout: draw a mask, then apply it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdrop import _checks, _sharding
from jdrop._apply import Mask, Scaling, apply, evaluate, unpack_for
from jdrop._checks import Rate
from jdrop._draw import draw
from jdrop._sharding import AxisName


class Chance(NamedTuple):
    """The checked arguments that decide a mask. A jitted function takes them as one."""

    key: Array | None
    """This shard's key, or `None` where a static rate of 1 drops everything."""
    rate: Rate
    deterministic: Array | None
    """The flag if it is traced, or `None` for a static False."""

    @property
    def active_rate(self) -> Rate:
        """The rate, or 0 where a traced flag turns dropout off."""
        if self.deterministic is None:
            return self.rate
        return jnp.where(self.deterministic, 0, self.rate)

    def mask(self, x: Array, shared: Sequence[int] = ()) -> Mask:
        """Draws the mask for `x`, with one decision for all of the `shared` axes."""
        shape = mask_shape(x, shared)
        if self.key is None:
            return jnp.full(shape, self.active_rate == 0)
        return draw(self.key, self.active_rate, shape, _sharding.explicit(x, shape))


def check_chance(
    key: Array | None,
    data: Any,
    rate: Any,
    deterministic: Any,
    axis_name: AxisName,
    *,
    shared: bool,
) -> Chance | None:
    """Checks what every dropout takes but key and data. Gives `None` if it is statically off."""
    rate, deterministic = _checks.rate(rate), _checks.flag(deterministic)
    if _checks.is_off(rate, deterministic):
        return None
    if _checks.is_certain(rate):
        key = None
    else:
        key = _sharding.shard_key(_checks.required(key), axis_name, data, shared=shared)
    return Chance(key, rate, None if deterministic is False else jnp.asarray(deterministic))


def mask_shape(x: Array, shared: Sequence[int]) -> tuple[int, ...]:
    """The shape of `x`, with size 1 along the `shared` axes."""
    return tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))


@jax.jit(static_argnames=("shared", "dtype"))
def all_kept(x: Array, shared: tuple[int, ...] = (), dtype: Any = bool) -> Array:
    """The mask of a call that drops nothing."""
    shape = mask_shape(x, shared)
    return jnp.ones(shape, dtype, out_sharding=_sharding.explicit(x, shape))


@jax.jit(static_argnames=("shared", "scaling", "forward_mode"))
def _dropout(
    chance: Chance, x: Array, shared: tuple[int, ...], scaling: Scaling, forward_mode: bool
) -> tuple[Array, Array]:
    mask = chance.mask(x, shared)
    y = apply(mask, x, chance.rate, chance.deterministic, scaling, forward_mode)
    return y, unpack_for(mask, x)


def dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    broadcast_dims: Sequence[int] = (),
    deterministic: ArrayLike = False,
    scaling: Scaling = "train",
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """Sets each element of `x` to zero with probability `rate`, and scales the rest.

    The gradient goes through the same mask, saved at one bit an element. Half
    precision is scaled in float32 and rounded once.

    Args:
        key: One typed or legacy PRNG key. It may be `None` if `deterministic` is a
            static True, or the rate is a static 0 or 1.
        x: Floating-point or complex data.
        rate: The probability of dropping. It may be traced, and gets no gradient.
            Outside [0, 1], a static rate raises and a traced one gives NaN.
        broadcast_dims: Axes along which one decision is shared.
        deterministic: Keep everything, as in evaluation. It may be traced.
        scaling: `"train"` divides kept values by `1 - rate`. `"inference"` leaves them,
            and multiplies by `1 - rate` when deterministic.
        axis_name: The mapped axes along which masks differ; `()` leaves it to the key.
            The default is the `shard_map` axes along which `x` varies and the key does not.
        forward_mode: Use ordinary autodiff in place of `jax.custom_vjp`, so that
            `jax.jvp` works. The values are the same.

    Returns:
        `(y, mask)`. The mask is bool, True where kept, and of size 1 along
        `broadcast_dims`. Under `jit` it costs nothing if unused.

    Example:
        >>> y, mask = jdrop.dropout(jax.random.key(0), jnp.ones(6), 0.5)
        >>> bool((y == 2 * mask).all())
        True

    Reference:
        Srivastava et al., "Dropout: a simple way to prevent neural networks from
        overfitting", 2014.
    """
    key, x = _checks.key(key), _checks.data(x)
    shared = _checks.axes(broadcast_dims, x.ndim, "broadcast_dims")
    _checks.choice("scaling", scaling, ("train", "inference"))
    chance = check_chance(key, x, rate, deterministic, axis_name, shared=bool(shared))
    if chance is not None:
        return _dropout(chance, x, shared, scaling, forward_mode)
    return evaluate(x, rate, scaling, forward_mode), all_kept(x, shared)
