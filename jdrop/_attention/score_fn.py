"""A user's `score_fn`, parted from the arrays that it closes over so that they get gradients."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import DTypeLike

ScoreFn = Callable[[Array, Array, Array, Array, Array], Array]


class Positions(NamedTuple):
    """int32 positions along the weights' four axes, each of which broadcasts against the logits."""

    batch: Array
    head: Array
    query: Array
    key: Array


def _fingerprint(jaxpr: core.Jaxpr) -> Hashable:
    numbers = {var: number for number, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atom(value: core.Var | core.Literal) -> Hashable:
        if isinstance(value, core.Literal):
            return value.aval, np.asarray(value.val).tobytes()
        return value.aval, numbers.setdefault(value, len(numbers))

    equations = tuple(
        (eqn.primitive, tuple(eqn.params.items()), tuple(map(atom, [*eqn.invars, *eqn.outvars])))
        for eqn in jaxpr.eqns
    )
    return equations, tuple(map(atom, jaxpr.outvars))


@dataclasses.dataclass(frozen=True)
class Program:
    """A score function of scalars. Two that compute the same are equal, so `jit` compiles one."""

    fingerprint: Hashable
    jaxpr: core.ClosedJaxpr = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedScoreFn:
    """A score function whose leaves are the arrays that it closed over."""

    arrays: tuple[Array, ...]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, logits: Array, at: Positions) -> Array:
        """Scores logits of any shape. The positions have their rank, or are scalars."""
        on_scalars = functools.partial(core.jaxpr_as_fun(self.program.jaxpr), *self.arrays)
        return _elementwise(lambda *scalars: on_scalars(*scalars)[0], logits, *at)


def _elementwise(function: Callable[..., Array], logits: Array, *positions: Array) -> Array:
    """Maps over every axis. Work on positions alone is not repeated along axes that they lack."""
    if not logits.ndim:
        return function(logits, *positions)
    axes = [0 if x.ndim and x.shape[0] != 1 else None for x in positions]
    parts = [x.squeeze(0) if x.shape[:1] == (1,) else x for x in positions]
    return jax.vmap(functools.partial(_elementwise, function), (0, *axes))(logits, *parts)


def trace(score_fn: ScoreFn, dtype: DTypeLike) -> TracedScoreFn:
    """Traces `score_fn` for logits of `dtype`."""
    scalars = [np.zeros((), dtype), *[np.int32(0)] * 4]
    # A new function each time, or JAX would reuse a trace whose closure has since changed.
    traced = jax.make_jaxpr(lambda *args: score_fn(*args))(*scalars)

    def with_arrays_first(arrays: list[Array], *args: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays, *args)

    closed = jax.make_jaxpr(with_arrays_first)(traced.consts, *scalars)
    return TracedScoreFn(tuple(traced.consts), Program(_fingerprint(closed.jaxpr), closed))
