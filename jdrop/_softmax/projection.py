"""The projection and its loss, a chunk of rows at a time, so that the logits are never whole.

A mean or a sum takes its gradients in the forward pass, while a chunk's logits are at hand:
three matrix products in all. A loss for each row cannot know yet how the rows will be weighted,
so its backward pass computes the logits again, which makes four.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jdrop import _xla
from jdrop._core import meshes
from jdrop._core.meshes import Axes
from jdrop._core.numerics import working_dtype
from jdrop._softmax import cross_entropy
from jdrop._softmax.chunks import Chunk, as_runs, for_each_chunk
from jdrop._softmax.classes import Classes
from jdrop._softmax.cross_entropy import Normalizer
from jdrop._softmax.loss import Loss
from jdrop._xla import softmax as workarounds

# Gradients, by the name of their operand. Only those that the caller wants are there.
_Gradients = dict[str, Array]


class Operands(NamedTuple):
    """The arrays. In this file `inputs` and `labels` have the axes `(run, row, ...)`."""

    inputs: Array
    kernel: Array
    bias: Array | None
    labels: Array


class Projection(NamedTuple):
    """How logits are made, and which mapped axes split the classes."""

    soft_cap: float | None
    precision: lax.PrecisionLike
    split: Axes = ()

    @property
    def classes(self) -> Classes:
        """The classes of a chunk's logits."""
        return Classes(1, self.split)

    def contract(self, left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
        """A matrix product that accumulates in float32 at least."""
        axes = (((left_axis,), (right_axis,)), ((), ()))
        return lax.dot_general(left, right, axes, self.precision, working_dtype(left.dtype))

    def logits(self, inputs: Array, kernel: Array, bias: Array | None) -> Array:
        logits = self.contract(inputs, kernel, inputs.ndim - 1, 0)
        if bias is not None:
            logits += lax.broadcast_to_rank(bias.astype(logits.dtype), logits.ndim)
        return logits if self.soft_cap is None else self.soft_cap * jnp.tanh(logits / self.soft_cap)


def _for_each_row(operands: Operands) -> Array:
    """Room for one number a row."""
    return jnp.zeros((*operands.inputs.shape[:2], 1), working_dtype(operands.inputs.dtype))


def _read(operands: Operands, loss: Loss, chunk: Chunk) -> tuple[Array, Array]:
    """A chunk's inputs and labels. An ignored row is cleared, since it may hold NaN."""
    inputs, labels = chunk.read(operands.inputs), chunk.read(operands.labels)
    counted = loss.counted(labels)
    return (inputs if counted is None else jnp.where(counted, inputs, 0)), labels


def _losses(operands: Operands, loss: Loss, projection: Projection) -> tuple[Array, Normalizer]:
    """Each row's loss and normalizer."""
    classes = projection.classes

    def step(results: tuple[Array, Normalizer], chunk: Chunk) -> tuple[Array, Normalizer]:
        @jax.checkpoint  # Ordinary autodiff would otherwise save every chunk's logits.
        def compute(inputs: Array, labels: Array) -> tuple[Array, Normalizer]:
            logits = projection.logits(inputs, operands.kernel, operands.bias)
            _, normalizer = cross_entropy.softmax(logits, classes)
            target = loss.target(labels, logits, classes)
            return cross_entropy.losses(logits, target, normalizer, classes), normalizer

        return jax.tree.map(chunk.write, results, compute(*_read(operands, loss, chunk)))

    empty = _for_each_row(operands)
    return for_each_chunk(
        operands.inputs, operands.kernel.shape[1], operands, step, (empty, Normalizer(empty, empty))
    )


def _losses_and_gradients(
    operands: Operands,
    loss: Loss,
    projection: Projection,
    wanted: list[str],
    weights: Array,
    known: Normalizer | None = None,
) -> tuple[Array, _Gradients]:
    """Each row's loss, and the gradients of `sum(weights * losses)`."""
    classes, kernel = projection.classes, operands.kernel

    def step(results: tuple[Array, _Gradients], chunk: Chunk) -> tuple[Array, _Gradients]:
        inputs, labels = _read(operands, loss, chunk)
        logits = projection.logits(inputs, kernel, operands.bias)
        target = loss.target(labels, logits, classes)
        if known is None:
            _, normalizer = cross_entropy.softmax(logits, classes)
        else:
            normalizer = jax.tree.map(chunk.read, known)
        losses = cross_entropy.losses(logits, target, normalizer, classes)

        weight = chunk.read(weights) if weights.ndim else weights
        weight = jnp.where(chunk.is_own(operands.inputs.shape[0]), weight, 0)
        exps = jnp.exp(cross_entropy.shifted(logits, normalizer))
        of_logits = cross_entropy.gradient(exps, target, normalizer, weight, classes)
        if projection.soft_cap is not None:
            of_logits *= 1 - jnp.square(logits / projection.soft_cap)
        rounded = of_logits.astype(kernel.dtype)

        of = dict(results[1])
        if "inputs" in of:
            of["inputs"] = chunk.write(of["inputs"], projection.contract(rounded, kernel, 1, 1))
        if "kernel" in of:
            of["kernel"] = workarounds.add_product_in_slabs(
                of["kernel"], inputs, rounded, projection.contract
            )
        if "bias" in of:
            of["bias"] += _xla.reduce("sum", of_logits, 0)[0]
        if "labels" in of:
            _, pull_back = jax.vjp(lambda t: loss.target(t, logits, classes).labels, labels)
            of_target = cross_entropy.target_gradient(logits, target, normalizer, weight)
            of["labels"] = chunk.write(of["labels"], *pull_back(of_target))
        return chunk.write(results[0], losses), of

    def start(name: str) -> Array:
        operand = getattr(operands, name)
        # Only the kernel's gradient is both summed over chunks and perhaps in half precision.
        return jnp.zeros(operand.shape, weights.dtype if name == "kernel" else operand.dtype)

    zeros = {name: start(name) for name in wanted}
    return for_each_chunk(
        operands.inputs, operands.kernel.shape[1], operands, step, (_for_each_row(operands), zeros)
    )


def _wanted(primals: Operands) -> list[str]:
    """The operands that a `custom_vjp` is asked to differentiate."""
    return [name for name, x in primals._asdict().items() if x is not None and x.perturbed]


def _own_part(x: Array, projection: Projection) -> Array:
    """This shard's part of a loss that all class shards know. The first takes it all.

    Each shard's gradient is a part too. The `psum` that joins the losses therefore hands every
    shard the whole cotangent, under `pmap`, `vmap` and either kind of `shard_map`.
    """
    return jnp.where(lax.axis_index(projection.split) == 0, x, 0) if projection.split else x


def _plain_rows(operands: Operands, loss: Loss, projection: Projection) -> Array:
    return _own_part(_losses(operands, loss, projection)[0], projection)


# The last item is a dict because only a pytree's structure can carry names between the passes.
_SavedForRows = tuple[Operands, Loss, Normalizer, dict[str, None]]


def _rows_forward(
    primals: Operands, loss: Loss, projection: Projection
) -> tuple[Array, _SavedForRows]:
    operands, loss = custom_vjp_primal_tree_values((primals, loss))
    losses, normalizer = _losses(operands, loss, projection)
    wanted = dict.fromkeys(_wanted(primals))
    return _own_part(losses, projection), (operands, loss, normalizer, wanted)


def _rows_backward(
    projection: Projection, saved: _SavedForRows, cotangent: Array | SymbolicZero
) -> tuple[Operands | None, None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    operands, loss, normalizer, wanted = saved
    _, of = _losses_and_gradients(operands, loss, projection, [*wanted], cotangent, normalizer)
    return _as_operands(of, operands.kernel.dtype), None


def _as_operands(gradients: _Gradients, dtype: np.dtype) -> Operands:
    """Cotangents for a `custom_vjp`, where the inputs and the kernel have `dtype`."""
    of = {
        name: x.astype(dtype) if name in ("inputs", "kernel") else x
        for name, x in gradients.items()
    }
    return Operands._make(of.get(name) for name in Operands._fields)


_rows = jax.custom_vjp(_plain_rows, nondiff_argnums=(2,))
_rows.defvjp(_rows_forward, _rows_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _total(
    operands: Operands, loss: Loss, share: Array, projection: Projection, dtype: np.dtype
) -> Array:
    return (share * _plain_rows(operands, loss, projection)).sum()


def _total_forward(
    primals: Operands, loss: Loss, share: Array, projection: Projection, dtype: np.dtype
) -> tuple[Array, _Gradients]:
    operands, loss, share = custom_vjp_primal_tree_values((primals, loss, share))
    losses, gradients = _losses_and_gradients(operands, loss, projection, _wanted(primals), share)
    return (share * _own_part(losses, projection)).sum(), gradients


def _total_backward(
    projection: Projection, dtype: np.dtype, gradients: _Gradients, cotangent: Array | SymbolicZero
) -> tuple[Operands | None, None, None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None
    scaled = {name: cotangent * of.astype(cotangent.dtype) for name, of in gradients.items()}
    return _as_operands(scaled, dtype), None, None


_total.defvjp(_total_forward, _total_backward, symbolic_zeros=True)


def chunked_loss(
    operands: Operands, loss: Loss, projection: Projection, forward_mode: bool
) -> Array:
    """The reduced loss, for operands with any batch axes and labels that are aligned."""
    batch, dtype = operands.inputs.shape[:-1], operands.kernel.dtype
    operands = operands._replace(
        inputs=as_runs(operands.inputs, operands), labels=as_runs(operands.labels, operands)
    )
    share = loss.row_share(operands.labels, Classes(2, projection.split), working_dtype(dtype))
    # Inside shard_map, this sums each gradient over the shards once, and not once a chunk.
    everything = operands, loss, [lax.axis_index(name) for name in projection.split]
    operands = jax.tree.map(lambda operand: meshes.vary_like(operand, everything), operands)

    row_losses = _plain_rows if forward_mode else _rows
    if loss.reduction == "none":
        return lax.psum(row_losses(operands, loss, projection), projection.split).reshape(batch)
    # A float16 gradient underflows unless it is scaled first, and only the cotangent has the scale.
    if forward_mode or jnp.finfo(dtype).maxexp < np.finfo(np.float32).maxexp:
        total = (share * row_losses(operands, loss, projection)).sum()
    else:
        total = _total(operands, loss, share, projection, dtype)
    return lax.psum(total, (*loss.mapped, *projection.split))
