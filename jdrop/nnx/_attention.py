"""Replacements for NNX's attention functions, with their signatures."""

from flax import nnx
from flax.nnx.nn import attention as flax_attention
from flax.nnx.nn import dtypes
from flax.typing import PrecisionLike, PromoteDtypeFn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdrop._attention.attend import Implementation
from jdrop._attention.score_fn import ScoreFn
from jdrop._bindings.attention import WeightsDropout, attention, dense_mask
from jdrop._core.meshes import AxisName


def dot_product_attention_weights(
    query: Array,
    key: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: ArrayLike = 0.0,
    deterministic: ArrayLike = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: nnx.Module | None = None,
    promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
    is_causal: bool = False,
    *,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """NNX's function of this name, with jdrop's dropout. It stores all the weights."""
    weights = flax_attention.dot_product_attention_weights(
        query,
        key,
        bias,
        mask,
        dtype=dtype,
        precision=precision,
        module=module,
        promote_dtype=promote_dtype,
        is_causal=is_causal,
    )
    dropout = WeightsDropout(
        dropout_rng, dropout_rate, deterministic, broadcast_dropout, axis_name, forward_mode
    )
    return dropout.apply(weights)


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: ArrayLike = 0.0,
    deterministic: ArrayLike = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: nnx.Module | None = None,
    promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
    is_causal: bool = False,
    *,
    force_fp32_for_softmax: bool = False,
    score_fn: ScoreFn | None = None,
    query_offset: ArrayLike | None = None,
    implementation: Implementation = None,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """`jdrop.dot_product_attention` as the `attention_fn` of `nnx.MultiHeadAttention`.

    The arguments are those of `nnx.dot_product_attention`, and so is the result for a row that
    sees no key: the mean of the values. Bind the keyword-only ones with `functools.partial`.
    `force_fp32_for_softmax` keeps the logits and the output in float32, as in Linen. The others
    are `jdrop.dot_product_attention`'s, but when decoding `query_offset` follows the cache.
    """
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    if module is not None:
        seen = dense_mask(query, key, mask, is_causal, score_fn, query_offset)
        dot_product_attention_weights(query, key, bias, seen, precision=precision, module=module)
    dropout = WeightsDropout(
        dropout_rng, dropout_rate, deterministic, broadcast_dropout, axis_name, forward_mode
    )
    return attention(
        query,
        key,
        value,
        bias,
        mask,
        dropout,
        precision=precision,
        is_causal=is_causal,
        force_fp32_for_softmax=force_fp32_for_softmax,
        score_fn=score_fn,
        query_offset=query_offset,
        implementation=implementation,
    )
