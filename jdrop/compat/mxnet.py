"""MXNet's `Dropout` and `SoftmaxOutput`."""

from collections.abc import Sequence
from typing import Literal

import jax
from jax import Array
from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.apply import kept_scale
from jdrop._dropout.dropout import draw_and_apply
from jdrop._dropout.source import MaskSource, all_kept, mask_source
from jdrop.compat._mxnet_softmax import softmax_loss, softmax_output

__all__ = ["dropout", "softmax_loss", "softmax_output"]


@jax.jit(static_argnames=("shared", "forward_mode"))
def _with_scaled_mask(
    source: MaskSource, data: Array, shared: tuple[int, ...], forward_mode: bool
) -> tuple[Array, Array]:
    out, keep = draw_and_apply(source, data, shared, "train", forward_mode)
    scale = kept_scale(source.active_rate, data.dtype)
    return out, (keep.astype(scale.dtype) * scale).astype(data.dtype)


def dropout(
    key: ArrayLike | None,
    data: ArrayLike,
    p: ArrayLike = 0.5,
    *,
    mode: Literal["training", "always"] = "training",
    axes: Sequence[int] = (),
    training: ArrayLike = True,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """MXNet's `Dropout`: `jdrop.dropout` with a scaled mask.

    Args:
        key: One PRNG key. It may be `None` where nothing is drawn.
        data: Floating-point data.
        p: The probability of dropping. It may be traced.
        mode: `"always"` drops in inference too.
        axes: The axes along which one decision is shared.
        training: MXNet's autograd train mode. It may be traced.
        axis_name: As in `jdrop.dropout`.
        forward_mode: As in `jdrop.dropout`.

    Returns:
        `(out, mask)`. The mask has the data's dtype and size 1 along `axes`. It is
        `1 / (1 - p)` where kept and 0 elsewhere, or all ones when nothing is dropped.

    Example:
        >>> from jdrop.compat import mxnet
        >>> out, mask = mxnet.dropout(jax.random.key(0), jnp.full((4, 6), 3.0), axes=[1])
        >>> mask.shape, bool((out == 3 * mask).all())
        ((4, 1), True)
    """
    key, data, p = checks.key(key), checks.data(data, "data"), checks.rate(p, "p")
    shared = checks.axes(axes, data.ndim, "axes")
    checks.choice("mode", mode, ("training", "always"))
    inference = checks.flag(training, "training") ^ True
    deterministic = False if mode == "always" else inference
    source = mask_source(key, data, Switch.of(p, deterministic), axis_name, shared=bool(shared))
    if source is None:
        return data, all_kept(data, shared, data.dtype)
    return _with_scaled_mask(source, data, shared, forward_mode)
