"""The projection and its loss, a chunk of rows at a time, so that the logits are never whole.

A mean or a sum takes its gradients in the forward pass, while a chunk's logits are at hand:
three matrix products in all. A loss for each row cannot know yet how the rows will be weighted,
so its backward pass computes the logits again, which makes four.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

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
from jdrop._softmax.classes import Classes
from jdrop._softmax.cross_entropy import Normalizer
from jdrop._softmax.loss import Loss

# The most rows whose logits one device holds at once. Each chunk reads the kernel and rewrites its
# gradient, so larger chunks are faster and smaller ones take less memory.
CHUNK_ROWS = 512

# A chunk draws on at least this many evenly spaced runs of rows. If the compiler shards the
# batch, as it may without any type showing it, every device then has a part of every chunk.
_RUNS = 16

_Carry = TypeVar("_Carry")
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


class _Chunk(NamedTuple):
    """The same stretch of rows in every run."""

    start: Array
    size: int
    owned: Array
    """How many of its first rows are its own. The next chunk does the others again."""

    def read(self, x: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(x, self.start, self.size, 1, allow_negative_indices=False)
        return lax.collapse(rows, 0, 2)

    def write(self, x: Array, rows: Array) -> Array:
        rows = rows.astype(x.dtype).reshape(x.shape[0], self.size, x.shape[2])
        return lax.dynamic_update_slice_in_dim(x, rows, self.start, 1, allow_negative_indices=False)

    def is_own(self, runs: int) -> Array:
        rows = lax.broadcasted_iota(self.owned.dtype, (runs, self.size, 1), 1)
        return lax.collapse(rows < self.owned, 0, 2)


def _auto_devices(operands: Operands) -> int:
    """How many devices the compiler may spread a chunk over, as far as any mesh shows."""
    found = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    return max(
        math.prod(mesh.shape[name] for name in mesh.auto_axes)
        for mesh in (jax.sharding.get_abstract_mesh(), *found)
    )


def _for_each_chunk(
    operands: Operands, step: Callable[[_Carry, _Chunk], _Carry], carry: _Carry
) -> _Carry:
    """Chunks have one size. Where it does not divide the rows, the first two overlap."""
    runs, rows, _ = operands.inputs.shape
    most = max(CHUNK_ROWS * _auto_devices(operands) // runs, 1)
    count = jax.core.max_dim((rows + most - 1) // most, 1)
    size = (rows + count - 1) // count if isinstance(rows, int) else jax.core.min_dim(rows, most)
    ends = jnp.asarray(rows, np.int32) - size * jnp.arange(count, dtype=np.int32)[::-1]

    def body(carry: _Carry, end: Array) -> tuple[_Carry, None]:
        start = jnp.maximum(end - size, 0)
        return step(carry, _Chunk(start, size, end - start)), None

    carry = jax.tree.map(lambda leaf: meshes.vary_like(leaf, operands), carry)
    return lax.scan(body, carry, ends)[0]


def _for_each_row(operands: Operands) -> Array:
    """Room for one number a row."""
    return jnp.zeros((*operands.inputs.shape[:2], 1), working_dtype(operands.inputs.dtype))


def _read(operands: Operands, loss: Loss, chunk: _Chunk) -> tuple[Array, Array]:
    """A chunk's inputs and labels. An ignored row is cleared, since it may hold NaN."""
    inputs, labels = chunk.read(operands.inputs), chunk.read(operands.labels)
    counted = loss.counted(labels)
    return (inputs if counted is None else jnp.where(counted, inputs, 0)), labels


def _losses(operands: Operands, loss: Loss, projection: Projection) -> tuple[Array, Normalizer]:
    """Each row's loss and normalizer."""
    classes = projection.classes

    def step(results: tuple[Array, Normalizer], chunk: _Chunk) -> tuple[Array, Normalizer]:
        @jax.checkpoint  # Ordinary autodiff would otherwise save every chunk's logits.
        def compute(inputs: Array, labels: Array) -> tuple[Array, Normalizer]:
            logits = projection.logits(inputs, operands.kernel, operands.bias)
            _, normalizer = cross_entropy.softmax(logits, classes)
            target = loss.target(labels, logits, classes)
            return cross_entropy.losses(logits, target, normalizer, classes), normalizer

        return jax.tree.map(chunk.write, results, compute(*_read(operands, loss, chunk)))

    empty = _for_each_row(operands)
    return _for_each_chunk(operands, step, (empty, Normalizer(empty, empty)))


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

    def step(results: tuple[Array, _Gradients], chunk: _Chunk) -> tuple[Array, _Gradients]:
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
            of["kernel"] += projection.contract(inputs, rounded, 0, 0)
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
    return _for_each_chunk(operands, step, (_for_each_row(operands), zeros))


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
    rounded = {name: gradients[name].astype(dtype) for name in {"inputs", "kernel"} & {*gradients}}
    return Operands._make(map((gradients | rounded).get, Operands._fields))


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
    *batch, width = operands.inputs.shape
    rows, dtype = math.prod(batch), operands.kernel.dtype
    runs = math.gcd(rows, _RUNS * _auto_devices(operands)) if isinstance(rows, int) else 1
    labels = operands.labels.reshape(runs, rows // runs, operands.labels.shape[-1])
    share = loss.row_share(labels, Classes(2, projection.split), working_dtype(dtype))
    operands = operands._replace(
        inputs=operands.inputs.reshape(runs, rows // runs, width), labels=labels
    )
    # Inside shard_map, this sums each gradient over the shards once, and not once a chunk.
    everything = operands, loss, [lax.axis_index(name) for name in projection.split]
    operands = jax.tree.map(lambda operand: meshes.vary_like(operand, everything), operands)

    if loss.reduction == "none":
        losses = (_plain_rows if forward_mode else _rows)(operands, loss, projection)
        return lax.psum(losses, projection.split).reshape(batch)
    # A float16 gradient underflows unless it is scaled first, and only the cotangent has the scale.
    if forward_mode or jnp.finfo(dtype).maxexp < np.finfo(np.float32).maxexp:
        total = (share * (_plain_rows if forward_mode else _rows)(operands, loss, projection)).sum()
    else:
        total = _total(operands, loss, share, projection, dtype)
    return lax.psum(total, (*loss.mapped, *projection.split))
