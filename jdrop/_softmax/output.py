"""Softmax and cross-entropy as one operation."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop._core import checks, meshes
from jdrop._core.checks import Rate
from jdrop._core.meshes import Axes, AxisName
from jdrop._core.numerics import nan_unless_valid, working_dtype
from jdrop._softmax.cross_entropy import Target, align, softmax_and_losses

Reduction = Literal["mean", "sum", "none"]


def _target(
    logits: Array, labels: Array, smoothing: Rate | None, axis: int, ignore_label: int | None
) -> Target:
    target = Target(align(labels, logits, axis))
    if ignore_label is not None:
        target = target._replace(counted=target.labels != ignore_label)
    if smoothing is None:
        return target
    share = lax.stop_gradient(jnp.asarray(smoothing, working_dtype(logits.dtype)))
    peak, floor = nan_unless_valid(share, 1 - share), share / logits.shape[axis]
    if target.is_dense:
        return Target(peak * target.labels + floor)
    return target._replace(peak=peak, floor=floor)


@jax.jit(static_argnames=("axis", "ignore_label", "reduction", "mapped", "forward_mode"))
def _softmax_output(
    logits: Array,
    labels: Array | None,
    smoothing: Rate | None,
    axis: int,
    ignore_label: int | None,
    reduction: Reduction,
    mapped: Axes,
    forward_mode: bool,
) -> tuple[Array, Array | None]:
    if labels is None:
        return softmax_and_losses(logits, None, axis, forward_mode)
    target = _target(logits, labels, smoothing, axis, ignore_label)
    probs, losses = softmax_and_losses(logits, target, axis, forward_mode)
    if not target.is_dense:
        stray = (target.labels < 0) | (target.labels >= logits.shape[axis])
        stray = stray if target.counted is None else stray & target.counted
        # A product, so that the row's gradient is NaN as well.
        losses *= jnp.where(stray, np.nan, jnp.ones_like(losses))
    if reduction == "none":
        return probs, losses.squeeze(axis)
    loss = lax.psum(losses.sum(), mapped)
    if reduction == "sum":
        return probs, loss
    count = losses.size if target.counted is None else target.counted.sum()
    return probs, loss / jnp.maximum(lax.psum(jnp.asarray(count, loss.dtype), mapped), 1)


def _check_labels(value: ArrayLike, logits: Array, axis: int) -> Array:
    labels = checks.array(value, "labels")
    rows = logits.shape[:axis] + logits.shape[axis + 1 :]
    if labels.shape not in (rows, logits.shape):
        raise ValueError(
            f"labels must have shape {rows} for class indices, or {logits.shape} for "
            f"probabilities; got shape {labels.shape}. Check that axis={axis} holds the classes."
        )
    if labels.shape == rows and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"labels of shape {rows} are class indices and must be integers, got dtype "
            f"{labels.dtype}. Use labels.astype(int)."
        )
    if jnp.iscomplexobj(labels):
        raise TypeError(f"labels must be real, got dtype {labels.dtype}. Use labels.real.")
    return labels


def _refuse(reason: str, **given: bool) -> None:
    """Raises for any option that was given and cannot apply."""
    for name, is_given in given.items():
        if is_given:
            raise ValueError(f"{name} cannot apply {reason}. Leave {name} at its default.")


def softmax_output(
    logits: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    axis: int = -1,
    ignore_label: int | None = None,
    smoothing: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array | None]:
    """Computes the softmax of `logits` and its cross-entropy with `labels`.

    The gradient is the true derivative of both outputs, and an unused output costs
    nothing under `jit`. Huge logits and classes masked with -inf stay exact. Half
    precision is computed in float32. An option that cannot apply raises.

    Args:
        logits: Real floating-point scores. Under `jit`, any axis may be sharded.
        labels: Integer classes, in the logits' shape without `axis`; or probabilities,
            in the logits' shape, which get a gradient too. A class that is out of range
            and not ignored gives a NaN loss and gradient.
        axis: The class axis.
        ignore_label: A class index whose rows have no loss and no gradient.
        smoothing: The share of each label to spread evenly over all classes, as in
            `optax.smooth_labels`. That includes classes masked with -inf, which make the
            loss infinite. It may be traced, and gets no gradient.
        reduction: `"mean"` over the labels not ignored (0 if there are none), `"sum"`,
            or `"none"` for one loss a label.
        axis_name: Mapped batch axes over which to reduce as well. Gradients follow
            `jax.lax.psum`: if you take them inside `pmap`, `vmap` or a `shard_map` with
            `check_vma=False`, average the parameters' with `jax.lax.pmean` as usual.
        forward_mode: Use ordinary autodiff in place of `jax.custom_vjp`, so that
            `jax.jvp` works. The values are the same.

    Returns:
        `(probs, loss)`. `probs` has the shape and dtype of `logits`. `loss` is float32
        at least, or `None` without labels.

    Example:
        >>> probs, loss = jdrop.softmax_output(jnp.zeros((2, 4)), [3, -1], ignore_label=-1)
        >>> print(probs[0], f"{loss:.3f}")
        [0.25 0.25 0.25 0.25] 1.386
    """
    logits = checks.data(logits, "logits", real=True)
    axis = checks.axis(axis, logits.ndim)
    if not logits.shape[axis]:
        raise ValueError(f"logits need a class along axis {axis}, got shape {logits.shape}.")
    checks.choice("reduction", reduction, ("mean", "sum", "none"))
    share = checks.rate(smoothing, "smoothing")
    smooths, ignores = not checks.is_static_zero(share), ignore_label is not None
    if ignores:
        ignore_label = checks.integer(ignore_label, "ignore_label")
    mapped = meshes.bound_axes(axis_name)
    if labels is None:
        _refuse(
            "without labels",
            ignore_label=ignores,
            smoothing=smooths,
            reduction=reduction != "mean",
            axis_name=bool(mapped),
        )
    else:
        labels = _check_labels(labels, logits, axis)
        if labels.shape == logits.shape:
            _refuse("to labels that are probabilities", ignore_label=ignores)
        if reduction == "none":
            _refuse("with reduction='none'", axis_name=bool(mapped))
    return _softmax_output(
        logits,
        labels,
        share if smooths else None,
        axis,
        ignore_label,
        reduction,
        mapped,
        forward_mode,
    )
