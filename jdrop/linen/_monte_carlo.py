"""Monte Carlo dropout for Linen models."""

from collections.abc import Mapping
from typing import Any

from flax import linen as nn
from flax.typing import VariableDict
from jax.typing import ArrayLike

from jdrop._bindings import layers
from jdrop._bindings.monte_carlo import summaries
from jdrop._bindings.monte_carlo.sampling import PyTree, summarize
from jdrop._core import checks
from jdrop.linen._convert import Converted
from jdrop.linen._monte_carlo_flags import overruling_flags


def _summarize(
    summary: summaries.Summary,
    key: ArrayLike,
    num_samples: int,
    model: nn.Module | Converted,
    variables: VariableDict,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[PyTree]:
    if not isinstance(model, nn.Module | Converted):
        raise TypeError(
            f"model must be a flax.linen.Module or the result of convert, got "
            f"{checks.describe(model)}. Pass the key, the module, then its variables."
        )
    key, given = layers.typed_key(key), kwargs.get("rngs")
    if not isinstance(given, Mapping):
        given = {} if given is None else {"params": given}
    rngs = {name: layers.typed_key(rng, f"rngs[{name!r}]") for name, rng in given.items()}
    kwargs = {**kwargs, "rngs": {"dropout": key, **rngs}}

    def forward(operands: PyTree) -> PyTree:
        variables, args, kwargs = operands
        with overruling_flags():
            return model.apply(variables, *args, **kwargs)

    return summarize(summary, key, num_samples, forward, (variables, args, kwargs))


def mc_samples(
    key: ArrayLike,
    model: nn.Module | Converted,
    variables: VariableDict,
    /,
    *args: Any,
    num_samples: int,
    **kwargs: Any,
) -> PyTree:
    """Applies a model many times, with dropout on and BatchNorm in evaluation.

    In every module, Flax's or your own, `deterministic` is False and `use_running_average` is
    True, as a field and as an argument of a method.

    Args:
        key: The source of each sample's `"dropout"` key. It is also folded into the keys of
            `rngs=`, for other collections, and into any typed key among the arguments.
        model: A module, or the result of `convert`.
        variables: The model's variables.
        *args: The model's arguments.
        num_samples: How many times to apply it. The runs are one compiled loop.
        **kwargs: The keyword arguments of `model.apply`, such as `method=`.

    Returns:
        The model's outputs, each with a new first axis of size `num_samples`.

    Raises:
        ValueError: If no output depends on the sample's key.
        TypeError: If an output depends on a key that cannot be refreshed.

    Example:
        >>> import jdrop.linen
        >>> model, key = jdrop.linen.Dropout(0.5, deterministic=True), jax.random.key(0)
        >>> jdrop.linen.mc_samples(key, model, {}, jnp.ones(6), num_samples=10).shape
        (10, 6)

    Reference:
        Gal and Ghahramani, "Dropout as a Bayesian approximation", 2016.
    """
    (samples,) = _summarize(summaries.samples, key, num_samples, model, variables, args, kwargs)
    return samples


def mc_moments(
    key: ArrayLike,
    model: nn.Module | Converted,
    variables: VariableDict,
    /,
    *args: Any,
    num_samples: int,
    **kwargs: Any,
) -> tuple[PyTree, PyTree]:
    """The mean and variance of `mc_samples`, in memory that does not grow with `num_samples`.

    The arguments are those of `mc_samples`.

    Returns:
        `(mean, variance)`, each shaped like the model's outputs, in float32 at least. The
        variance divides by `num_samples`, as `jnp.var` does.
    """
    mean, variance = _summarize(summaries.moments, key, num_samples, model, variables, args, kwargs)
    return mean, variance
