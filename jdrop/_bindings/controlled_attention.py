"""Flax's attention layers under `with_dropout` and `with_masks`.

Those layers test their rate and flag in Python, which no traced value passes. So for the length of
a call a layer is told only whether dropout may be on, and its attention function brings the rest.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jdrop._bindings.attention import dropout_mask
from jdrop._bindings.control import Control
from jdrop._bindings.conversion import AttentionFn
from jdrop._core.switch import Switch
from jdrop._packed import PackedMask

# Any rate above 0 makes the layer take a key.
_ON = 0.5


def switch_of(control: Control, rate: object, flag: Callable[[], object]) -> Switch:
    """A layer's switch. As in Flax, one that cannot drop is not asked for its flag."""
    switch = control.adjust(Switch.of_layer(rate, False, "dropout_rate"))
    return control.adjust(Switch.of_layer(rate, flag())) if switch.is_on else switch


def fields(
    attention_fn: AttentionFn, switch: Switch, sow: Callable[[PackedMask | None], None] | None
) -> dict[str, object]:
    """The fields that make a layer follow `switch`, if it is called with a flag of False."""
    if not switch.is_on:
        return {"dropout_rate": 0.0, "attention_fn": attention_fn}
    rate, flag = switch
    if flag is not False:
        rate = jnp.where(flag, 0, rate)

    @functools.wraps(attention_fn)  # Linen passes only the keywords that are in the signature.
    def controlled(query: Array, key: Array, value: Array, **keywords: Any) -> Array:
        if "dropout_rate" in keywords:
            keywords["dropout_rate"] = rate
        if sow is not None:
            bound = attention_fn.keywords if isinstance(attention_fn, functools.partial) else {}
            mask = dropout_mask(
                query,
                key,
                value,
                keywords["mask"],
                keywords["dropout_rng"],
                rate,
                deterministic=False,
                broadcast_dropout=keywords["broadcast_dropout"],
                axis_name=bound.get("axis_name"),
            )
            sow(mask)
        return attention_fn(query, key, value, **keywords)

    return {"dropout_rate": _ON, "attention_fn": controlled}
