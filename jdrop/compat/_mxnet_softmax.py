"""MXNet's `SoftmaxOutput`: its views of the data, its labels, and its gradient."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jdrop._core import checks, meshes
from jdrop._core.numerics import nan_unless_valid, working_dtype
from jdrop._softmax.cross_entropy import Target, align, softmax, softmax_and_losses

Normalization = Literal["null", "batch", "valid"]
Shape = tuple[int, ...]


class _Options(NamedTuple):
    """The static options, after checking."""

    view: Shape
    """The shape in which the classes lie along one axis."""
    axis: int
    ignore_label: int
    use_ignore: bool
    normalization: Normalization
    positions: int
    """The divisor of `normalization="null"`."""
    no_gradient: str | None
    """Why only the forward pass is possible, if so."""


class _Inputs(NamedTuple):
    """What may be traced, besides the data. None of it gets a gradient."""

    label: Array | None
    grad_scale: Any
    smooth_alpha: Any


def _view(shape: Shape, multi_output: bool, preserve_shape: bool) -> tuple[Shape, int, list[Shape]]:
    """The data's view, its class axis, and the shapes that class indices may have."""
    least = 2 if multi_output else 1
    if len(shape) < least:
        raise ValueError(
            f"data needs at least {least} axes with multi_output={multi_output}, got shape {shape}."
        )
    if multi_output:
        batch, _, *rest = shape
        return shape, 1, [(batch, *rest), (batch, 1, *rest), (batch, math.prod(rest))]
    if preserve_shape:
        return shape, len(shape) - 1, [shape[:-1]]
    return (shape[0], math.prod(shape[1:])), 1, [shape[:1], shape[:-1]]


def _number(value: Any, name: str) -> Any:
    is_array = isinstance(value, Array | np.ndarray | np.generic)
    if not (is_array or isinstance(value, int | float)) or np.ndim(value) or np.iscomplexobj(value):
        raise TypeError(f"{name} must be one real number, got {checks.describe(value)}.")
    return value if isinstance(value, Tracer) else float(value)


def _check(
    data: Any,
    label: Any,
    grad_scale: Any,
    ignore_label: Any,
    use_ignore: Any,
    multi_output: Any,
    preserve_shape: Any,
    normalization: Normalization,
    smooth_alpha: Any,
) -> tuple[Array, _Inputs, _Options]:
    data = checks.data(data, "data", real=True)
    multi_output = checks.static_flag(multi_output, "multi_output")
    view, axis, shapes = _view(
        data.shape, multi_output, checks.static_flag(preserve_shape, "preserve_shape")
    )
    if not view[axis]:
        raise ValueError(f"data needs at least one class, got shape {data.shape}.")
    checks.choice("normalization", normalization, ("null", "batch", "valid"))
    ignore_label = _number(ignore_label, "ignore_label")
    if isinstance(ignore_label, Tracer) or not abs(ignore_label) < 2**31:
        raise ValueError(
            f"ignore_label must be static and fit an int32, got {checks.describe(ignore_label)}."
        )
    alpha = checks.rate(smooth_alpha, "smooth_alpha")

    no_gradient = None
    if label is None:
        no_gradient = (
            "label is None, but MXNet's gradient needs one. Pass label, or use "
            "jdrop.softmax_output for the derivative of the softmax itself."
        )
    else:
        label = checks.array(label, "label")
        if jnp.iscomplexobj(label):
            raise TypeError(f"label must be real, got dtype {label.dtype}. Use label.real.")
        if label.shape not in (data.shape, *shapes):
            raise ValueError(
                f"label must have shape {' or '.join(map(str, dict.fromkeys(shapes)))} for class "
                f"indices, or {data.shape} for probabilities; got shape {label.shape}. Check "
                "multi_output and preserve_shape."
            )
        if label.shape != data.shape and label.size != math.prod(shapes[0]):
            no_gradient = (
                f"label has shape {label.shape}, but data of shape {data.shape} is flattened to "
                f"{view}. Pass label of shape {shapes[0]}, or set preserve_shape=True for a "
                "softmax over the last axis."
            )

    smooths = not (multi_output or checks.is_static_zero(alpha))
    inputs = _Inputs(label, _number(grad_scale, "grad_scale"), alpha if smooths else None)
    use_ignore = checks.static_flag(use_ignore, "use_ignore")
    positions = math.prod(view[axis + 1 :])
    options = _Options(
        view, axis, int(ignore_label), use_ignore, normalization, positions, no_gradient
    )
    return data, inputs, options


def _target(x: Array, inputs: _Inputs, options: _Options, dense: bool) -> tuple[Target, Array]:
    """The target for the viewed data `x`, and the weight of every row."""
    if options.no_gradient:
        raise ValueError(options.no_gradient)
    label, grad_scale, alpha = lax.stop_gradient(inputs)
    assert label is not None
    axis, classes, dtype = options.axis, x.shape[options.axis], working_dtype(x.dtype)
    weight = jnp.asarray(grad_scale, dtype)
    if dense:
        label = align(label.reshape(x.shape), x, axis)
        return Target(label, missing=1 - label.sum(axis, keepdims=True)), weight

    if jnp.issubdtype(label.dtype, jnp.floating):  # The cast truncates, and would make NaN class 0.
        label = jnp.where(jnp.isnan(label), np.iinfo(np.int32).min, label.astype(np.int32))
    label = align(label.reshape(x.shape[:axis] + x.shape[axis + 1 :]), x, axis)
    valid = label != options.ignore_label
    if options.normalization == "valid":
        weight /= jnp.maximum(valid.sum(), 1).astype(dtype)
    else:
        weight /= max(label.size if options.normalization == "batch" else options.positions, 1)

    peak, floor, missing = jnp.ones((), dtype), None, jnp.zeros((), dtype)
    if alpha is not None:
        alpha = jnp.asarray(alpha, dtype)
        floor, missing = (alpha / (classes - 1), missing) if classes > 1 else (missing, alpha)
        peak = nan_unless_valid(alpha, 1 - alpha - floor)
    # A label out of range matches no class, so its row loses the peak.
    lost = peak * ((label < 0) | (label >= classes)).astype(dtype)
    counted = valid if options.use_ignore else None
    return Target(label, peak - lost, floor, counted, missing + lost), weight


def _is_dense(data: Array, inputs: _Inputs) -> bool:
    return inputs.label is not None and inputs.label.shape == data.shape


def _probs(data: Array, options: _Options) -> Array:
    return softmax(data.reshape(options.view), options.axis)[0].reshape(data.shape)


def _gradient(probs: Array, inputs: _Inputs, options: _Options) -> Array:
    viewed = probs.reshape(options.view)
    target, weight = _target(viewed, inputs, options, _is_dense(probs, inputs))
    return target.gradient(viewed, 1.0, weight, options.axis).reshape(probs.shape)


def _layer(data: Array, inputs: _Inputs, options: _Options, out_grad: bool) -> Array:
    return _probs(data, options).astype(data.dtype)


def _forward(data: Any, inputs: Any, options: _Options, out_grad: bool) -> tuple[Array, Any]:
    probs = _probs(data.value, options)
    return probs.astype(data.value.dtype), (probs, jax.tree.map(lambda leaf: leaf.value, inputs))


def _backward(options: _Options, out_grad: bool, saved: Any, cotangent: Any) -> tuple[Any, None]:
    if isinstance(cotangent, SymbolicZero):  # The output is only logged, so it must not train.
        return None, None
    probs, inputs = saved
    gradient = _gradient(probs, inputs, options)
    if out_grad:
        gradient *= cotangent.astype(gradient.dtype)
    return gradient.astype(cotangent.dtype), None


def _tangent(options: _Options, out_grad: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    data, inputs = primals
    probs = _probs(data, options)
    tangent = _gradient(probs, inputs, options) * tangents[0].astype(probs.dtype)
    return probs.astype(data.dtype), tangent.astype(data.dtype)


_layer_with_vjp = jax.custom_vjp(_layer, nondiff_argnums=(2, 3))
_layer_with_vjp.defvjp(_forward, _backward, symbolic_zeros=True)
_layer_with_jvp = jax.custom_jvp(_layer, nondiff_argnums=(2, 3))
_layer_with_jvp.defjvp(_tangent)


@jax.jit(static_argnames=("options", "out_grad", "forward_mode"))
def _softmax_output(
    data: Array, inputs: _Inputs, options: _Options, out_grad: bool, forward_mode: bool
) -> Array:
    layer = _layer_with_jvp if forward_mode else _layer_with_vjp
    return layer(meshes.vary_like(data, inputs), inputs, options, out_grad)


@jax.jit(static_argnames=("options", "forward_mode"))
def _softmax_loss(data: Array, inputs: _Inputs, options: _Options, forward_mode: bool) -> Array:
    x = data.reshape(options.view)
    target, weight = _target(x, inputs, options, _is_dense(data, inputs))
    return weight * softmax_and_losses(x, target, options.axis, forward_mode)[1].sum()


def softmax_output(
    data: ArrayLike,
    label: ArrayLike | None = None,
    *,
    grad_scale: ArrayLike = 1.0,
    ignore_label: float = -1,
    use_ignore: bool = False,
    multi_output: bool = False,
    preserve_shape: bool = False,
    normalization: Normalization = "null",
    out_grad: bool = False,
    smooth_alpha: ArrayLike = 0.0,
    forward_mode: bool = False,
) -> Array:
    """MXNet's `SoftmaxOutput` loss layer: softmax forward, the loss's gradient backward.

    The backward pass gives `grad_scale * (probs - target) / divisor` and ignores the
    incoming gradient, so loss weights and loss scaling have no effect on it. Prefer
    `softmax_loss`, which has the same gradient and obeys them.

    Args:
        data: Real floating-point logits. With neither `multi_output` nor
            `preserve_shape`, all axes after the first are flattened into the classes.
        label: Class indices, truncated toward zero; one that is out of range matches
            no class. Or probabilities in the data's shape, for which MXNet skips
            ignoring, normalization and smoothing. Only the gradient needs it.
        grad_scale: The gradient's factor. It may be traced.
        ignore_label: The label that `use_ignore` and `normalization="valid"` leave out.
        use_ignore: Give no gradient where the label is `ignore_label`.
        multi_output: The classes lie along axis 1, with a label at each later position.
        preserve_shape: The classes lie along the last axis. `multi_output` overrides it.
        normalization: The divisor. `"null"`: the positions of `multi_output`, or else 1.
            `"batch"`: the number of labels. `"valid"`: those that are not `ignore_label`.
        out_grad: Multiply the gradient elementwise by the incoming one, as MXNet 1.4.1 does.
        smooth_alpha: The share of each label to spread over the other classes. It may be
            traced. As in MXNet, `multi_output` turns it off.
        forward_mode: Allow `jax.jvp`. It needs `out_grad=True`, since a gradient that
            ignores the incoming one has no forward form.

    Returns:
        The probabilities, with the shape and dtype of `data`.

    Example:
        >>> from jdrop.compat import mxnet
        >>> jax.grad(lambda x: mxnet.softmax_output(x, [1]).sum())(jnp.zeros((1, 2)))
        Array([[ 0.5, -0.5]], dtype=float32)
    """
    out_grad = checks.static_flag(out_grad, "out_grad")
    if forward_mode and not out_grad:
        raise ValueError(
            "forward_mode=True needs out_grad=True: a gradient that ignores the incoming one "
            "has no forward form. Use mxnet.softmax_loss(..., forward_mode=True)."
        )
    checked = _check(
        data,
        label,
        grad_scale,
        ignore_label,
        use_ignore,
        multi_output,
        preserve_shape,
        normalization,
        smooth_alpha,
    )
    return _softmax_output(*checked, out_grad, forward_mode)


def softmax_loss(
    data: ArrayLike,
    label: ArrayLike,
    *,
    grad_scale: ArrayLike = 1.0,
    ignore_label: float = -1,
    use_ignore: bool = False,
    multi_output: bool = False,
    preserve_shape: bool = False,
    normalization: Normalization = "null",
    smooth_alpha: ArrayLike = 0.0,
    forward_mode: bool = False,
) -> Array:
    """The scalar loss whose true gradient is the one that MXNet's `SoftmaxOutput` gives.

    It is `grad_scale / divisor` times the sum over rows of
    `logsumexp(data) - sum(target * data)`: the cross-entropy, wherever the target sums
    to 1. It can be weighted, scaled and logged like any loss.

    Args:
        data: As in `softmax_output`.
        label: As in `softmax_output`.
        grad_scale: As in `softmax_output`.
        ignore_label: As in `softmax_output`.
        use_ignore: As in `softmax_output`.
        multi_output: As in `softmax_output`.
        preserve_shape: As in `softmax_output`.
        normalization: As in `softmax_output`.
        smooth_alpha: As in `softmax_output`.
        forward_mode: As in `jdrop.softmax_output`.

    Returns:
        A scalar, float32 at least.

    Example:
        >>> from jdrop.compat import mxnet
        >>> print(f"{mxnet.softmax_loss(jnp.zeros((3, 2)), [0, 1, 1], normalization='batch'):.3f}")
        0.693
    """
    checked = _check(
        data,
        label,
        grad_scale,
        ignore_label,
        use_ignore,
        multi_output,
        preserve_shape,
        normalization,
        smooth_alpha,
    )
    return _softmax_loss(*checked, forward_mode)
