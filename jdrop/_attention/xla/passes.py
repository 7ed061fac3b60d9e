"""Attention one tile at a time, with an online softmax (Dao et al., "FlashAttention", 2022).

The backward pass computes each tile's weights again, and draws its dropout mask again.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdrop._attention.back_end import Cotangents, Gradients, Result
from jdrop._attention.differentiable import beside_outputs
from jdrop._attention.spec import Scoring
from jdrop._attention.tile import KEYS, QUERIES, RESULT_LAYOUTS, WEIGHTS, Tile
from jdrop._attention.xla.grid import Grid
from jdrop._attention.xla.weights import Weights, as_multiplied, only_kept


def _reciprocal(total: Array) -> Array:
    return 1 / jnp.where(total == 0, 1, total)


def forward(grid: Grid) -> Result:
    """The output and the log-sum-exp."""
    call, weights = grid.call, Weights(grid)
    whole_rows = grid.count("s") == 1

    def band(result: Result, rows: Tile) -> Result:
        query = rows.read(call.query, QUERIES)

        def add_tile(so_far: Result, tile: Tile) -> Result:
            key, value = weights.keys_and_values(tile)
            scoring = tile.read_scoring(call.spec.scoring)
            logits = weights.scores(tile, weights.scaled_products(query, key), scoring)
            logits = weights.hide(tile, logits)
            largest = jnp.maximum(so_far.largest, lax.stop_gradient(logits).max(-1, keepdims=True))
            exps = jnp.exp(logits - largest)
            total = exps.sum(-1, keepdims=True)
            kept = only_kept(weights.keep(tile), exps)
            if weights.normalises_first:
                kept *= weights.kept_scale * _reciprocal(total)
            out = weights.product(kept, value, (WEIGHTS, KEYS, QUERIES))
            if not whole_rows:
                shrink = jnp.exp(so_far.largest - largest)
                total += so_far.total * shrink
                out += so_far.out * beside_outputs(shrink)
            return Result(out, largest, total)

        start = dataclasses.replace(call, query=query).empty_result()
        out, largest, total = grid.over_keys(rows, add_tile, start)
        if not weights.normalises_first:
            out *= beside_outputs(weights.kept_scale * _reciprocal(total))
        if call.spec.may_hide:  # A weight of 0 does not clear a NaN among the values.
            out = jnp.where(beside_outputs(total == 0), 0, out)
        return rows.write_result(result, Result(out, largest, total))

    start = call.empty_result()
    if call.may_round_logits:
        start = start._replace(out=start.out.astype(call.query.dtype))
    return jax.tree.map(grid.crop, grid.over_rows(band, start), RESULT_LAYOUTS)


def _only(wanted: Scoring, gradient: Scoring) -> Scoring:
    return jax.tree.map(
        lambda x, d: None if x is None else d, wanted, gradient, is_leaf=lambda x: x is None
    )


def backward(grid: Grid, result: Result, cotangents: Cotangents, wanted: Scoring) -> Gradients:
    """The gradients of the operands, and of those arrays in the scoring that are `wanted`."""
    call, weights = grid.call, Weights(grid)
    dtype, scale = weights.dtype, call.spec.scoring.scale
    result = jax.tree.map(grid.pad, result, RESULT_LAYOUTS)
    d_outs = grid.pad(cotangents.out, QUERIES)
    d_log_sum_exp = jax.tree.map(grid.pad, cotangents.log_sum_exp)
    wanted = dataclasses.replace(wanted, bias=jax.tree.map(grid.pad, wanted.bias))

    def band(sums: Gradients, rows: Tile) -> Gradients:
        out, largest, total = rows.read_result(result)
        given, d_out = rows.read(call.query, QUERIES), rows.read(d_outs, QUERIES)
        # The query of an empty row may hold NaN. Only a score_fn's derivative would carry that
        # out of the logits, so without one they are the forward pass's, and can be shared.
        query = jnp.where(beside_outputs(total == 0), 0, given) if call.spec.may_hide else given
        scored = given if call.spec.scoring.score_fn is None else query
        share = _reciprocal(total)
        # The softmax takes the row's weighted mean from the gradient of each weight. The two
        # cancel only if both come from the same rounding of `d_out`.
        rounded = as_multiplied(d_out, call.precision, grid.on_cpu)
        mean = beside_outputs((out.astype(dtype) * rounded.astype(dtype)).sum(-1, keepdims=True))
        if d_log_sum_exp is not None:
            mean -= rows.read(d_log_sum_exp)

        def of_tile(tile: Tile) -> Gradients:
            (key, value), keep = weights.keys_and_values(tile), weights.keep(tile)
            logits, pull_back = jax.vjp(
                lambda products, scoring: weights.scores(tile, products, scoring),
                weights.scaled_products(scored, key),
                tile.read_scoring(call.spec.scoring),
            )
            exps = jnp.exp(weights.hide(tile, logits) - largest)
            d_kept = weights.product(d_out, value, (QUERIES, KEYS, WEIGHTS)) * weights.kept_scale
            d_products, d_scoring = pull_back(exps * share * (only_kept(keep, d_kept) - mean))
            d_scaled_query = weights.product(d_products, key, (WEIGHTS, KEYS, QUERIES))
            d_scale = (d_scaled_query * query.astype(dtype)).sum()
            kept = only_kept(keep, exps) * (weights.kept_scale * share)
            return Gradients(
                d_scaled_query * scale,
                weights.product(query, d_products, (QUERIES, WEIGHTS, KEYS)) * scale,
                weights.product(d_out, kept, (QUERIES, WEIGHTS, KEYS)),
                _only(wanted, dataclasses.replace(d_scoring, scale=d_scale)),
            )

        def step(sums: Gradients, tile: Tile) -> Gradients:
            part = of_tile(tile)
            put = tile.add if grid.count("t") > 1 else tile.write
            return Gradients(
                sums.query + part.query,
                put(sums.key, part.key, KEYS),
                put(sums.value, part.value, KEYS),
                tile.add_scoring(sums.scoring, part.scoring),
            )

        of_band = grid.over_keys(rows, step, sums._replace(query=jnp.zeros_like(query, dtype)))
        return of_band._replace(query=rows.write(sums.query, of_band.query, QUERIES))

    start = call.zero_gradients(wanted)._replace(query=jnp.zeros_like(call.query))
    query, key, value, scoring = grid.over_rows(band, start)
    return Gradients(
        grid.crop(query, QUERIES),
        grid.crop(key, KEYS),
        grid.crop(value, KEYS),
        dataclasses.replace(scoring, bias=jax.tree.map(grid.crop, scoring.bias)),
    )
