"""Monte Carlo dropout for NNX models."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import layers
from jdrop._bindings.monte_carlo import summaries
from jdrop._bindings.monte_carlo.sampling import PyTree, summarize
from jdrop.linen._monte_carlo_flags import overruling_flags as overruling_linen_flags
from jdrop.nnx._monte_carlo_flags import overrule_flags

Method = str | Callable[..., PyTree]


def _on_any_copy(method: Method, model: nnx.Module) -> Method:
    """`method` in a form that reaches the copy of `model`, and the subclass that it is given."""
    if inspect.ismethod(method) and method.__self__ is model:
        method = method.__func__
    names = (name for name in dir(type(model)) if getattr(type(model), name, None) is method)
    return next(names, method)


def _summarize(
    summary: summaries.Summary,
    key: ArrayLike,
    num_samples: int,
    model: nnx.Module,
    method: Method,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[PyTree]:
    rngs = kwargs.get("rngs")
    if isinstance(rngs, Array | np.ndarray) and rngs.dtype == np.uint32:
        kwargs["rngs"] = layers.typed_key(rngs, "rngs")  # Only typed keys are refreshed.
    method = _on_any_copy(method, model)
    graphdef, state = nnx.split((model, args, kwargs), graph=True)

    def forward(state: nnx.State) -> PyTree:
        with overruling_linen_flags():  # For Linen modules inside nnx.bridge.ToNNX.
            model, args, kwargs = copy = nnx.merge(graphdef, state, copy=True)
            overrule_flags(copy)
            if isinstance(method, str):
                return getattr(model, method)(*args, **kwargs)
            return method(model, *args, **kwargs)

    return summarize(summary, layers.typed_key(key), num_samples, forward, state)


def mc_samples(
    key: ArrayLike,
    model: nnx.Module,
    /,
    *args: Any,
    num_samples: int,
    method: Method = "__call__",
    **kwargs: Any,
) -> PyTree:
    """Runs a model many times, with dropout on and BatchNorm in evaluation.

    In every module of the model, Flax's or your own, `deterministic` is False and
    `use_running_average` is True, as an attribute and as an argument of a method. The model is
    not changed: no stream advances.

    Args:
        key: Each sample folds it into the model's streams, and into any `nnx.Rngs` or typed
            key among the arguments.
        model: The model, in either mode.
        *args: The model's arguments.
        num_samples: How many times to run it. The runs are one compiled loop.
        method: The method's name, or a function that takes the model first.
        **kwargs: The model's keyword arguments.

    Returns:
        The model's outputs, each with a new first axis of size `num_samples`.

    Raises:
        ValueError: If no output depends on the sample's key.
        TypeError: If an output depends on a key that cannot be refreshed.

    Example:
        >>> import jdrop.nnx
        >>> from flax import nnx
        >>> model = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))
        >>> jdrop.nnx.mc_samples(jax.random.key(0), model, jnp.ones(6), num_samples=10).shape
        (10, 6)

    Reference:
        Gal and Ghahramani, "Dropout as a Bayesian approximation", 2016.
    """
    (samples,) = _summarize(summaries.samples, key, num_samples, model, method, args, kwargs)
    return samples


def mc_moments(
    key: ArrayLike,
    model: nnx.Module,
    /,
    *args: Any,
    num_samples: int,
    method: Method = "__call__",
    **kwargs: Any,
) -> tuple[PyTree, PyTree]:
    """The mean and variance of `mc_samples`, in memory that does not grow with `num_samples`.

    The arguments are those of `mc_samples`.

    Returns:
        `(mean, variance)`, each shaped like the model's outputs, in float32 at least. The
        variance divides by `num_samples`, as `jnp.var` does.
    """
    mean, variance = _summarize(summaries.moments, key, num_samples, model, method, args, kwargs)
    return mean, variance
