"""Dropout: draw a mask, then apply it."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.apply import Scaling, apply, evaluate, unpack_for
from jdrop._dropout.source import MaskSource, all_kept, mask_source


@jax.jit(static_argnames=("shared", "scaling", "forward_mode"))
def draw_and_apply(
    source: MaskSource, x: Array, shared: tuple[int, ...], scaling: Scaling, forward_mode: bool
) -> tuple[Array, Array]:
    """`dropout` on checked arguments."""
    mask = source.mask(x, shared)
    y = apply(mask, x, source.rate, source.deterministic, scaling, forward_mode)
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
    key, x = checks.key(key), checks.data(x)
    shared = checks.axes(broadcast_dims, x.ndim, "broadcast_dims")
    checks.choice("scaling", scaling, ("train", "inference"))
    source = mask_source(key, x, Switch.of(rate, deterministic), axis_name, shared=bool(shared))
    if source is not None:
        return draw_and_apply(source, x, shared, scaling, forward_mode)
    return evaluate(x, rate, scaling, forward_mode), all_kept(x, shared)
