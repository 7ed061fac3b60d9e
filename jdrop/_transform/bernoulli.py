"""Recognising `jax.random.bernoulli` in a traced program, whatever transforms have done to it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.extend import core

from jdrop._transform.programs import Atom, type_of

_LONGEST_KEY_BYTES = 16
# What JAX puts between the probability and its comparison. `sub` comes from mode="high".
_CARRIES_PROBABILITY = {"broadcast_in_dim", "convert_element_type", "pvary", "reshard", "sub"}

SPLIT = (
    "a transform has split it in two, as jax.grad does to a loop that keeps its key and changes "
    "its probability (put jdrop.convert inside jax.grad)"
)


class Bernoulli(NamedTuple):
    """One call's operands. Under `vmap` the key has batch axes."""

    key: Atom | None
    probability: Atom | None
    shape: tuple[int, ...]
    """The shape that each key draws."""
    key_axes: tuple[int, ...]
    """The order in which the key's axes lead the result."""
    obstacle: str | None
    """Why jdrop cannot draw it, if it cannot."""


def sampler(eqn: core.JaxprEqn) -> str | None:
    """The name of the `jax.random` function that an equation calls, if it calls one."""
    if eqn.primitive is not core.primitives.jit_p:
        return None
    source = eqn.params["jaxpr"].jaxpr.debug_info.func_filename
    is_jax = source == jax.random.bernoulli.__code__.co_filename
    return eqn.params["name"].lstrip("_") if is_jax else None


def _flattened(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _flattened(inner)


def _key_axes(steps: list[core.JaxprEqn], key_shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Nested `vmap`s transpose the random numbers. Axes of size 1 have no order."""
    order = [axis for axis, length in enumerate(key_shape) if length != 1]
    for step in steps:
        if step.primitive.name == "transpose" and (old := type_of(step.invars[0])).size >= size:
            long = [axis for axis, length in enumerate(old.shape) if length != 1][: len(order)]
            order = [order[long.index(axis)] for axis in step.params["permutation"] if axis in long]
    return (*order, *(axis for axis, length in enumerate(key_shape) if length == 1))


def read(eqn: core.JaxprEqn) -> Bernoulli | None:
    """The draw in an equation whose `sampler` is "bernoulli", or `None` if it draws nothing.

    Operands are found by data flow: differentiating a `scan` moves a draw's constants out of the
    loop, into a second equation of the same name, and passes them back in.
    """
    body = eqn.params["jaxpr"].jaxpr
    steps = list(_flattened(body))
    bits = [step for step in steps if step.primitive.name == "random_bits"]
    comparisons = [step for step in body.eqns if step.primitive.name == "lt"]
    if not bits:
        return None
    shape = tuple(bits[0].params["shape"])
    if not comparisons or body.outvars != comparisons[-1].outvars:
        return Bernoulli(None, None, shape, (), SPLIT)
    size = type_of(body.outvars[0]).size
    if size == 0:
        return None

    operands = dict(zip(body.invars, eqn.invars, strict=True))
    key = next(
        v for v in eqn.invars if jax.dtypes.issubdtype(type_of(v).dtype, jax.dtypes.prng_key)
    )
    probability = comparisons[-1].invars[1]
    for step in reversed(body.eqns):
        if step.outvars == [probability] and step.primitive.name in _CARRIES_PROBABILITY:
            probability = step.invars[0]
    if isinstance(probability, core.Var):
        probability = operands[probability]

    if any(step.primitive.name == "sub" for step in body.eqns):
        shape = shape[1:]  # mode="high" draws two numbers for each element.
    obstacle = None
    if type_of(probability).size != 1:
        obstacle = "it has several probabilities (a vmap over rates goes outside jdrop.convert)"
    elif type_of(key).dtype.itemsize > _LONGEST_KEY_BYTES:
        obstacle = "its key is longer than the four words that jdrop's cipher takes"
    elif jax.export.is_symbolic_dim(math.prod(shape)):
        obstacle = "its shape is symbolic"
    key_axes = () if obstacle else _key_axes(steps, type_of(key).shape, size)
    return Bernoulli(key, probability, shape, key_axes, obstacle)
