"""MXNet's `SoftmaxOutput`: its target, and its gradient that ignores the incoming one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from jdrop._core import checks, meshes
from jdrop._core.numerics import nan_unless_valid, working_dtype
from jdrop._softmax import cross_entropy
from jdrop._softmax.classes import Classes
from jdrop._softmax.cross_entropy import Normalizer, Target, align
from jdrop.compat._mxnet_softmax_arguments import Inputs, Normalization, Options, check

# The probabilities, and what the target is made from.
_Saved = tuple[Array, Inputs]


def _target(x: Array, inputs: Inputs, options: Options, dense: bool) -> tuple[Target, Array]:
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
    divisors = {"null": options.positions, "batch": label.size, "valid": valid.sum()}
    weight /= jnp.maximum(jnp.asarray(divisors[options.normalization], dtype), 1)

    peak, floor, missing = jnp.ones((), dtype), None, jnp.zeros((), dtype)
    if alpha is not None:
        alpha = jnp.asarray(alpha, dtype)
        if classes == 1:
            floor, missing = jnp.zeros((), dtype), alpha
        else:
            floor = alpha / jnp.asarray(classes - 1, dtype)
        peak = nan_unless_valid(alpha, 1 - alpha - floor)
    # A label out of range matches no class, so its row loses the peak.
    lost = peak * ((label < 0) | (label >= classes)).astype(dtype)
    counted = valid if options.use_ignore else None
    return Target(label, peak - lost, floor, counted=counted, missing=missing + lost), weight


def _is_dense(data: Array, inputs: Inputs) -> bool:
    return inputs.label is not None and inputs.label.shape == data.shape


def _probs(data: Array, options: Options) -> Array:
    probs, _ = cross_entropy.softmax(data.reshape(options.view), Classes(options.axis))
    return probs.reshape(data.shape)


def _gradient(probs: Array, inputs: Inputs, options: Options) -> Array:
    viewed = probs.reshape(options.view)
    target, weight = _target(viewed, inputs, options, _is_dense(probs, inputs))
    none_needed = Normalizer(top=jnp.zeros_like(weight), total=jnp.ones_like(weight))
    gradient = cross_entropy.gradient(viewed, target, none_needed, weight, Classes(options.axis))
    return gradient.reshape(probs.shape)


def _layer(data: Array, inputs: Inputs, options: Options, out_grad: bool) -> Array:
    return _probs(data, options).astype(data.dtype)


def _forward(
    data: CustomVJPPrimal, inputs: Inputs, options: Options, out_grad: bool
) -> tuple[Array, _Saved]:
    probs = _probs(data.value, options)
    return probs.astype(data.value.dtype), (probs, custom_vjp_primal_tree_values(inputs))


def _backward(
    options: Options, out_grad: bool, saved: _Saved, cotangent: Array | SymbolicZero
) -> tuple[Array | None, None]:
    if isinstance(cotangent, SymbolicZero):  # The output is only logged, so it must not train.
        return None, None
    probs, inputs = saved
    gradient = _gradient(probs, inputs, options)
    if out_grad:
        gradient *= cotangent.astype(gradient.dtype)
    return gradient.astype(cotangent.dtype), None


def _tangent(
    options: Options, out_grad: bool, primals: tuple[Array, Inputs], tangents: tuple[Array, Inputs]
) -> tuple[Array, Array]:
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
    data: Array, inputs: Inputs, options: Options, out_grad: bool, forward_mode: bool
) -> Array:
    layer = _layer_with_jvp if forward_mode else _layer_with_vjp
    return layer(meshes.vary_like(data, inputs), inputs, options, out_grad)


@jax.jit(static_argnames=("options", "forward_mode"))
def _softmax_loss(data: Array, inputs: Inputs, options: Options, forward_mode: bool) -> Array:
    x = data.reshape(options.view)
    target, weight = _target(x, inputs, options, _is_dense(data, inputs))
    _, losses = cross_entropy.softmax_and_losses(x, target, Classes(options.axis), forward_mode)
    return (weight * losses).sum()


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
    checked = check(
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
    checked = check(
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
