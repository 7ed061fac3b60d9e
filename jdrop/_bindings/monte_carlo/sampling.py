"""Running a model once for each sample, with fresh keys."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jdrop._bindings.monte_carlo.randomness import check_randomness
from jdrop._bindings.monte_carlo.reuse import jit_once
from jdrop._bindings.monte_carlo.summaries import Summary
from jdrop._core import checks

PyTree = Any


def _refresh(array: Array, salt: Array) -> Array:
    """Folds `salt` into an array of typed keys. Keys that were equal stay equal."""
    if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array
    fold = jax.random.fold_in
    for _ in array.shape:
        fold = jax.vmap(fold, in_axes=(0, None))
    return fold(array, salt)


def summarize(
    summary: Summary,
    key: Array,
    num_samples: int,
    forward: Callable[[PyTree], PyTree],
    operands: PyTree,
) -> list[PyTree]:
    """The statistics of `forward(operands)` over samples, each with fresh keys in `operands`."""
    count = checks.integer(num_samples, "num_samples", least=1)
    leaves, structure = jax.tree.flatten(operands)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Array | np.ndarray)]

    def one_sample(salt: Array, *arrays: Array) -> PyTree:
        fresh = list(leaves)
        for place, array in zip(places, arrays, strict=True):
            fresh[place] = _refresh(array, salt)
        return forward(jax.tree.unflatten(structure, fresh))

    inputs = [jax.random.bits(key, dtype=np.uint32), *(leaves[place] for place in places)]
    program, outputs = jax.make_jaxpr(one_sample, return_shape=True)(*inputs)
    check_randomness(program)

    def run(first_salt: Array, *arrays: Array) -> list[list[Array]]:
        model = jax.jit(jaxpr_as_fun(program))
        return summary(lambda number: model(first_salt + number, *arrays), count)

    statistics = jit_once(run, program, inputs)(*inputs)
    return [jax.tree.unflatten(jax.tree.structure(outputs), each) for each in statistics]
