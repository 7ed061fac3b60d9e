"""Compiling a program once, though it is traced at every call.

A model can read anything that Python can, so only its trace shows whether it has changed.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Literal

from jdrop._bindings.programs import nested_programs
from jdrop._transform.programs import Program, opened

Run = Callable[..., list[list[Array]]]


def _constants(program: Program) -> Iterator[object]:
    for nested in nested_programs(program):
        if isinstance(nested, ClosedJaxpr):
            yield from nested.consts
        for operands in [*(each.invars for each in opened(nested).eqns), opened(nested).outvars]:
            yield from (operand.val for operand in operands if isinstance(operand, Literal))


def _fingerprints(constants: Sequence[object]) -> list[Hashable]:
    """Tells arrays apart, which a program's text may leave out. Only NumPy's can be changed."""
    return [
        id(value) if isinstance(value, Array) else hashlib.sha256(value.tobytes()).digest()
        for value in constants
        if isinstance(value, Array) or (isinstance(value, np.ndarray) and value.ndim)
    ]


def _calls_python(program: Program) -> bool:
    """Whether it has a host callback, which its text names only by a number."""
    equations = (each for nested in nested_programs(program) for each in opened(nested).eqns)
    return any("callback" in equation.params for equation in equations)


@dataclasses.dataclass(frozen=True)
class _Compiled:
    """A jitted function, which equals another if the compiler is given the same program."""

    identity: Hashable
    run: Run = dataclasses.field(compare=False)
    constants: Sequence[object] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=16)
def _first_equal(compiled: _Compiled) -> _Compiled:
    return compiled


def jit_once(run: Run, program: ClosedJaxpr, operands: Sequence[Array | np.ndarray]) -> Run:
    """`jax.jit(run)`, or an earlier call's if that computes the same.

    Args:
        run: A function of `operands` that reads nothing but them and `program`.
        program: The traced model.
        operands: What `run` is about to be called with.
    """
    jitted, constants = jax.jit(run), list(_constants(program))
    # The text has no derivative rules, and an enclosing transform may need those.
    is_transformed = any(isinstance(value, Tracer) for value in [*operands, *constants])
    if is_transformed or program.effects or _calls_python(program) or jax.config.jax_disable_jit:
        return jitted
    text = hashlib.sha256(jitted.lower(*operands).as_text().encode()).digest()
    fingerprints = _fingerprints(constants)
    identity = (text, tuple(program.in_avals), tuple(program.out_avals), tuple(fingerprints))
    earlier = _first_equal(_Compiled(identity, jitted, constants))
    # The earlier function still reads its own NumPy constants, which may have changed since.
    return earlier.run if _fingerprints(earlier.constants) == fingerprints else jitted
