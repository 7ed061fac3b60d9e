"""The arguments of MXNet's `SoftmaxOutput`: its views of the data, and its labels' shapes."""

import math
from typing import Literal, NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._core.checks import Rate
from jdrop._softmax.loss import number, real_array

Normalization = Literal["null", "batch", "valid"]
Shape = tuple[int, ...]


class Options(NamedTuple):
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


class Inputs(NamedTuple):
    """What may be traced, besides the data. None of it gets a gradient."""

    label: Array | None
    grad_scale: float | Array
    smooth_alpha: Rate | None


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


def check(
    data: ArrayLike,
    label: ArrayLike | None,
    grad_scale: ArrayLike,
    ignore_label: float,
    use_ignore: bool,
    multi_output: bool,
    preserve_shape: bool,
    normalization: Normalization,
    smooth_alpha: ArrayLike,
) -> tuple[Array, Inputs, Options]:
    """The arguments that both operators take, in normal form."""
    data = checks.data(data, "data", real=True)
    multi_output = checks.static_flag(multi_output, "multi_output")
    view, axis, shapes = _view(
        data.shape, multi_output, checks.static_flag(preserve_shape, "preserve_shape")
    )
    if view[axis] == 0:
        raise ValueError(f"data needs at least one class, got shape {data.shape}.")
    checks.choice("normalization", normalization, ("null", "batch", "valid"))
    ignored = number(ignore_label, "ignore_label")
    if not isinstance(ignored, float) or not abs(ignored) < 2**31:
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
        label = real_array(label, "label")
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
    inputs = Inputs(label, number(grad_scale, "grad_scale"), alpha if smooths else None)
    use_ignore = checks.static_flag(use_ignore, "use_ignore")
    positions = math.prod(view[axis + 1 :])
    options = Options(view, axis, int(ignored), use_ignore, normalization, positions, no_gradient)
    return data, inputs, options
