"""Attention one tile at a time, with an online softmax (Dao et al., "FlashAttention", 2022).

The backward pass keeps the output and two numbers a row. It computes each tile's
weights again, and draws its dropout mask again.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._attention.tiles import KEYS, QUERIES, WEIGHTS, Problem, Tile, Tiling, on_each_platform
from jdrop._core import meshes
from jdrop._dropout.apply import kept_scale
from jdrop._dropout.draw import draw_tile
from jdrop._dropout.source import MaskSource
from jdrop._xla.products import contract


class Operands(NamedTuple):
    """What attention is differentiable in."""

    query: Array
    key: Array
    value: Array
    bias: Array | None
    scale: Array
    """Its dtype is the one in which to accumulate."""

    @property
    def layouts(self) -> Any:
        layouts: Any = QUERIES, KEYS, KEYS, None if self.bias is None else WEIGHTS, ""
        return Operands(*layouts)


class Masks(NamedTuple):
    """What hides keys from queries. Each array broadcasts to the weights."""

    mask: Array | None
    key_lengths: Array | None
    query_segments: Array | None
    key_segments: Array | None


class Result(NamedTuple):
    """The output, and for each row the largest logit and the sum of `exp(logit - largest)`."""

    out: Array
    largest: Array
    total: Array


_RESULT_LAYOUTS = Result._make((QUERIES, WEIGHTS, WEIGHTS))


def hidden_logit(dtype: np.dtype) -> Any:
    """Finite, as in Flax, so that a row with no visible key weighs all keys alike."""
    return jnp.finfo(dtype).min


class _Pass:
    """The work on one tile that the forward and backward passes share."""

    def __init__(
        self, tiling: Tiling, operands: Operands, masks: Masks, source: MaskSource | None
    ) -> None:
        self.tiling, self.problem, self.source = tiling, tiling.problem, source
        self.dtype = operands.scale.dtype
        self.operands = jax.tree.map(tiling.pad, operands, operands.layouts)
        self.masks = jax.tree.map(lambda x: tiling.pad(x, WEIGHTS), masks)
        self.kept_scale = 1 if source is None else kept_scale(source.active_rate, self.dtype)

    def full(self, shape: tuple[int, ...], layout: str, value: float = 0) -> Array:
        """An array for the loop to fill."""
        start = self.tiling.pad(jnp.full(shape, value, self.dtype), layout)
        return meshes.vary_like(start, self.operands)

    def read(self, tile: Tile) -> Operands:
        return jax.tree.map(tile.read, self.operands, self.operands.layouts)

    def product(self, left: Array, right: Array, *layouts: str) -> Array:
        # A CPU multiplies half precision no faster, so it may as well not round.
        dtype = self.dtype if self.tiling.on_cpu else self.operands.query.dtype
        left, right = left.astype(dtype), right.astype(dtype)
        return contract(left, right, layouts, self.problem.precision, self.dtype)

    def logits(self, tile: Tile, part: Operands) -> Array:
        logits = self.product(part.query * part.scale, part.key, QUERIES, KEYS, WEIGHTS)
        if part.bias is not None:
            logits += part.bias.astype(self.dtype)

        masks = jax.tree.map(lambda x: tile.read(x, WEIGHTS), self.masks)
        t, s = tile.positions("t"), tile.positions("s")
        visible = [] if masks.mask is None else [masks.mask]
        if masks.key_lengths is not None:
            visible.append(s < masks.key_lengths)
        if masks.query_segments is not None:
            visible.append(masks.query_segments == masks.key_segments)
        if self.problem.before is not None:
            visible.append(s >= t - self.problem.before)
        if self.problem.after is not None:
            visible.append(s <= t + self.problem.after)
        if visible:
            seen = functools.reduce(jnp.logical_and, visible)
            logits = jnp.where(seen, logits, hidden_logit(self.dtype))
        if (keys := self.problem.shape[-1]) % tile.size["s"]:
            logits = jnp.where(s < keys, logits, -np.inf)
        return logits

    def keep(self, tile: Tile) -> Array | bool:
        if self.source is None:
            return True
        if self.source.key is None:
            return jnp.asarray(self.source.active_rate == 0)
        box = [(tile.start[axis], tile.size[axis]) for axis in "bhts"]
        shape, group = [tile.size[axis] for axis in WEIGHTS], tile.size["g"]
        box[1] = (tile.start["h"] * group, tile.size["h"] * group)
        if self.problem.mask_shape[:2] == (1, 1):
            box[:2], shape[:3] = [(0, 1)] * 2, [1] * 3
        keep = draw_tile(self.source.key, self.source.active_rate, self.problem.mask_shape, box)
        return keep.reshape(shape)


def beside_queries(rows: Array) -> Array:
    """One number a row, moved from the weights' layout to the queries'."""
    return rows.transpose(0, 3, 1, 2, 4)


def _reciprocal(total: Array) -> Array:
    return 1 / jnp.where(total == 0, 1, total)


def _sum_depth(x: Array) -> Array:
    # As a product, because JAX 0.10's CPU reductions are slow on rows this short.
    return jnp.matmul(x, jnp.ones(x.shape[-1], x.dtype), precision="highest")[..., None]


def _sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    return x.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


def _crop(x: Array, shape: tuple[int, ...]) -> Array:
    return lax.slice(x, [0] * x.ndim, shape)


def _attend(
    problem: Problem, operands: Operands, masks: Masks, source: MaskSource | None
) -> Result:
    out_shape = (*operands.query.shape[:-1], operands.value.shape[-1])
    rows_shape = (*problem.shape[:-1], 1)

    def run(tiling: Tiling) -> Result:
        work = _Pass(tiling, operands, masks, source)
        whole_rows, hidden = tiling.count("s") == 1, hidden_logit(work.dtype)

        def normalise(out: Array, total: Array) -> Array:
            return out * beside_queries(work.kept_scale * _reciprocal(total))

        def step(state: Result, tile: Tile) -> Result:
            part, so_far = work.read(tile), jax.tree.map(tile.read, state, _RESULT_LAYOUTS)
            logits = work.logits(tile, part)
            largest = lax.stop_gradient(logits).max(-1, keepdims=True)
            largest = jnp.maximum(largest, hidden if whole_rows else so_far.largest)
            exps = jnp.exp(logits - largest)
            total = exps.sum(-1, keepdims=True)
            kept = jnp.where(work.keep(tile), exps, 0)
            out = work.product(kept, part.value, WEIGHTS, KEYS, QUERIES)
            if whole_rows:
                out = normalise(out, total)
            else:
                shrink = jnp.exp(so_far.largest - largest)
                total += so_far.total * shrink
                out += so_far.out * beside_queries(shrink)
            return jax.tree.map(tile.write, state, _RESULT_LAYOUTS, Result(out, largest, total))

        start = Result(
            work.full(out_shape, QUERIES),
            work.full(rows_shape, WEIGHTS, hidden),
            work.full(rows_shape, WEIGHTS),
        )
        out, largest, total = tiling.loop(step, start)
        out = out if whole_rows else normalise(out, total)
        return Result(_crop(out, out_shape), _crop(largest, rows_shape), _crop(total, rows_shape))

    return on_each_platform(problem, run)


Saved = tuple[Operands, Masks, MaskSource | None, Result]


def _forward(
    problem: Problem, operands: Operands, masks: Masks, source: MaskSource | None
) -> tuple[Result, Saved]:
    result = _attend(problem, operands, masks, source)
    return result, (operands, masks, source, result)


def _backward(problem: Problem, saved: Saved, cotangents: Result) -> tuple[Operands, None, None]:
    operands, masks, source, result = saved

    def run(tiling: Tiling) -> Operands:
        work = _Pass(tiling, operands, masks, source)
        outs = [tiling.pad(x, QUERIES) for x in (result.out, cotangents.out)]
        rows = (
            tiling.pad(result.largest, WEIGHTS, np.inf),
            tiling.pad(_reciprocal(result.total), WEIGHTS),
            tiling.pad(cotangents.total * result.total, WEIGHTS),  # Only second derivatives use it.
        )

        def step(sums: Operands, tile: Tile) -> Operands:
            part, keep = work.read(tile), work.keep(tile)
            out, d_out = (tile.read(x, QUERIES) for x in outs)
            largest, share, of_total = (tile.read(x, WEIGHTS) for x in rows)
            exps = jnp.exp(work.logits(tile, part) - largest)
            d_kept = work.product(d_out, part.value, QUERIES, KEYS, WEIGHTS) * work.kept_scale
            # The softmax takes the row's weighted mean from the gradient of each weight.
            mean = _sum_depth(out * d_out).transpose(0, 2, 3, 1, 4) - of_total
            unless_empty = jnp.where(largest > hidden_logit(work.dtype), share, 0)
            d_logits = exps * unless_empty * (jnp.where(keep, d_kept, 0) - mean)
            d_scaled_query = work.product(d_logits, part.key, WEIGHTS, KEYS, QUERIES)
            kept = jnp.where(keep, exps, 0) * share
            gradients = Operands(
                d_scaled_query * part.scale,
                work.product(part.query * part.scale, d_logits, QUERIES, WEIGHTS, KEYS),
                work.product(d_out, kept, QUERIES, WEIGHTS, KEYS) * work.kept_scale,
                None if part.bias is None else _sum_to(d_logits, part.bias.shape),
                (d_scaled_query * part.query).sum(),
            )

            def add(total: Array, layout: str, gradient: Array) -> Array:
                if tiling.revisits(layout):
                    gradient += tile.read(total, layout)
                return tile.write(total, layout, gradient)

            return jax.tree.map(add, sums, operands.layouts, gradients)

        zeros = jax.tree.map(lambda x, axes: work.full(x.shape, axes), operands, operands.layouts)
        sums = tiling.loop(step, zeros)
        return jax.tree.map(lambda d, x: _crop(d, x.shape).astype(x.dtype), sums, operands)

    return on_each_platform(problem, run), None, None


_attend_with_vjp = jax.custom_vjp(_attend, nondiff_argnums=(0,))
_attend_with_vjp.defvjp(_forward, _backward)


def attend(
    problem: Problem,
    operands: Operands,
    masks: Masks,
    source: MaskSource | None,
    forward_mode: bool,
) -> Result:
    """Attention with dropout, in the dtype of `operands.scale`."""
    operands = jax.tree.map(lambda x: meshes.vary_like(x, operands, masks, source), operands)
    return (_attend if forward_mode else _attend_with_vjp)(problem, operands, masks, source)
