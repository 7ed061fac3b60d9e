"""A traced function that can run again on any mesh, and that `jit` can compare with another."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

from jdrop._core import meshes

# Each of these runs the sub-program in the named parameter, and is replaced by it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# These only restate where an array lives, on the mesh that the trace was made on.
_PLACEMENTS = ("pvary", "reshard", "sharding_constraint")
_PLACEMENT_PARAMETERS = ("sharding", "out_sharding")


def _run(program: core.ClosedJaxpr, inputs: Sequence[Array]) -> list[Array]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(atom: core.Var | core.Literal) -> Array:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [read(atom) for atom in eqn.invars]
        if name in _CALLS:
            results = _run(eqn.params[_CALLS[name]], operands)
        elif name in _PLACEMENTS:
            results = operands
        else:
            params = {k: None if k in _PLACEMENT_PARAMETERS else v for k, v in eqn.params.items()}
            result = eqn.primitive.bind(
                *[meshes.vary_like(x, operands) for x in operands], **params
            )
            results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _contents(program: core.ClosedJaxpr) -> Hashable:
    jaxpr = program.jaxpr
    numbers = {var: number for number, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: core.Var | core.Literal) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    equations = tuple(
        (eqn.primitive, tuple(eqn.params.items()), tuple(map(name, [*eqn.invars, *eqn.outvars])))
        for eqn in jaxpr.eqns
    )
    constants = tuple(np.asarray(constant).tobytes() for constant in program.consts)
    return constants, equations, tuple(map(name, jaxpr.outvars))


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of unsharded arrays. It keeps no custom derivative: trace its `jvp` for that."""

    contents: Hashable = dataclasses.field(repr=False)
    jaxpr: core.ClosedJaxpr = dataclasses.field(compare=False)

    @classmethod
    def of(cls, function: Callable[..., Array], examples: Sequence[ArrayLike]) -> "Program":
        """Traces `function`, which closes over no traced value, at the types of `examples`."""
        nested = jax.make_jaxpr(function)(*examples)
        flat = jax.make_jaxpr(lambda *inputs: _run(nested, inputs))(*examples)
        return cls(_contents(flat), flat)

    def __call__(self, *inputs: Array) -> Array:
        """Runs the function on the mesh in context."""
        return _run(self.jaxpr, inputs)[0]
