"""Monte Carlo dropout for any model: the loop over samples, and their moments."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._bindings import layers
from jdrop._core import checks

Sample = Callable[[Any], Any]
Summary = Callable[[Sample, int], Any]


def samples(sample: Sample, count: int) -> Any:
    """Every sample, along a new first axis."""
    return lax.scan(lambda number, _: (number + 1, sample(number)), np.uint32(0), length=count)[1]


def moments(sample: Sample, count: int) -> tuple[Any, Any]:
    """The mean and the variance by Welford's update, which holds one sample at a time."""

    def update(carry: tuple[Any, list[Array], list[Array]], _: None) -> tuple[Any, None]:
        number, means, squares = carry
        new_means, new_squares = [], []
        for y, mean, square in zip(jax.tree.leaves(sample(number)), means, squares, strict=True):
            step, seen = y.astype(mean.dtype) - mean, number.astype(square.dtype)
            new_means.append(mean + step / (seen + 1))
            new_squares.append(square + (step * (seen / (seen + 1)) * step.conj()).real)
        return (number + 1, new_means, new_squares), None

    # Only this sample's type is used, sharding included, so XLA never computes it.
    outputs, structure = jax.tree.flatten(sample(np.uint32(0)))
    zeros = [jnp.zeros_like(y, jnp.promote_types(y.dtype, np.float32)) for y in outputs]
    first = np.uint32(0), zeros, [zero.real for zero in zeros]
    (_, means, squares), _ = lax.scan(update, first, length=count)
    variances = [total / count for total in squares]
    return jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, variances)


def _refresh(leaf: Array | None, salt: Array) -> Array | None:
    """Folds `salt` into an array of typed keys. Keys that were equal stay equal."""
    if leaf is None or not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    fold = jax.random.fold_in
    for _ in leaf.shape:
        fold = jax.vmap(fold, in_axes=(0, None))
    return fold(leaf, salt)


def _summarize(key: Array, arrays: list[Array | None], plan: tuple[Any, ...]) -> Any:
    summary, forward, count, structure, statics = plan
    first_salt = jax.random.bits(key, dtype=np.uint32)

    @jax.jit  # So that the model is traced once.
    def sample(number: Array) -> Any:
        fresh = [_refresh(array, first_salt + number) for array in arrays]
        leaves = [s[1] if s else array for array, s in zip(fresh, statics, strict=True)]
        return forward(*structure.unflatten(leaves))

    return summary(sample, count)


_summarize_cached = jax.jit(_summarize, static_argnames="plan")


def refuse_legacy_keys(*arguments: Any) -> None:
    """A legacy key looks like data, so it would stay fixed and give every sample one mask."""
    for leaf in jax.tree.leaves(arguments):
        if getattr(leaf, "dtype", None) == np.uint32 and leaf.shape == (2,):
            raise TypeError(
                "One of the model's arguments is a uint32 array of shape (2,). If it is a legacy "
                "PRNG key, pass jax.random.wrap_key_data(key) or use rngs=. If it is data, cast "
                "it to int32."
            )


def run(
    summary: Summary, key: Any, num_samples: Any, forward: Callable[..., Any], *operands: Any
) -> Any:
    """Summarizes `forward(*operands)` over samples, each with fresh keys among the operands."""
    key, count = layers.typed_key(key), checks.integer(num_samples, "num_samples", least=1)
    leaves, structure = jax.tree.flatten(operands)
    arrays = [leaf if isinstance(leaf, Array | np.ndarray) else None for leaf in leaves]
    # The type keeps 1, 1.0 and True apart in jit's cache.
    pairs = zip(leaves, arrays, strict=True)
    statics = tuple((type(leaf), leaf) if array is None else () for leaf, array in pairs)
    plan = summary, forward, count, structure, statics
    try:
        hash(plan)
    except TypeError:  # Such as a Linen module with an array in a field.
        return jax.jit(functools.partial(_summarize, plan=plan))(key, arrays)
    return _summarize_cached(key, arrays, plan)
