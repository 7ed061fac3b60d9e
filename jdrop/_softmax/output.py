"""Softmax and cross-entropy as one operation."""

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._softmax import cross_entropy
from jdrop._softmax.classes import Classes
from jdrop._softmax.loss import Loss, Options, Reduction

_probs = jax.jit(cross_entropy.softmax_alone, static_argnames=("classes", "forward_mode"))


@jax.jit(static_argnames=("classes", "forward_mode"))
def _probs_and_loss(
    logits: Array, labels: Array, loss: Loss, classes: Classes, forward_mode: bool
) -> tuple[Array, Array]:
    labels = cross_entropy.align(labels, logits, classes.axis)
    target = loss.target(labels, logits, classes)
    probs, losses = cross_entropy.softmax_and_losses(logits, target, classes, forward_mode)
    if loss.reduction == "none":
        return probs, losses.squeeze(classes.axis)
    share = loss.row_share(labels, classes, losses.dtype)
    return probs, lax.psum((share * losses).sum(), loss.mapped)


def softmax_output(
    logits: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    axis: int = -1,
    ignore_label: int | None = None,
    smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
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
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each row's loss, as t5x does.
            It may be traced, and gets no gradient.
        class_weights: One weight a class, which multiplies the smoothed labels, as
            PyTorch's `weight` does. With class indices, a row counts as its label's weight
            in the mean and in `z_loss`. They get no gradient.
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
    if logits.shape[axis] == 0:
        raise ValueError(f"logits need a class along axis {axis}, got shape {logits.shape}.")
    options = Options.of(ignore_label, smoothing, z_loss, class_weights, reduction, axis_name)
    forward_mode = checks.static_flag(forward_mode, "forward_mode")
    if labels is None:
        options.check_no_loss()
        return _probs(logits, Classes(axis), forward_mode), None
    advice = f"Check that axis={axis} holds the classes."
    labels, loss = options.for_labels(labels, logits.shape, axis, advice)
    return _probs_and_loss(logits, labels, loss, Classes(axis), forward_mode)
