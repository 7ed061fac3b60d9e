"""Attention with dropout: its arguments, and the rows that have nothing to attend to."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop._attention.blockwise import Masks, Operands, attend, beside_queries, hidden_logit
from jdrop._attention.tiles import Problem
from jdrop._core import checks, meshes
from jdrop._core.meshes import AxisName
from jdrop._core.numerics import working_dtype
from jdrop._core.switch import Switch
from jdrop._dropout.source import MaskSource, mask_source


def _check_shapes(query: Array, key: Array, value: Array) -> None:
    shapes = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if query.ndim not in (3, 4) or not query.ndim == key.ndim == value.ndim:
        raise ValueError(
            "query, key and value must all be (batch, length, heads, depth), or all "
            f"(length, heads, depth); {shapes}. Map over other axes with jax.vmap."
        )
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(f"key and value must agree in batch, length and heads; {shapes}.")
    if (query.shape[:-3], query.shape[-1]) != (key.shape[:-3], key.shape[-1]):
        raise ValueError(f"query and key must agree in batch and depth; {shapes}.")
    if not key.shape[-2] or query.shape[-2] % key.shape[-2]:
        raise ValueError(f"query's heads must be a multiple of key's heads; {shapes}.")


def _integers(value: Any, name: str, *shapes: tuple[int, ...]) -> Array | None:
    if value is None:
        return None
    value = checks.array(value, name)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got dtype {value.dtype}. Use .astype(int).")
    if value.shape not in shapes:
        raise ValueError(f"{name} must have shape {shapes[0]}, got {value.shape}.")
    return value


def _band(local_window_size: Any, is_causal: Any) -> tuple[int | None, int | None]:
    before = after = None
    if local_window_size is not None:
        window = checks.integers(local_window_size, "local_window_size")
        if len(window) not in (1, 2):
            raise ValueError(f"local_window_size must be a size or (left, right), got {window}.")
        before, after = window[0], window[-1]
    causal = checks.static_flag(is_causal, "is_causal")
    return before, min(after or 0, 0) if causal else after


def _attention(
    problem: Problem,
    forward_mode: bool,
    operands: Operands,
    masks: Masks,
    query_lengths: Array | None,
    source: MaskSource | None,
) -> tuple[Array, Array]:
    query, key, value, bias, scale = operands
    batch, heads, group, queries, keys = problem.shape
    dtype = jnp.result_type(query, key, value)
    out_shape = (*query.shape[:-1], value.shape[-1])
    if not math.prod(problem.shape):
        return jnp.zeros(out_shape, dtype), jnp.full(out_shape[:-1], -jnp.inf, dtype)

    def grouped(x: Array | None) -> Array | None:
        if x is None:
            return None
        b, h, t, s = (1,) * (4 - x.ndim) + x.shape
        return x.reshape(b, -1, 1 if h == 1 else group, t, s)

    def per_example(x: Array | None, *shape: int) -> Array | None:
        return None if x is None else x.reshape(batch, 1, 1, *shape)

    operands = Operands(
        query.astype(dtype).reshape(batch, queries, heads, group, -1),
        key.astype(dtype).reshape(batch, keys, heads, -1),
        value.astype(dtype).reshape(batch, keys, heads, value.shape[-1]),
        grouped(bias),
        jnp.asarray(scale, working_dtype(dtype)),
    )
    masks = Masks(
        grouped(masks.mask),
        per_example(masks.key_lengths, 1, 1),
        per_example(masks.query_segments, queries, 1),
        per_example(masks.key_segments, 1, keys),
    )
    out, *rows = attend(problem, operands, masks, source, forward_mode)
    largest, total = (beside_queries(lax.stop_gradient(x)) for x in rows)

    only_causal = problem.before is None and problem.after == 0
    if problem.banded and (jax.tree.leaves((masks, bias)) or not only_causal):
        # A row with no visible key is the mean of all values, those of skipped tiles too.
        mean = operands.value.mean(1, keepdims=True, dtype=out.dtype)[:, :, :, None]
        out = jnp.where(largest <= hidden_logit(out.dtype), mean, out)
    if query_lengths is not None:
        real = jnp.arange(queries).reshape(1, -1, 1, 1, 1) < query_lengths.reshape(-1, 1, 1, 1, 1)
        out, largest = jnp.where(real, out, 0), jnp.where(real, largest, hidden_logit(out.dtype))
    log_total = jnp.maximum(largest + jnp.log(jnp.maximum(total, 1)), float(hidden_logit(dtype)))
    return out.astype(dtype).reshape(out_shape), log_total.astype(dtype).reshape(out_shape[:-1])


@jax.jit(static_argnums=(0, 1, 2))
def _attention_on_any_mesh(
    problem: Problem, forward_mode: bool, return_residual: bool, operands: Operands, *others: Any
) -> Any:
    run: Any = functools.partial(_attention, problem, forward_mode)
    if rows := meshes.explicit(operands.query):
        # Tiles cut across types, so leave their sharding to the compiler.
        rows = rows.update(spec=jax.P(*rows.spec[:-1]))
        run = jax.sharding.auto_axes(run, axes=rows.mesh.explicit_axes, out_sharding=(rows, rows))
    out, log_total = run(operands, *others)
    return (out, log_total) if return_residual else out


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    dropout_key: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    broadcast_dropout: bool = False,
    deterministic: ArrayLike = False,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    precision: lax.PrecisionLike = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` with dropout on the weights, in linear memory.

    The weights are never stored: both passes work one tile at a time, and accumulate in
    float32 at least. The dropout mask is `draw_mask(dropout_key, (B, H, T, S), dropout_rate)`.
    A row with no visible key gives the mean of the values.

    Args:
        query: `(B, T, H, D)`. Query, key and value may all leave out `B`.
        key: `(B, S, K, D)`, where `K` divides `H`.
        value: `(B, S, K, E)`.
        bias: Added to the logits. It broadcasts to `(B, H, T, S)` and gets a gradient.
        mask: Bool, True where a query sees a key. It broadcasts to `(B, H, T, S)`.
        dropout_key: One PRNG key, needed when dropout is active.
        dropout_rate: The probability of dropping each weight. It may be traced.
        broadcast_dropout: Share one mask, of shape `(1, 1, T, S)`, among examples and heads.
        deterministic: Keep every weight, as in evaluation. It may be traced.
        scale: The factor for the logits, by default `1 / sqrt(D)`.
        is_causal: Query `t` sees keys up to `t`.
        query_seq_lengths: `(B,)` integers. Later rows of the output are 0.
        key_value_seq_lengths: `(B,)` integers. Later keys are hidden.
        local_window_size: Query `t` sees keys from `t - left` to `t + right`, given as
            `(left, right)` or as one size for both.
        segment_ids: `(B, T)` integers, or a tuple of those and the keys' `(B, S)`. A query
            sees only keys with its own id.
        precision: For the matrix products.
        implementation: A name hands the call to `jax.nn.dot_product_attention`, which has
            no dropout, segment ids or precision.
        return_residual: Also return each row's log-sum-exp, `(B, T, H)`, with no gradient.
        axis_name: As in `dropout`. A broadcast mask is by default the same on all shards.
        forward_mode: As in `dropout`. `jax.grad` then stores the weights.

    Returns:
        The output, `(B, T, H, E)`, or `(output, residual)`.

    Example:
        >>> x = jnp.ones((2, 100, 4, 16))
        >>> jdrop.dot_product_attention(
        ...     x, x, x, dropout_key=jax.random.key(0), dropout_rate=0.1, is_causal=True
        ... ).shape
        (2, 100, 4, 16)
    """
    query, key = checks.data(query, "query", real=True), checks.data(key, "key", real=True)
    value = checks.data(value, "value", real=True)
    _check_shapes(query, key, value)
    *lead, queries, heads, depth = query.shape
    batch, (keys, key_heads) = math.prod(lead), key.shape[-3:-1]
    weights_shape = (batch, heads, queries, keys)
    if bias is not None:
        bias = checks.data(bias, "bias", real=True)
        checks.broadcasts("bias", bias.shape, weights_shape)
    if mask is not None:
        mask = checks.bool_mask(mask)
        checks.broadcasts("mask", mask.shape, weights_shape)
    if scale is not None and jnp.ndim(scale):
        raise ValueError(f"scale must be a scalar, got {checks.describe(scale)}.")
    query_lengths = _integers(query_seq_lengths, "query_seq_lengths", (batch,), (*lead,))
    pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
    if len(pair) != 2 or (pair[0] is None) != (pair[1] is None):
        raise ValueError("segment_ids must be one array, or a tuple of the queries' and the keys'.")
    masks = Masks(
        mask,
        _integers(key_value_seq_lengths, "key_value_seq_lengths", (batch,), (*lead,)),
        _integers(pair[0], "segment_ids for the queries", (*lead, queries)),
        _integers(pair[1], "segment_ids for the keys", (*lead, keys)),
    )
    band = _band(local_window_size, is_causal)
    dropout_key = checks.key(dropout_key, "dropout_key")
    switch = Switch.of(dropout_rate, deterministic, "dropout_rate")

    if implementation is not None:
        checks.choice("implementation", implementation, (None, "xla", "cudnn"))
        extras = {
            "dropout": switch.is_on or None,
            "segment_ids": segment_ids,
            "precision": precision,
        }
        if given := [name for name, extra in extras.items() if extra is not None]:
            raise ValueError(
                f"implementation={implementation!r} is jax.nn's, which has no "
                f"{' or '.join(given)}. Pass implementation=None."
            )
        return jax.nn.dot_product_attention(  # type: ignore
            *(query, key, value, bias, mask),
            scale=scale,
            is_causal=is_causal,
            query_seq_lengths=query_lengths,
            key_value_seq_lengths=masks.key_lengths,
            local_window_size=local_window_size,
            implementation=implementation,
            return_residual=return_residual,
        )

    operands = Operands(query, key, value, bias, depth**-0.5 if scale is None else scale)  # type: ignore
    broadcast_dropout = checks.static_flag(broadcast_dropout, "broadcast_dropout")
    split = () if broadcast_dropout else (operands, masks, query_lengths)
    source = mask_source(
        dropout_key, split, switch, axis_name, shared=False, key_name="dropout_key"
    )
    problem = Problem(
        (batch, key_heads, heads // key_heads, queries, keys),
        depth,
        (1, 1, queries, keys) if broadcast_dropout else weights_shape,
        *band,
        precision,
    )
    return _attention_on_any_mesh(
        problem, forward_mode, return_residual, operands, masks, query_lengths, source
    )
