"""The two passes on one device: what XLA prepares for the kernels, and what it finishes."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jdrop._attention.back_end import Call, Cotangents, Gradients, Origin, Result
from jdrop._attention.mosaic_gpu import bits, kernels, schedule
from jdrop._attention.mosaic_gpu.kernels import Operands, Rows
from jdrop._attention.mosaic_gpu.operands import Form, Operand
from jdrop._attention.mosaic_gpu.slab import KEYS, QUERIES, Slab, join, over_slabs, round_up
from jdrop._attention.mosaic_gpu.sweep import Block, Inputs, Outputs, launch
from jdrop._attention.mosaic_gpu.tuning import BLOCK, Tuning, choose
from jdrop._attention.spec import Scoring, Spec
from jdrop._core import meshes

# A tiled copy moves whole groups of this many rows.
_COPIED_ROWS = 8
# The backward pass reuses a mask with up to this many bits for each number in the query.
_KEPT_BITS = 32


def _padded(x: Array) -> Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % _COPIED_ROWS), (0, 0), (0, 0)])


def _constant_positions(length: int) -> Array:
    """Unlike an iota, these let XLA see that plain causal attention has nothing to clear."""
    return jnp.asarray(np.arange(length, dtype=np.int32).reshape(1, 1, 1, length))


def _keys_and_values(call: Call) -> tuple[Array, Array]:
    """With zeros in the slots that no query reads, since 0 times NaN is not 0."""
    origin, (_, _, queries, keys) = call.origin or Origin(), call.shape
    positions = origin.key + _constant_positions(keys)
    span = origin.query, origin.query + queries - 1
    if (in_use := call.spec.visibility.keys_in_use(span, positions)) is None:
        return _padded(call.key), _padded(call.value)
    examples, heads, _, slots = in_use.shape
    in_use = in_use.reshape(examples, min(heads, call.key.shape[2]), -1, slots).any(2)
    key, value = (_padded(jnp.where(in_use.mT[..., None], x, 0)) for x in (call.key, call.value))
    return key, value


def _bytes_a_weight(call: Call) -> float:
    """Roughly what a slab needs for one query and one key, over all examples and heads."""
    examples, heads, _, _ = call.shape
    needed = 0.0
    if call.spec.visibility.may_hide:
        needed += examples * heads * 16 / BLOCK**2
    if call.dropout is not None:
        masks = math.prod(map(min, call.dropout.shape[:2], (examples, heads)))
        # Otherwise the words are held twice: as they are drawn, and packed again.
        needed += masks / (8 if bits.suits_every_kernel(call.dropout) else 4)
    return needed


def _run(
    compute: Callable[[Block], None],
    call: Call,
    slab: Slab,
    tuning: Tuning,
    matrices: tuple[tuple[Array, ...], tuple[Array, Array]],
    outputs: Outputs,
    rows: Rows | None = None,
) -> Outputs:
    """Launches one kernel on one slab. `matrices` are the held ones and the streamed ones."""
    origin, dropout = call.origin or Origin(), call.dropout
    kept_scale = np.float32(1) if dropout is None else dropout.kept_scale.astype(np.float32)
    parts = jax.tree.map(slab.cut, Operands(call.spec, None, kept_scale, rows))
    kinds = schedule.classify(parts.spec.visibility, origin, slab, tuning.columns)
    operands = jax.tree.map(lambda x: Operand.of(x, slab), parts)
    if dropout is not None:
        form = Form.BIT_OF_ROWS if bits.runs_along_rows(dropout, slab) else Form.BIT
        operands = operands._replace(keep=Operand.of_words(bits.draw(dropout, origin, slab), form))
    starts = jnp.stack([jnp.asarray(start, np.int32) for start in (*origin, slab.start)])
    inputs = Inputs(*matrices, operands, None if kinds is None else schedule.arrange(kinds), starts)
    # The fast `tanh` is too coarse for soft-capping. Nothing else loses by the fast functions.
    approx_math = call.spec.scoring.score_fn is None
    results = launch(compute, inputs, outputs, slab, tuning, approx_math=approx_math)
    results = jax.tree.map(lambda x: meshes.vary_like(x, inputs), results)
    if results.weights is not None:
        results = results._replace(weights=_where_written(results.weights, kinds, slab, tuning))
    return results


def _where_written(weights: Array, kinds: Array | None, slab: Slab, tuning: Tuning) -> Array:
    """Clears the tiles that the kernel skipped and the rows that overhang, and trims the keys."""
    _, _, queries, keys = slab.shape
    is_written = slab.start + lax.broadcasted_iota(np.int32, (1, 1, slab.rows, 1), 2) < queries
    if kinds is not None:
        is_visited = (kinds != schedule.HIDDEN).repeat(BLOCK, 2).repeat(tuning.columns, 3)
        is_written &= is_visited[..., :keys]
    return jnp.where(is_written, weights[..., :keys], 0)


def _like(x: Array, slab: Slab, depth: int | None = None) -> ShapeDtypeStruct:
    """The type of a slab's rows of `x`."""
    examples, length, heads, own_depth = x.shape
    return ShapeDtypeStruct((examples, min(length, slab.rows), heads, depth or own_depth), x.dtype)


def _vectors(slab: Slab, count: int) -> tuple[ShapeDtypeStruct, ...]:
    return (ShapeDtypeStruct((*slab.shape[:2], slab.rows), np.float32),) * count


def forward(call: Call) -> Result:
    tuning = choose(call).forward
    query, (key, value) = _padded(call.query), _keys_and_values(call)

    def run(slab: Slab) -> Outputs:
        outputs = Outputs((_like(query, slab, value.shape[-1]),), _vectors(slab, 2))
        return _run(kernels.forward, call, slab, tuning, ((query,), (key, value)), outputs)

    (out,), vectors, _ = over_slabs(run, call, QUERIES, _bytes_a_weight(call))
    length = call.shape[QUERIES]
    largest, total = (join(x, 2, length)[..., None] for x in vectors)
    return Result(join(out, 1, length), largest, total)


def _rows(call: Call, result: Result, cotangents: Cotangents) -> Rows:
    products = result.out.astype(np.float32) * cotangents.out.astype(np.float32)
    mean = products.sum(-1).mT[..., None]
    if cotangents.log_sum_exp is not None:
        mean -= cotangents.log_sum_exp.astype(np.float32)
    if call.dropout is not None:
        mean /= call.dropout.kept_scale.astype(np.float32)
    return Rows(result.largest, jnp.log2(jnp.where(result.total == 0, 1, result.total)), mean)


def _live_queries(call: Call, result: Result) -> Array:
    """With zeros in the rows that see no key."""
    visibility, origin = call.spec.visibility, call.origin or Origin()
    _, _, queries, keys = call.shape
    rest = dataclasses.replace(visibility, offset=None, left=None, right=None)
    if Spec(rest, call.spec.scoring).may_hide:
        is_live: Array | None = result.total != 0
    else:
        positions = origin.query + _constant_positions(queries).mT
        is_live = visibility.may_see((positions, positions), (origin.key, origin.key + keys - 1))
    return call.query if is_live is None else jnp.where(is_live.swapaxes(1, 2), call.query, 0)


def _drawn_again(call: Call, rows: Rows) -> tuple[Call, Rows]:
    """Stops XLA from keeping many words from the forward pass to the backward, in every layer."""
    if call.dropout is None:
        return call, rows
    if math.prod(map(min, call.dropout.shape, call.shape)) <= _KEPT_BITS * call.query.size:
        return call, rows
    key, rows = lax.optimization_barrier((call.dropout.key, rows))
    return dataclasses.replace(call, dropout=dataclasses.replace(call.dropout, key=key)), rows


def backward(call: Call, result: Result, cotangents: Cotangents, wanted: Scoring) -> Gradients:
    tunings = choose(call)
    examples, heads, queries, keys = call.shape
    call, rows = _drawn_again(call, _rows(call, result, cotangents))
    by_query = _padded(_live_queries(call, result)), _padded(cotangents.out)
    by_key = _keys_and_values(call)

    def for_queries(slab: Slab) -> Outputs:
        outputs = Outputs((_like(by_query[0], slab),), _vectors(slab, wanted.scale is not None))
        if wanted.bias is not None:
            shape = examples, heads, slab.rows, round_up(keys, BLOCK)
            outputs = outputs._replace(weights=ShapeDtypeStruct(shape, np.float32))
        matrices = by_query, by_key
        outputs = _run(kernels.queries, call, slab, tunings.queries, matrices, outputs, rows)
        if wanted.bias is None or outputs.weights is None:
            return outputs
        shared = [axis for axis, size in enumerate(wanted.bias.shape) if size == 1]
        return outputs._replace(weights=outputs.weights.sum(shared, keepdims=True))

    def for_keys(slab: Slab) -> Outputs:
        outputs = Outputs(tuple(_like(x, slab) for x in by_key))
        return _run(kernels.keys, call, slab, tunings.keys, (by_key, by_query), outputs, rows)

    for_bias = 0 if wanted.bias is None else 4 * examples * heads
    needed = _bytes_a_weight(call) + for_bias
    (d_query,), d_scales, d_bias = over_slabs(for_queries, call, QUERIES, needed)
    (d_key, d_value), _, _ = over_slabs(for_keys, call, KEYS, _bytes_a_weight(call))
    if d_bias is not None:
        d_bias = d_bias.sum(0) if d_bias.shape[QUERIES] == 1 else join(d_bias, 2, queries)
    d_scale = join(d_scales[0], 2, queries).sum() if d_scales else None
    return Gradients(
        join(d_query, 1, queries),
        join(d_key, 1, keys),
        join(d_value, 1, keys),
        dataclasses.replace(wanted, scale=d_scale, bias=d_bias),  # type: ignore[arg-type]
    )
