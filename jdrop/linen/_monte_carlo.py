"""Monte Carlo dropout for Linen models."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from flax import linen as nn
from jax.typing import ArrayLike

from jdrop._bindings import layers, monte_carlo
from jdrop.linen._convert import Converted
from jdrop.linen._intercept import intercepting, overriding
from jdrop.linen._layer import Stochastic


def _set_flags(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if isinstance(module, nn.Dropout | nn.MultiHeadDotProductAttention | Stochastic):
        name, value = "deterministic", False
    elif isinstance(module, nn.BatchNorm):
        name, value = "use_running_average", True
    else:
        return call(*args, **kwargs)
    # Linen wants the flag in the call or in the field, never in both.
    signature = inspect.signature(context.orig_method)
    if name not in signature.parameters:
        with overriding(module, name, value):
            return call(*args, **kwargs)
    bound = signature.bind_partial(*args, **kwargs)
    bound.arguments[name] = value
    with overriding(module, name, None):
        return call(*bound.args, **bound.kwargs)


def _forward(model: Any, variables: Any, args: Any, kwargs: Any) -> Any:
    with intercepting(_set_flags, "monte carlo"):
        return model.apply(variables, *args, **kwargs)


def _run(
    summary: Any, key: Any, count: Any, model: Any, variables: Any, args: Any, kwargs: Any
) -> Any:
    key, given = layers.typed_key(key), kwargs.get("rngs")
    if not isinstance(given, Mapping):
        given = {} if given is None else {"params": given}
    rngs = {name: layers.typed_key(rng, f"rngs[{name!r}]") for name, rng in given.items()}
    kwargs = {**kwargs, "rngs": {"dropout": key, **rngs}}
    monte_carlo.refuse_legacy_keys(args, kwargs)
    return monte_carlo.run(summary, key, count, _forward, model, variables, args, kwargs)


def mc_samples(
    key: ArrayLike,
    model: nn.Module | Converted,
    variables: Any,
    /,
    *args: Any,
    num_samples: int,
    **kwargs: Any,
) -> Any:
    """Applies a model many times, with dropout on and BatchNorm in evaluation.

    That holds for Flax's layers and jdrop's, attention included, whatever flags the model
    passes to them.

    Args:
        key: The source of each sample's `"dropout"` key. It is also folded into the keys of
            `rngs=`, for other collections, and into any typed key among the arguments.
        model: A module, or the result of `convert`.
        variables: The model's variables.
        *args: The model's arguments.
        num_samples: How many times to apply it. The runs are a loop, compiled once.
        **kwargs: The keyword arguments of `model.apply`, such as `method=`.

    Returns:
        The model's outputs, each with a new first axis of size `num_samples`.

    Example:
        >>> import jdrop.linen
        >>> model, key = jdrop.linen.Dropout(0.5, deterministic=True), jax.random.key(0)
        >>> jdrop.linen.mc_samples(key, model, {}, jnp.ones(6), num_samples=10).shape
        (10, 6)

    Reference:
        Gal and Ghahramani, "Dropout as a Bayesian approximation", 2016.
    """
    return _run(monte_carlo.samples, key, num_samples, model, variables, args, kwargs)


def mc_moments(
    key: ArrayLike,
    model: nn.Module | Converted,
    variables: Any,
    /,
    *args: Any,
    num_samples: int,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """The mean and variance of `mc_samples`, in memory that does not grow with `num_samples`.

    The arguments are those of `mc_samples`.

    Returns:
        `(mean, variance)`, each shaped like the model's outputs, in float32 at least. The
        variance divides by `num_samples`, as `jnp.var` does.
    """
    return _run(monte_carlo.moments, key, num_samples, model, variables, args, kwargs)
