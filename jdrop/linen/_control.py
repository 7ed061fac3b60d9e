"""All of a Linen model's dropout at once: its rates, and its masks."""

import dataclasses

from flax import linen as nn
from jax.typing import ArrayLike

from jdrop._bindings.control import Change, Only, Request
from jdrop.linen._convert import Converted, convert


def _with(model: nn.Module | Converted, request: Request) -> Converted:
    if not isinstance(model, Converted):
        model = convert(model)
    plan = dataclasses.replace(model._plan, requests=(*model._plan.requests, request))
    return Converted(model.module, plan)


def with_dropout(
    model: nn.Module | Converted,
    *,
    rate: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    off: ArrayLike = False,
    only: Only | None = None,
) -> Converted:
    """Wraps a model so that every dropout rate is set, scaled or switched off.

    It reaches Flax's layers, which it converts, and jdrop's: attention and RNN cells too. The
    values may be traced, so call it inside `jit`, and a schedule or a sweep compiles once.

    Args:
        model: The outermost module, or a result of `convert` or `with_masks`. It is not changed.
        rate: The rate of every layer, in place of its own.
        scale: A factor for every layer's rate.
        off: If true, every layer acts as in evaluation. If false, each follows its own flag.
        only: A function of a layer's path and the layer, true for those to change.

    Returns:
        An object like `convert`'s, with the model's `apply`.

    Example:
        >>> import jdrop.linen
        >>> from flax import linen as nn
        >>> @jax.jit
        ... def predict(x, key, rate):
        ...     model = jdrop.linen.with_dropout(nn.Dropout(0.5), rate=rate)
        ...     return model.apply({}, x, deterministic=False, rngs={"dropout": key})
        >>> predict(jnp.ones(3), jax.random.key(0), 0.0)
        Array([1., 1., 1.], dtype=float32)
    """
    return _with(model, Request(Change.of(rate, scale, off), only))


def with_masks(model: nn.Module | Converted, *, only: Only | None = None) -> Converted:
    """Wraps a model so that its layers sow their masks, for `mutable="intermediates"` to return.

    It reaches the layers that `with_dropout` does. Each call that may drop adds a `PackedMask` to
    the layer's intermediate named `"mask"`.

    Args:
        model: The outermost module, or a result of `convert` or `with_dropout`. It is not changed.
        only: A function of a layer's path and the layer, true for those to record.

    Returns:
        An object like `convert`'s, with the model's `apply`.

    Example:
        >>> import jdrop.linen
        >>> from flax import linen as nn
        >>> model = jdrop.linen.with_masks(nn.Dropout(0.5, deterministic=False))
        >>> y, sown = model.apply({}, jnp.ones(6), rng=jax.random.key(0), mutable="intermediates")
        >>> bool((y == jnp.where(sown["intermediates"]["mask"][0].unpack(), 2, 0)).all())
        True
    """
    return _with(model, Request(None, only))
