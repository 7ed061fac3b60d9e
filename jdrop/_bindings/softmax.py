"""What NNX's and Linen's softmax modules share. It imports no Flax."""

from typing import Protocol

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdrop._core.meshes import AxisName
from jdrop._softmax import linear
from jdrop._softmax.loss import Options, Reduction, real_array
from jdrop._softmax.output import softmax_output
from jdrop._softmax.projection import Projection


class LossLayer(Protocol):
    """A module that holds the options of a loss."""

    ignore_label: int | None
    smoothing: ArrayLike
    z_loss: ArrayLike
    class_weights: ArrayLike | None
    reduction: Reduction
    axis_name: AxisName
    forward_mode: bool


class OutputLayer(LossLayer, Protocol):
    """A `SoftmaxOutput`."""

    axis: int


class LinearLayer(LossLayer, Protocol):
    """A `LinearSoftmaxLoss`."""

    dtype: DTypeLike | None
    precision: lax.PrecisionLike
    soft_cap: float | None
    class_axis_name: AxisName


def options_of(layer: LossLayer) -> Options:
    """A layer's options, checked."""
    return Options.of(
        layer.ignore_label,
        layer.smoothing,
        layer.z_loss,
        layer.class_weights,
        layer.reduction,
        layer.axis_name,
    )


def output(
    layer: OutputLayer, logits: ArrayLike, labels: ArrayLike | None
) -> tuple[Array, Array | None]:
    """A `SoftmaxOutput`'s call. One layer serves training and prediction, which has no loss."""
    options = {} if labels is None else options_of(layer)._asdict()
    return softmax_output(
        logits, labels, axis=layer.axis, forward_mode=layer.forward_mode, **options
    )


def _in_dtype(
    layer: LinearLayer, inputs: ArrayLike, kernel: Array, bias: Array | None
) -> tuple[Array, Array, Array | None]:
    """The operands in the layer's dtype, or else in the widest of theirs, as Flax has them."""
    inputs = real_array(inputs, "inputs")
    dtype = layer.dtype or linear.widest_dtype(inputs, kernel, bias)
    return inputs.astype(dtype), kernel.astype(dtype), None if bias is None else bias.astype(dtype)


def linear_loss(
    layer: LinearLayer, inputs: ArrayLike, kernel: Array, bias: Array | None, labels: ArrayLike
) -> Array:
    """A `LinearSoftmaxLoss`'s call."""
    inputs, kernel, bias = _in_dtype(layer, inputs, kernel, bias)
    return linear.linear_softmax_loss(
        inputs,
        kernel,
        labels,
        bias=bias,
        soft_cap=layer.soft_cap,
        precision=layer.precision,
        class_axis_name=layer.class_axis_name,
        forward_mode=layer.forward_mode,
        **options_of(layer)._asdict(),
    )


def logits(layer: LinearLayer, inputs: ArrayLike, kernel: Array, bias: Array | None) -> Array:
    """The logits that a `LinearSoftmaxLoss`'s loss is of."""
    inputs, kernel, bias = _in_dtype(layer, inputs, kernel, bias)
    linear.check_shapes(inputs, kernel)
    return Projection(layer.soft_cap, layer.precision).logits(inputs, kernel, bias)
