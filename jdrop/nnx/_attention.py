"""Replacements for NNX's attention functions, with their signatures."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from flax.nnx.nn import attention as flax_attention
from flax.nnx.nn import dtypes
from flax.typing import PrecisionLike
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdrop._bindings.attention import attention, drop_weights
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
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
    *,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """NNX's function of this name, with jdrop's dropout. It stores all the weights."""
    weights = flax_attention.dot_product_attention_weights(
        *(query, key, bias, mask),
        dtype=dtype,
        precision=precision,
        module=module,
        promote_dtype=promote_dtype,
        is_causal=is_causal,
    )
    return drop_weights(
        *(weights, dropout_rng, dropout_rate, deterministic),
        broadcast_dropout=broadcast_dropout,
        axis_name=axis_name,
        forward_mode=forward_mode,
    )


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
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
    *,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """`jdrop.dot_product_attention` as the `attention_fn` of `nnx.MultiHeadAttention`.

    The arguments are those of `nnx.dot_product_attention`. Bind `axis_name` or
    `forward_mode` with `functools.partial`. The weights are stored only to be sown.
    """
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    if module is not None:
        dot_product_attention_weights(
            query, key, bias, mask, precision=precision, module=module, is_causal=is_causal
        )
    return attention(
        *((query, key, value), bias, mask, dropout_rng, dropout_rate, deterministic),
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        is_causal=is_causal,
        axis_name=axis_name,
        forward_mode=forward_mode,
    )
