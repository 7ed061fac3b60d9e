"""Replacements for Linen's attention functions, with their signatures."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import linen
from flax.linen.dtypes import promote_dtype
from flax.typing import PrecisionLike
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdrop._bindings.attention import attention, drop_weights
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
        *(query, key, bias, mask),
        dtype=dtype,
        precision=precision,
        module=module,
        force_fp32_for_softmax=force_fp32_for_softmax,
        einsum_dot_general=einsum_dot_general,
        einsum=einsum,
    )
    return drop_weights(
        *(weights, dropout_rng, dropout_rate, deterministic),
        broadcast_dropout=broadcast_dropout,
        axis_name=axis_name,
        forward_mode=forward_mode,
    )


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
    *,
    qk_attn_weights_einsum: Product = None,
    attn_weights_value_einsum: Product = None,
    is_causal: bool = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """`jdrop.dot_product_attention` as the `attention_fn` of `linen.MultiHeadAttention`.

    The arguments are those of `linen.dot_product_attention`. Bind `is_causal`, `axis_name`
    or `forward_mode` with `functools.partial`. The softmax is always in float32 at least,
    and the weights are stored only to be sown or to pass through custom einsums.
    """
    if (qk_attn_weights_einsum is None) != (attn_weights_value_einsum is None):
        raise ValueError("Give both qk_attn_weights_einsum and attn_weights_value_einsum, or none.")
    query, key, value = promote_dtype(query, key, value, dtype=dtype)
    if module is not None or qk_attn_weights_einsum is not None:
        if is_causal:
            causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
            mask = causal if mask is None else jnp.logical_and(mask, causal)
        weights = dot_product_attention_weights(
            *(query, key, bias, mask, broadcast_dropout, dropout_rng, dropout_rate, deterministic),
            precision=precision,
            module=module,
            force_fp32_for_softmax=force_fp32_for_softmax,
            einsum=qk_attn_weights_einsum,
            axis_name=axis_name,
            forward_mode=forward_mode,
        )
        if attn_weights_value_einsum is not None:
            return attn_weights_value_einsum("...hqk,...khd->...qhd", weights, value)
    return attention(
        *((query, key, value), bias, mask, dropout_rng, dropout_rate, deterministic),
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        is_causal=is_causal,
        axis_name=axis_name,
        forward_mode=forward_mode,
    )
