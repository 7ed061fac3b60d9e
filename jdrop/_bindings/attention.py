"""Attention in Flax's conventions, for NNX and Linen alike."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jdrop._attention.api import dot_product_attention
from jdrop._core import checks
from jdrop._core.switch import Switch
from jdrop._dropout.dropout import dropout


def _check_dropout(rng: Any, rate: Any, deterministic: Any) -> None:
    """Raises under Flax's names for the arguments."""
    switch = Switch.of(rate, deterministic, "dropout_rate")
    switch.key_to_draw_with(checks.key(rng, "dropout_rng"), "dropout_rng")


def attention(
    operands: tuple[Array, Array, Array],
    bias: Any,
    mask: Any,
    rng: Any,
    rate: Any,
    deterministic: Any,
    **options: Any,
) -> Array:
    """`dot_product_attention` with a mask of any dtype and any number of batch axes."""
    _check_dropout(rng, rate, deterministic)
    if mask is not None:
        mask = checks.array(mask, "mask").astype(bool)
    batch = operands[0].shape[:-3]

    def one_batch_axis(name: str, x: Any) -> Array | None:
        if x is None or len(batch) < 2 or jnp.ndim(x) < 4:
            return x
        checks.broadcasts(f"{name}'s batch", x.shape[:-3], batch)
        if math.prod(x.shape[:-3]) != 1:
            x = jnp.broadcast_to(x, batch + x.shape[-3:])
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    arrays: Any = map(
        one_batch_axis, ("query", "key", "value", "bias", "mask"), (*operands, bias, mask)
    )
    out = dot_product_attention(
        *arrays, dropout_key=rng, dropout_rate=rate, deterministic=deterministic, **options
    )
    return out.reshape(batch + out.shape[-3:])


def drop_weights(
    weights: Array,
    rng: Any,
    rate: Any,
    deterministic: Any,
    *,
    broadcast_dropout: bool,
    axis_name: Any,
    forward_mode: bool,
) -> Array:
    """Drops stored weights, under the mask that `attention` uses."""
    _check_dropout(rng, rate, deterministic)
    if broadcast_dropout and axis_name is None:
        axis_name = ()
    return dropout(
        rng,
        weights,
        rate,
        broadcast_dims=range(weights.ndim - 2) if broadcast_dropout else (),
        deterministic=deterministic,
        axis_name=axis_name,
        forward_mode=forward_mode,
    )[0]
