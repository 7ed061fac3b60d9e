"""A user's `score_fn`, parted from the arrays that it closes over so that they get gradients."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jdrop._attention.program import Program
from jdrop._core import checks

ScoreFn = Callable[[Array, Array, Array, Array, Array], Array]

_PROBE = (2, 3, 5, 7)


class Positions(NamedTuple):
    """int32 positions along the weights' four axes, each of which broadcasts against the logits."""

    batch: Array
    head: Array
    query: Array
    key: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedScoreFn:
    """A score function whose leaves are the arrays that it closed over."""

    arrays: tuple[Array, ...]
    value: Program = dataclasses.field(metadata={"static": True})
    """From the arrays, one logit and its positions, to its score."""
    tangent: Program = dataclasses.field(metadata={"static": True})
    """From the same and the tangents of those that are floating-point, to the score's."""

    def __call__(self, logits: Array, at: Positions) -> Array:
        """Scores logits of any shape. The positions have their rank, or are scalars."""
        return _score(self.value, self.tangent, self.arrays, logits, at)


def _floats(arrays: Sequence[Array]) -> list[Array]:
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]


def _elementwise(function: Callable[..., Array], *operands: Array) -> Array:
    """Maps over every axis. Work on positions alone is not repeated along axes that they lack."""
    if not operands[0].ndim:
        return function(*operands)
    varies = [x.ndim and x.shape[0] == operands[0].shape[0] for x in operands]
    parts = [x if v or not x.ndim else x[0] for x, v in zip(operands, varies, strict=True)]
    axes = [0 if v else None for v in varies]
    return jax.vmap(functools.partial(_elementwise, function), axes)(*parts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _score(
    value: Program, tangent: Program, arrays: Sequence[Array], logits: Array, at: Positions
) -> Array:
    return _elementwise(functools.partial(value, *arrays), logits, *at)


@_score.defjvp
def _score_and_tangent(
    value: Program,
    tangent: Program,
    primals: tuple[Sequence[Array], Array, Positions],
    tangents: tuple[Sequence[Array], Array, Positions],
) -> tuple[Array, Array]:
    (arrays, logits, at), (d_arrays, d_logits, _) = primals, tangents

    def one(logit: Array, d_logit: Array, *positions: Array) -> Array:
        return tangent(*arrays, logit, *positions, *_floats(d_arrays), d_logit)

    return _score(value, tangent, *primals), _elementwise(one, logits, d_logits, *at)


def _check_result(score_fn: ScoreFn, dtype: DTypeLike) -> None:
    shapes = np.where(np.eye(len(_PROBE)), _PROBE, 1).tolist()
    positions = [jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes]
    result = jax.eval_shape(
        lambda *args: score_fn(*args), jax.ShapeDtypeStruct(_PROBE, dtype), *positions
    )
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"score_fn must return one array of logits, got {checks.describe(result)}.")
    if result.shape != _PROBE:
        raise ValueError(
            f"score_fn must return the logits' shape: for {_PROBE} it gave {result.shape}. "
            "Make it elementwise, as in `logits + term`."
        )
    if result.dtype != dtype:
        raise TypeError(
            f"score_fn must return the logits' dtype, {np.dtype(dtype)}; got {result.dtype}. Use "
            ".astype(logits.dtype), or jnp.where(visible, logits, -jnp.inf) to hide keys."
        )


def trace(score_fn: ScoreFn, dtype: DTypeLike) -> TracedScoreFn:
    """Checks `score_fn`, and traces it for logits of `dtype`."""
    if not callable(score_fn):
        raise TypeError(
            "score_fn must be a function (logits, batch, head, query, key) -> logits, got "
            f"{checks.describe(score_fn)}. Pass an array as bias."
        )
    _check_result(score_fn, dtype)
    scalars = [jnp.zeros((), dtype), *[jnp.zeros((), np.int32)] * 4]
    try:
        # A new function each time, or JAX would reuse a trace whose closure has since changed.
        traced = jax.make_jaxpr(lambda *args: score_fn(*args))(*scalars)
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"score_fn must be elementwise, but it fails on a single logit: {error}"
        ) from error
    inputs, count = [jnp.asarray(x) for x in traced.consts] + scalars, len(traced.consts)

    def value(*inputs: Array) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, inputs[:count], *inputs[count:])[0]

    def tangent(*both: Array) -> Array:
        primals, given = both[: len(inputs)], iter(both[len(inputs) :])
        tangents = [
            next(given) if _floats([x]) else np.zeros(x.shape, jax.dtypes.float0) for x in primals
        ]
        return jax.jvp(value, primals, tuple(tangents))[1]

    return TracedScoreFn(
        tuple(inputs[:count]),
        Program.of(value, inputs),
        Program.of(tangent, inputs + _floats(inputs)),
    )
