"""A linear layer and its softmax cross-entropy as one operation."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jdrop._core import checks, meshes
from jdrop._core.meshes import Axes, AxisName
from jdrop._core.numerics import working_dtype
from jdrop._softmax.cross_entropy import as_target_labels
from jdrop._softmax.loss import Loss, Options, Reduction, check_one_a_class, number
from jdrop._softmax.projection import Operands, Projection, chunked_loss


def check_soft_cap(value: float | None) -> float | None:
    """A static, positive cap, or `None`."""
    if value is None:
        return None
    cap = number(value, "soft_cap")
    if not isinstance(cap, float) or not 0 < cap < math.inf:
        raise ValueError(
            f"soft_cap must be a static, positive number, got {checks.describe(value)}. "
            "Pass None for no cap."
        )
    return cap


def check_shapes(inputs: Array, kernel: Array) -> None:
    """Inputs and a kernel whose product has classes."""
    if kernel.ndim != 2 or inputs.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"inputs and kernel must have shapes (..., D) and (D, V), got {inputs.shape} and "
            f"{kernel.shape}. For tied embeddings, pass embedding.T as the kernel."
        )
    if kernel.shape[1] == 0:
        raise ValueError(f"logits need a class, got a kernel of shape {kernel.shape}.")


def widest_dtype(*operands: Array | None) -> np.dtype:
    """The dtype that a product is taken in, under strict promotion too."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(x.dtype for x in operands if x is not None))


def _mesh_axes(x: Array) -> list[Axes]:
    """The Explicit mesh axes that split each axis of `x`."""
    sharding = meshes.explicit(x)
    return [meshes.axis_names(entry) for entry in (sharding.spec if sharding else [None] * x.ndim)]


def _on_each_shard(
    mesh: AbstractMesh, operands: Operands, loss: Loss, projection: Projection, forward_mode: bool
) -> Array:
    """`chunked_loss` on an Explicit mesh, where each device loops over its own rows."""
    classes = _mesh_axes(operands.kernel)[1]
    # A mesh axis that splits both keeps the classes, so that the inputs move and not the kernel.
    given_rows = _mesh_axes(operands.inputs)[:-1]
    rows = [tuple(name for name in names if name not in classes) for names in given_rows]
    is_dense = jnp.issubdtype(operands.labels.dtype, jnp.floating)

    def spec(*axes: Axes) -> PartitionSpec:
        return PartitionSpec(*(names or None for names in axes))

    operand_specs = {
        "inputs": spec(*rows, ()),
        "kernel": spec((), classes),
        "bias": None if operands.bias is None else spec(classes),
        "labels": spec(*rows, classes if is_dense else ()),
    }
    loss_specs = jax.tree.map(lambda leaf: spec(classes) if jnp.ndim(leaf) else spec(), loss)
    specs = Operands._make(operand_specs.values()), loss_specs
    out_spec = spec(*rows) if loss.reduction == "none" else spec()
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    operands, loss = jax.sharding.reshard((operands, loss), shardings)
    used = set(sum(rows, classes))
    if not used:
        with jax.sharding.use_abstract_mesh(mesh):
            return chunked_loss(operands, loss, projection, forward_mode)

    def local(operands: Operands, loss: Loss) -> Array:
        loss = dataclasses.replace(loss, mapped=sum(rows, loss.mapped))
        split = projection._replace(split=projection.split + classes)
        return chunked_loss(operands, loss, split, forward_mode)

    # JAX 0.10 to 0.12 cannot save values for the backward pass of a shard_map inside another.
    body = jax.checkpoint(local) if mesh.manual_axes else local
    mapped = jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=out_spec, axis_names=used)
    result = mapped(operands, loss)
    return meshes.reshard(result, NamedSharding(mesh, spec(*given_rows)) if result.ndim else None)


@jax.jit(static_argnames=("projection", "forward_mode"))
def _linear_softmax_loss(
    operands: Operands, loss: Loss, projection: Projection, forward_mode: bool
) -> Array:
    inputs, kernel, bias, labels = operands
    dtype = widest_dtype(inputs, kernel)
    operands = Operands(
        inputs.astype(dtype),
        kernel.astype(dtype),
        None if bias is None else bias.astype(working_dtype(dtype)),
        as_target_labels(labels, inputs.ndim, -1, dtype),
    )
    for leaf in jax.tree.leaves((operands, loss)):
        if sharding := meshes.explicit(leaf):
            return _on_each_shard(
                sharding.mesh.abstract_mesh, operands, loss, projection, forward_mode
            )
    return chunked_loss(operands, loss, projection, forward_mode)


def linear_softmax_loss(
    inputs: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    soft_cap: float | None = None,
    ignore_label: int | None = None,
    smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    precision: lax.PrecisionLike = None,
    axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """Computes the loss of `softmax_output(inputs @ kernel + bias, labels)` in little memory.

    Only a few hundred rows' logits exist at a time, in both passes. The products take their
    operands in the wider dtype of `inputs` and `kernel`. Logits and sums are float32 at least.
    Under `jit`, the batch and the classes may be sharded.

    Args:
        inputs: Real floating-point features, of shape `(..., D)`.
        kernel: The weights, of shape `(D, V)`, as in Flax's `Dense`. For tied embeddings,
            pass `embedding.T`.
        labels: Integer classes of shape `(...)`, or probabilities of shape `(..., V)`, as
            in `softmax_output`.
        bias: One value a class, of shape `(V,)`. -inf masks a class.
        soft_cap: Replaces the logits by `soft_cap * tanh(logits / soft_cap)`, after the bias.
        ignore_label: As in `softmax_output`.
        smoothing: As in `softmax_output`.
        z_loss: As in `softmax_output`.
        class_weights: As in `softmax_output`.
        reduction: As in `softmax_output`. `"none"` takes a fourth matrix product, as
            float16 does.
        precision: The matrix products' precision, as in `jax.lax.dot_general`.
        axis_name: As in `softmax_output`.
        class_axis_name: Mapped axes that split the classes, as inside `shard_map`. Then
            `kernel`, `bias`, `class_weights` and probabilities hold this shard's classes,
            and integer labels count all of them.
        forward_mode: As in `softmax_output`.

    Returns:
        The loss, float32 at least.

    Example:
        >>> inputs, kernel = jnp.ones((2, 8)), jnp.zeros((8, 4))
        >>> print(f"{jdrop.linear_softmax_loss(inputs, kernel, [3, -1], ignore_label=-1):.3f}")
        1.386
    """
    inputs = checks.data(inputs, "inputs", real=True)
    kernel = checks.data(kernel, "kernel", real=True)
    check_shapes(inputs, kernel)
    if bias is not None:
        bias = checks.data(bias, "bias", real=True)
        check_one_a_class(bias, "bias", kernel.shape[1])
    options = Options.of(ignore_label, smoothing, z_loss, class_weights, reduction, axis_name)
    shape, advice = (*inputs.shape[:-1], kernel.shape[1]), "Give one label a row of inputs."
    labels, loss = options.for_labels(labels, shape, inputs.ndim - 1, advice)
    split = meshes.bound_axes(class_axis_name, "class_axis_name")
    if {*split} & {*loss.mapped}:
        raise ValueError(
            f"axis_name={axis_name!r} and class_axis_name={class_axis_name!r} share an axis. "
            "A mapped axis splits either the batch or the classes."
        )
    return _linear_softmax_loss(
        Operands(inputs, kernel, bias, labels),
        loss,
        Projection(check_soft_cap(soft_cap), precision, split),
        checks.static_flag(forward_mode, "forward_mode"),
    )
