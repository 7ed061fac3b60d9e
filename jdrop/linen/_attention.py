"""Replacements for Linen's attention functions, with their signatures."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from flax import linen
from flax.linen.dtypes import promote_dtype
from flax.typing import PrecisionLike
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdrop._attention.attend import Implementation, declined
from jdrop._attention.score_fn import ScoreFn
from jdrop._bindings.attention import WeightsDropout, attention, dense_mask
from jdrop._core.meshes import AxisName

Product = Callable[..., Array] | None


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
    module: linen.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Product = None,
    einsum: Product = None,
    *,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """Linen's function of this name, with jdrop's dropout. It stores all the weights."""
    weights = linen.dot_product_attention_weights(
        query,
        key,
        bias,
        mask,
        dtype=dtype,
        precision=precision,
        module=module,
        force_fp32_for_softmax=force_fp32_for_softmax,
        einsum_dot_general=einsum_dot_general,
        einsum=einsum,
    )
    dropout = WeightsDropout(
        dropout_rng, dropout_rate, deterministic, broadcast_dropout, axis_name, forward_mode
    )
    return dropout.apply(weights)


# Linen passes only the keywords that it finds in the signature, so each one is spelled out.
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
    module: linen.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Product = None,
    qk_attn_weights_einsum: Product = None,
    attn_weights_value_einsum: Product = None,
    *,
    is_causal: bool = False,
    score_fn: ScoreFn | None = None,
    query_offset: ArrayLike | None = None,
    implementation: Implementation = None,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """`jdrop.dot_product_attention` as the `attention_fn` of `linen.MultiHeadAttention`.

    The arguments are those of `linen.dot_product_attention`, and so is the result for a row that
    sees no key: the mean of the values. Bind the keyword-only ones with `functools.partial`. They
    are `jdrop.dot_product_attention`'s, but when decoding `query_offset` follows the cache. The
    weights are stored only to be sown or to pass through custom products.
    """
    if (qk_attn_weights_einsum is None) != (attn_weights_value_einsum is None):
        raise ValueError("Give both qk_attn_weights_einsum and attn_weights_value_einsum, or none.")
    has_custom_products = qk_attn_weights_einsum is not None or einsum_dot_general is not None
    if has_custom_products and implementation not in (None, "xla"):
        raise declined(implementation, "it cannot use custom einsums or einsum_dot_general")
    query, key, value = promote_dtype(query, key, value, dtype=dtype)
    dropout = WeightsDropout(
        dropout_rng, dropout_rate, deterministic, broadcast_dropout, axis_name, forward_mode
    )
    if module is not None or has_custom_products:
        weights = linen.dot_product_attention_weights(
            query,
            key,
            bias,
            dense_mask(query, key, mask, is_causal, score_fn, query_offset),
            precision=precision,
            module=module,
            force_fp32_for_softmax=force_fp32_for_softmax,
            einsum_dot_general=einsum_dot_general,
            einsum=qk_attn_weights_einsum,
        )
    if has_custom_products:
        einsum = attn_weights_value_einsum or functools.partial(
            jnp.einsum, precision=precision, _dot_general=einsum_dot_general or lax.dot_general
        )
        return einsum("...hqk,...khd->...qhd", dropout.apply(weights), value)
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
