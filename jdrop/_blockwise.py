"""Attention one tile at a time, with an online softmax (Dao et al., "FlashAttention", 2022).

The backward pass keeps the output and two numbers a row. It computes each tile's
weights again, and draws its dropout mask again.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop import _sharding
from jdrop._apply import kept_scale
from jdrop._draw import draw_tile
from jdrop._dropout import Chance
from jdrop._tiles import WEIGHTS, Problem, Tile, Tiling, on_each_platform

QUERIES, KEYS = "bthgd", "bshd"
_LAYOUTS = (QUERIES, KEYS, KEYS, WEIGHTS)


class Operands(NamedTuple):
    """What attention is differentiable in, in the layouts above."""

    query: Array
    key: Array
    value: Array
    bias: Array | None
    scale: Array
    """Its dtype is the one in which to accumulate."""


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


def hidden_logit(dtype: np.dtype) -> Array:
    """Finite, as in Flax, so that a row with no visible key weighs all keys alike."""
    return jnp.finfo(dtype).min


class _Pass:
    """The work on one tile that the forward and backward passes share."""

    def __init__(
        self, tiling: Tiling, on_cpu: bool, operands: Operands, masks: Masks, chance: Chance | None
    ) -> None:
        self.tiling, self.problem, self.chance = tiling, tiling.problem, chance
        self.scale, self.dtype = operands.scale, operands.scale.dtype
        # A CPU multiplies half precision no faster, so it may as well not round.
        self.factor_dtype = self.dtype if on_cpu else operands.query.dtype
        self.arrays = [
            None if x is None else tiling.pad(x, layout)
            for x, layout in zip(operands, _LAYOUTS, strict=False)
        ]
        self.masks = jax.tree.map(lambda x: tiling.pad(x, WEIGHTS), masks)
        self.kept_scale = 1 if chance is None else kept_scale(chance.active_rate, self.dtype)

    def full(self, shape: tuple[int, ...], layout: str, value: Array | float = 0) -> Array:
        start = self.tiling.pad(jnp.full(shape, value, self.dtype), layout)
        return _sharding.vary_like(start, self.arrays)

    def read(self, tile: Tile) -> list[Array]:
        pairs = zip(self.arrays, _LAYOUTS, strict=True)
        return [None if x is None else tile.read(x, layout) for x, layout in pairs]  # type: ignore

    def product(self, left: Array, right: Array, layouts: str) -> Array:
        left, right = left.astype(self.factor_dtype), right.astype(self.factor_dtype)
        return jnp.einsum(
            layouts,
            left,
            right,
            precision=self.problem.precision,
            preferred_element_type=self.dtype,
        )

    def logits(self, tile: Tile, query: Array, key: Array, bias: Array | None) -> Array:
        logits = self.product(query, key, f"{QUERIES},{KEYS}->{WEIGHTS}") * self.scale
        if bias is not None:
            logits += bias.astype(self.dtype)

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
        if self.chance is None:
            return True
        if self.chance.key is None:
            return jnp.asarray(self.chance.active_rate == 0)
        box = [(tile.start[axis], tile.size[axis]) for axis in "bhts"]
        shape, group = [tile.size[axis] for axis in WEIGHTS], tile.size["g"]
        box[1] = (tile.start["h"] * group, tile.size["h"] * group)
        if self.problem.mask_shape[:2] == (1, 1):
            box[:2], shape[:3] = [(0, 1)] * 2, [1] * 3
        keep = draw_tile(self.chance.key, self.chance.active_rate, self.problem.mask_shape, box)
        return keep.reshape(shape)


def _beside_queries(rows: Array) -> Array:
    """One number a row, moved from the weights' layout to the queries'."""
    return rows.transpose(0, 3, 1, 2, 4)


def _reciprocal(total: Array) -> Array:
    return 1 / jnp.where(total == 0, 1, total)


def _crop(x: Array, shape: tuple[int, ...]) -> Array:
    return lax.slice(x, [0] * x.ndim, shape)


def _attend(problem: Problem, operands: Operands, masks: Masks, chance: Chance | None) -> Result:
    out_shape = (*operands.query.shape[:-1], operands.value.shape[-1])
    rows_shape = (*problem.shape[:-1], 1)
    layouts = Result(QUERIES, WEIGHTS, WEIGHTS)  # type: ignore

    def run(tiling: Tiling, on_cpu: bool) -> Result:
        work = _Pass(tiling, on_cpu, operands, masks, chance)
        whole_rows = tiling.count("s") == 1

        def normalise(out: Array, total: Array) -> Array:
            return out * _beside_queries(work.kept_scale * _reciprocal(total))

        def step(state: Result, tile: Tile) -> Result:
            query, key, value, bias = work.read(tile)
            logits = work.logits(tile, query, key, bias)
            so_far = jax.tree.map(tile.read, state, layouts)
            floor = hidden_logit(work.dtype) if whole_rows else so_far.largest
            largest = jnp.maximum(floor, lax.stop_gradient(logits).max(-1, keepdims=True))
            weights = jnp.exp(logits - largest)
            total = weights.sum(-1, keepdims=True)
            kept = jnp.where(work.keep(tile), weights, 0)
            out = work.product(kept, value, f"{WEIGHTS},{KEYS}->{QUERIES}")
            if whole_rows:
                out = normalise(out, total)
            else:
                shrink = jnp.exp(so_far.largest - largest)
                total += so_far.total * shrink
                out += so_far.out * _beside_queries(shrink)
            return jax.tree.map(tile.write, state, layouts, Result(out, largest, total))

        start = Result(
            work.full(out_shape, QUERIES),
            work.full(rows_shape, WEIGHTS, hidden_logit(work.dtype)),
            work.full(rows_shape, WEIGHTS),
        )
        out, largest, total = tiling.loop(step, start)
        out = out if whole_rows else normalise(out, total)
        return Result(_crop(out, out_shape), _crop(largest, rows_shape), _crop(total, rows_shape))

    return on_each_platform(problem, run)


Saved = tuple[Operands, Masks, Chance | None, Result]


def _forward(
    problem: Problem, operands: Operands, masks: Masks, chance: Chance | None
) -> tuple[Result, Saved]:
    result = _attend(problem, operands, masks, chance)
    return result, (operands, masks, chance, result)


def _backward(problem: Problem, saved: Saved, cotangents: Result) -> tuple[Operands, None, None]:
    operands, masks, chance, result = saved

    def run(tiling: Tiling, on_cpu: bool) -> list[Array | None]:
        work = _Pass(tiling, on_cpu, operands, masks, chance)
        d_outs = tiling.pad(cotangents.out, QUERIES)
        # The mean of a row's weight gradients, which the softmax takes from each of them.
        means = (cotangents.out * result.out).sum(-1, keepdims=True).transpose(0, 2, 3, 1, 4)
        rows = (
            tiling.pad(result.largest, WEIGHTS, np.inf),
            tiling.pad(_reciprocal(result.total), WEIGHTS),
            tiling.pad(means - cotangents.total * result.total, WEIGHTS),
        )

        def step(sums: list[Array | None], tile: Tile) -> list[Array | None]:
            query, key, value, bias = work.read(tile)
            largest, share, mean = (tile.read(x, WEIGHTS) for x in rows)
            d_out, keep = tile.read(d_outs, QUERIES), work.keep(tile)
            weights = jnp.exp(work.logits(tile, query, key, bias) - largest) * share
            d_weights = work.product(d_out, value, f"{QUERIES},{KEYS}->{WEIGHTS}")
            d_logits = weights * (jnp.where(keep, d_weights, 0) * work.kept_scale - mean)
            d_logits *= largest > hidden_logit(work.dtype)
            kept = jnp.where(keep, weights, 0)
            parts = [
                work.product(d_logits, key, f"{WEIGHTS},{KEYS}->{QUERIES}"),
                work.product(d_logits, query, f"{WEIGHTS},{QUERIES}->{KEYS}") * work.scale,
                work.product(kept, d_out, f"{WEIGHTS},{QUERIES}->{KEYS}") * work.kept_scale,
            ]
            if bias is not None:
                shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
                parts.append(d_logits.sum(shared, keepdims=True))
            return [
                tile.write(total, layout, tile.read(total, layout) + part)
                for total, layout, part in zip(sums, _LAYOUTS, parts, strict=False)
            ]

        given = [x for x in operands[:4] if x is not None]
        sums = tiling.loop(
            step, [work.full(x.shape, a) for x, a in zip(given, _LAYOUTS, strict=False)]
        )
        return [_crop(total, x.shape) for total, x in zip(sums, given, strict=True)]

    d_query, d_key, d_value, *d_bias = on_each_platform(problem, run)
    d_scale = (d_query * operands.query.astype(d_query.dtype)).sum()
    gradients = Operands(d_query * operands.scale, d_key, d_value, (*d_bias, None)[0], d_scale)
    return jax.tree.map(lambda d, x: d.astype(x.dtype), gradients, operands), None, None


_attend_with_vjp = jax.custom_vjp(_attend, nondiff_argnums=(0,))
_attend_with_vjp.defvjp(_forward, _backward)


def attend(
    problem: Problem, operands: Operands, masks: Masks, chance: Chance | None, forward_mode: bool
) -> Result:
    """Attention with dropout, in the dtype of `operands.scale`."""
    operands = jax.tree.map(lambda x: _sharding.vary_like(x, operands, masks, chance), operands)
    return (_attend if forward_mode else _attend_with_vjp)(problem, operands, masks, chance)
