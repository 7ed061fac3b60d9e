"""Checking attention's arguments, and turning them into a specification."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jdrop._attention.score_fn import ScoreFn, trace
from jdrop._attention.spec import Scoring, Visibility
from jdrop._core import checks
from jdrop._core.numerics import working_dtype

Window = ArrayLike | tuple[ArrayLike, ArrayLike] | None
Segments = ArrayLike | tuple[ArrayLike, ArrayLike] | None

# With offsets and window sizes up to these, no sum of positions overflows an int32.
_FARTHEST, _WIDEST = 2**29, 2**30


class Operands(NamedTuple):
    """A checked query, key and value, with or without a batch axis."""

    query: Array
    key: Array
    value: Array

    @property
    def weights_shape(self) -> tuple[int, int, int, int]:
        """`(B, H, T, S)`."""
        *batch, queries, heads, _ = self.query.shape
        return math.prod(batch), heads, queries, self.key.shape[-3]

    @property
    def dtype(self) -> np.dtype:
        """The output's dtype."""
        return jnp.result_type(*self)


def operands(query: ArrayLike, key: ArrayLike, value: ArrayLike) -> Operands:
    """Real arrays whose shapes fit together."""
    query, key = checks.data(query, "query", real=True), checks.data(key, "key", real=True)
    value = checks.data(value, "value", real=True)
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
    return Operands(query, key, value)


def _with_four_axes(x: Array, name: str, given: Operands) -> Array:
    checks.broadcasts(name, x.shape, given.weights_shape)
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def scoring(
    given: Operands, bias: ArrayLike | None, scale: ArrayLike | None, score_fn: ScoreFn | None
) -> Scoring:
    """How logits are made."""
    dtype = working_dtype(given.dtype)
    if bias is not None:
        bias = checks.array(bias, "bias")
        bias = bias.astype(dtype) if jnp.issubdtype(bias.dtype, jnp.integer) else bias
        bias = _with_four_axes(checks.data(bias, "bias", real=True), "bias", given)
    if scale is None:
        scale = max(given.query.shape[-1], 1) ** -0.5
    elif jnp.ndim(scale):
        raise ValueError(f"scale must be a scalar, got {checks.describe(scale)}.")
    traced = None if score_fn is None else trace(score_fn, dtype)
    return Scoring(jnp.asarray(scale, dtype), bias, traced)


def _integers(value: ArrayLike, name: str, *shapes: tuple[int, ...]) -> Array:
    array = checks.array(value, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}. Use .astype(int).")
    if array.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} must have shape {allowed}, got {array.shape}.")
    return array


@jax.jit(static_argnames="limit")
def _per_example(x: Array, limit: int) -> Array:
    """Integers of any dtype as int32 within `limit`, with the weights' four axes."""
    info = jnp.iinfo(x.dtype)
    clipped = jnp.clip(x, max(info.min, -limit), min(info.max, limit))
    return clipped.astype(np.int32).reshape(x.size, 1, 1, 1)


def _lengths(value: ArrayLike | None, name: str, given: Operands) -> Array | None:
    if value is None:
        return None
    shapes = given.weights_shape[:1], given.query.shape[:-3]
    return _per_example(_integers(value, name, *shapes), _WIDEST)


def _offset(value: ArrayLike, given: Operands) -> Array | None:
    if type(value) is int and value == 0:
        return None
    if isinstance(value, int | np.integer) and abs(int(value)) > _FARTHEST:
        raise ValueError(f"query_offset must be within 2**29 of 0, got {value}.")
    return _per_example(_integers(value, "query_offset", (), given.weights_shape[:1]), _FARTHEST)


def _segments(value: Segments, given: Operands) -> tuple[Array | None, Array | None]:
    if value is None:
        return None, None
    pair = value if isinstance(value, tuple) else (value, value)
    if len(pair) != 2 or any(ids is None for ids in pair):
        raise ValueError("segment_ids must be one array, or a tuple of the queries' and the keys'.")
    batch, _, queries, keys = given.weights_shape
    of_queries = _integers(pair[0], "segment_ids for the queries", given.query.shape[:-2])
    of_keys = _integers(pair[1], "segment_ids for the keys", given.key.shape[:-2])
    # 64-bit ids may be hashes, which int32 would not keep apart.
    dtype = np.int64 if 8 in (of_queries.dtype.itemsize, of_keys.dtype.itemsize) else np.int32
    return (
        of_queries.astype(dtype).reshape(batch, 1, queries, 1),
        of_keys.astype(dtype).reshape(batch, 1, 1, keys),
    )


def window_sides(value: Window) -> tuple[int | Array, int | Array] | tuple[None, None]:
    """How many keys a query sees to its left and to its right. Only traced sizes are arrays."""
    if value is None:
        return None, None
    sides = list(value) if isinstance(value, Sequence) or np.ndim(value) else [value]  # type: ignore[arg-type]
    if len(sides) not in (1, 2):
        raise ValueError(f"local_window_size must be a size or (left, right), got {value}.")
    left, right = (
        _integers(side, "local_window_size", ())
        if isinstance(side, Tracer)
        else checks.integer(side, "local_window_size")
        for side in (sides[0], sides[-1])
    )
    return left, right


def _window(value: Window, is_causal: bool) -> tuple[Array | None, Array | None, int | None]:
    """`Visibility`'s left, right and span."""

    def as_array(side: int | Array | None) -> Array | None:
        if isinstance(side, int):
            return jnp.full((1, 1, 1, 1), min(max(side, -_WIDEST), _WIDEST), np.int32)
        return None if side is None else _per_example(side, _WIDEST)

    left, right = window_sides(value)
    if checks.static_flag(is_causal, "is_causal"):
        right = jnp.minimum(right, 0) if isinstance(right, Array) else min(right or 0, 0)
    span = left + right + 1 if isinstance(left, int) and isinstance(right, int) else None
    if span is not None and span < 1:
        raise ValueError(
            f"local_window_size={value}{' with is_causal' if is_causal else ''} holds no key: "
            f"query t would see keys from t - {left} to t + {right}. For no window, pass None."
        )
    return as_array(left), as_array(right), span


def visibility(
    given: Operands,
    mask: ArrayLike | None,
    *,
    is_causal: bool,
    query_offset: ArrayLike,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    segment_ids: Segments = None,
) -> Visibility:
    """Which keys each query sees."""
    query_segments, key_segments = _segments(segment_ids, given)
    left, right, span = _window(local_window_size, is_causal)
    found = Visibility(
        mask=None if mask is None else _with_four_axes(checks.bool_mask(mask), "mask", given),
        query_lengths=_lengths(query_seq_lengths, "query_seq_lengths", given),
        key_lengths=_lengths(key_value_seq_lengths, "key_value_seq_lengths", given),
        query_segments=query_segments,
        key_segments=key_segments,
        offset=_offset(query_offset, given),
        left=left,
        right=right,
        span=span,
    )
    is_only_causal = right is not None and len(jax.tree.leaves(found)) == 1
    return dataclasses.replace(found, is_only_causal=is_only_causal)
