"""The mathematics of the three kernels: the output, the queries' gradient, and the keys'.

With `P` the softmax, `M` the dropout mask and `c` the factor for kept weights, the output is
`c (M * P) V`. The logits' gradient is `c P * (M * (dO V') - mean)`, where each query's `mean` is
`(dO . O - d log_sum_exp) / c`. The factors `c` and `scale` are applied once, after the sweep.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._attention.mosaic_gpu.elementwise import on_tiles
from jdrop._attention.mosaic_gpu.operands import EACH_ROW, TILE, along_rows, where_set
from jdrop._attention.mosaic_gpu.pipeline import Ref
from jdrop._attention.mosaic_gpu.sweep import Block, Tile
from jdrop._attention.mosaic_gpu.tuning import ROWS
from jdrop._attention.score_fn import Positions
from jdrop._attention.spec import Spec, Visibility

LOG2_E = math.log2(math.e)


class Rows(NamedTuple):
    """What the backward pass knows of each query."""

    largest: Any
    log2_total: Any
    mean: Any


class Operands(NamedTuple):
    """All that a kernel reads besides matrices: `Operand`s, or their values for one tile."""

    spec: Spec
    keep: Any
    kept_scale: Any
    rows: Rows | None


def scores_and_slopes(spec: Spec, products: Array, at: Positions) -> tuple[Array, Array]:
    """One logit, and its derivative with respect to its scaled product."""
    return jax.value_and_grad(spec.scores)(products, at)


def _full(shape: tuple[int, ...], value: float) -> Array:
    layout = TILE if len(shape) == 2 else EACH_ROW
    return plgpu.layout_cast(jnp.full(shape, value, np.float32), layout)


def _where(condition: Array | None, x: Array, otherwise: float) -> Array:
    if condition is None:
        return x
    return lax.select(condition, x, jnp.full_like(x, otherwise))


def _products(pairs: Sequence[tuple[Ref, Ref]], meanwhile: Callable[[], None]) -> list[Array]:
    """Each pair's `rows @ columns.T`."""

    def multiply(*sums: Ref) -> list[Array]:
        for total, (rows, columns) in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, rows, columns.transpose((1, 0)))
        meanwhile()
        return [total[...] for total in sums]

    types = [plgpu.ACC((ROWS, columns.shape[0]), np.float32) for _, columns in pairs]
    return pl.run_scoped(multiply, *types)


def _accumulate(sums: Sequence[Array], pairs: Sequence[tuple[Array, Ref]]) -> list[Array]:
    """Adds each pair's `weights @ columns` to its sum, and waits for them all."""

    def multiply(refs: Sequence[Ref]) -> None:
        for total, (weights, columns) in zip(refs, pairs, strict=True):
            plgpu.wgmma(total, weights, columns)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total in sums])


def _visible(tile: Tile, visibility: Visibility) -> Array | None:
    if tile.is_whole:
        return None

    def sees(visibility: Visibility, at: Positions, in_bounds: Array | None) -> Array | None:
        seen = visibility.sees(at.query, at.key)
        return seen if in_bounds is None else in_bounds if seen is None else seen & in_bounds

    seen = on_tiles(sees, visibility, tile.positions, tile.in_bounds)
    return jnp.broadcast_to(seen, (ROWS, tile.block.tuning.columns))


def _logits(tile: Tile, spec: Spec, products: Array) -> tuple[Array, Array | None]:
    """The logits, -inf where hidden, and their slopes unless those are all 1."""
    results = on_tiles(scores_and_slopes, spec, products * spec.scoring.scale, tile.positions)
    logits, slopes = (jnp.broadcast_to(x, products.shape) for x in results)
    has_score_fn = spec.scoring.score_fn is not None
    if has_score_fn or spec.scoring.bias is None:
        # This ends a product here. Fused into a later subtraction it would skip its rounding, and
        # a huge logit would then differ from itself by enough to overflow. A compiler may remove
        # a literal zero.
        logits += spec.scoring.scale * 0
    logits = _where(_visible(tile, spec.visibility), logits, -np.inf)
    return logits, slopes if has_score_fn else None


def _final_factors(block: Block) -> tuple[Array, Array]:
    operands = block.inputs.operands
    scale = block.read_fixed(operands.spec.scoring.scale, block.head)
    return scale, block.read_fixed(operands.kept_scale, block.head)


def forward(block: Block) -> None:
    """Holds queries, and streams keys and values through a running softmax."""
    scratch, columns = block.scratch, block.tuning.columns
    depth = block.inputs.streamed[1].shape[-1]

    def step(tile: Tile, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, earlier, total = carry
        (query,), (key,) = tile.held, scratch.first.wait(tile.step)
        (products,) = _products([(query, key)], scratch.turns.meet)
        scratch.first.release(tile.step)

        operands = tile.read_operands()
        logits, _ = _logits(tile, operands.spec, products)
        largest = jnp.maximum(earlier, logits.max(1))
        # Subtracting before the change of base keeps logits of any finite size exact.
        weights = lax.exp2((logits - along_rows(largest, columns)) * LOG2_E)
        decay = lax.exp2((earlier - largest) * LOG2_E)
        total = total * decay + weights.sum(1)
        kept = weights if operands.keep is None else where_set(operands.keep, weights)
        kept = kept.astype(key.dtype)
        # Or the compiler would move the softmax into the other warpgroup's turn.
        out, total, kept = lax.optimization_barrier((out * along_rows(decay, depth), total, kept))
        tile.release_operands()

        (value,) = scratch.second.wait(tile.step)
        scratch.turns.meet()
        (out,) = _accumulate([out], [(kept, value)])
        scratch.second.release(tile.step)
        return out, largest, total

    lowest = float(np.finfo(np.float32).min)
    start = _full((ROWS, depth), 0), _full((ROWS,), lowest), _full((ROWS,), 0)
    out, largest, total = block.sweep(step, start)
    _, kept_scale = _final_factors(block)
    out *= along_rows(kept_scale / total, depth)
    block.write([_where(along_rows(total, depth) != 0, out, 0)], [largest, total])


class _Backward(NamedTuple):
    """One tile of the backward pass. Nothing in it has the factor for kept weights."""

    products: Array
    kept: Array
    d_scaled_products: Array


def _backward_tile(tile: Tile, first: Ref, second: Ref) -> _Backward:
    """Multiplies queries by keys and cotangents by values, whichever of each pair is held."""
    pairs = list(zip(tile.held, (first, second), strict=True))
    products, d_kept = _products(pairs, tile.block.scratch.turns.meet)
    spec, keep, _, rows = tile.read_operands()
    logits, slopes = _logits(tile, spec, products)
    weights = lax.exp2((logits - rows.largest) * LOG2_E - rows.log2_total)
    if keep is None:
        kept, gradient = weights, weights * (d_kept - rows.mean)
    else:
        kept = where_set(keep, weights)
        gradient = kept * d_kept - weights * rows.mean
    if slopes is not None:  # A hidden logit's slope may be NaN.
        gradient = _where(weights != 0, gradient * slopes, 0)
    return _Backward(products, kept, gradient)


def _end_turn(tile: Tile, tiles: Sequence[Array], dtype: np.dtype) -> list[Array]:
    rounded = lax.optimization_barrier([x.astype(dtype) for x in tiles])
    tile.release_operands()
    tile.block.scratch.turns.meet()
    return rounded


def queries(block: Block) -> None:
    """Holds queries and cotangents, and streams keys and values.

    It also gives the gradients of the bias and of the scale, if the outputs have room for them.
    """
    scratch, outputs = block.scratch, block.outputs
    scale, kept_scale = _final_factors(block)

    def step(tile: Tile, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        d_query, d_scale = carry
        (key,), (value,) = scratch.first.wait(tile.step), scratch.second.wait(tile.step)
        products, _, gradient = _backward_tile(tile, key, value)
        scratch.second.release(tile.step)
        if outputs.weights is not None:
            tile.write_weights(gradient * kept_scale)
        d_scale = [total + (gradient * products).sum(1) for total in d_scale]
        (gradient,) = _end_turn(tile, [gradient], key.dtype)
        (d_query,) = _accumulate([d_query], [(gradient, key)])
        scratch.first.release(tile.step)
        return d_query, d_scale

    start = _full(block.held[0].shape, 0), [_full((ROWS,), 0) for _ in outputs.vectors]
    d_query, d_scale = block.sweep(step, start)
    block.write([d_query * (scale * kept_scale)], [total * kept_scale for total in d_scale])


def keys(block: Block) -> None:
    """Holds keys and values, and streams the queries and cotangents of their group of heads."""
    scratch = block.scratch

    def step(tile: Tile, sums: list[Array]) -> list[Array]:
        (query,), (d_out,) = scratch.first.wait(tile.step), scratch.second.wait(tile.step)
        _, kept, gradient = _backward_tile(tile, query, d_out)
        gradient, kept = _end_turn(tile, [gradient, kept], query.dtype)
        sums = _accumulate(sums, [(gradient, query), (kept, d_out)])
        scratch.first.release(tile.step)
        scratch.second.release(tile.step)
        return sums

    d_key, d_value = block.sweep(step, [_full(held.shape, 0) for held in block.held])
    scale, kept_scale = _final_factors(block)
    block.write([d_key * (scale * kept_scale), d_value * kept_scale])
