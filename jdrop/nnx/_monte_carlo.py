"""Monte Carlo dropout for NNX models."""

import functools
from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import layers, monte_carlo
from jdrop.nnx._layer import Stochastic

Method = str | Callable[..., Any]

_FLAGS = {"deterministic": False, "use_running_average": True}
_FLAGGED = (nnx.Dropout, nnx.MultiHeadAttention, nnx.BatchNorm, Stochastic)


@functools.cache
def _pinned(cls: Any) -> type:
    """A subclass that overrules the flags given to its call, which would win over its own."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _FLAGS.get(name, value) for name, value in kwargs.items()}
        return cls.__call__(self, *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call})


def _forward(graphdef: Any, state: Any, method: Method) -> Any:
    model, args, kwargs = copy = nnx.merge(graphdef, state, copy=True)
    for _, node in list(nnx.iter_graph(copy, graph=True)):
        if isinstance(node, nnx.Module):
            for name in _FLAGS.keys() & vars(node).keys():
                setattr(node, name, _FLAGS[name])
        if isinstance(node, _FLAGGED):
            node.__class__ = _pinned(type(node))
    if isinstance(method, str):
        return getattr(model, method)(*args, **kwargs)
    return method(model, *args, **kwargs)


def _run(
    summary: Any, key: Any, count: Any, method: Method, model: Any, args: Any, kwargs: Any
) -> Any:
    if isinstance(kwargs.get("rngs"), Array):  # Only typed keys are refreshed.
        kwargs["rngs"] = layers.typed_key(kwargs["rngs"], "rngs")
    monte_carlo.refuse_legacy_keys(args, kwargs)
    if getattr(method, "__self__", None) is model:  # A bound method would run the original.
        method = method.__func__  # type: ignore[union-attr]
    graphdef, state = nnx.split((model, args, kwargs), graph=True)
    return monte_carlo.run(summary, key, count, _forward, graphdef, state, method)


def mc_samples(
    key: ArrayLike,
    model: nnx.Module,
    /,
    *args: Any,
    num_samples: int,
    method: Method = "__call__",
    **kwargs: Any,
) -> Any:
    """Runs a model many times, with dropout on and BatchNorm in evaluation.

    That holds for Flax's layers and jdrop's, attention included, whatever flags the model holds
    or passes to them. The model is not changed: no stream advances.

    Args:
        key: Each sample folds it into the model's streams, and into any `nnx.Rngs` or typed
            key among the arguments.
        model: The model, in either mode.
        *args: The model's arguments.
        num_samples: How many times to run it. The runs are a loop, compiled once.
        method: The method's name, or a function that takes the model first.
        **kwargs: The model's keyword arguments.

    Returns:
        The model's outputs, each with a new first axis of size `num_samples`.

    Example:
        >>> import jdrop.nnx
        >>> from flax import nnx
        >>> model = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))
        >>> jdrop.nnx.mc_samples(jax.random.key(0), model, jnp.ones(6), num_samples=10).shape
        (10, 6)

    Reference:
        Gal and Ghahramani, "Dropout as a Bayesian approximation", 2016.
    """
    return _run(monte_carlo.samples, key, num_samples, method, model, args, kwargs)


def mc_moments(
    key: ArrayLike,
    model: nnx.Module,
    /,
    *args: Any,
    num_samples: int,
    method: Method = "__call__",
    **kwargs: Any,
) -> tuple[Any, Any]:
    """The mean and variance of `mc_samples`, in memory that does not grow with `num_samples`.

    The arguments are those of `mc_samples`.

    Returns:
        `(mean, variance)`, each shaped like the model's outputs, in float32 at least. The
        variance divides by `num_samples`, as `jnp.var` does.
    """
    return _run(monte_carlo.moments, key, num_samples, method, model, args, kwargs)
