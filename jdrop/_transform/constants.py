"""Which scalars of a traced program are constants. NumPy works them out, so JAX runs nothing."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.core import Tracer
from jax.extend import core

from jdrop._transform.programs import Atom, Program, opened, type_of

Constant = np.generic | None
"""A scalar, or `None` if it depends on an argument."""

_SAME_VALUE = (
    "broadcast_in_dim convert_element_type copy pvary reduce_precision reshape reshard stage "
    "stop_gradient"
)
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_SAME_VALUE.split(), lambda value: value),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": np.maximum,
    "min": np.minimum,
    "select_n": lambda which, *cases: cases[int(which)],
}


def _scalar(value: Any, atom: Atom) -> Constant:
    if value is None or isinstance(value, Tracer):
        return None
    return np.asarray(value).astype(type_of(atom).dtype).reshape(())[()]


class Known:
    """The constant scalars of one program, given those among its arguments."""

    def __init__(self, program: Program, arguments: Sequence[Constant]):
        self._jaxpr = jaxpr = opened(program)
        self._values: dict[core.Var, Any] = dict(zip(jaxpr.invars, arguments, strict=False))
        self._values |= zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False)
        self._makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def __getitem__(self, atom: Atom) -> Constant:
        if getattr(atom.aval, "size", None) != 1 or not isinstance(type_of(atom).dtype, np.dtype):
            return None
        if isinstance(atom, core.Literal):
            return _scalar(atom.val, atom)
        if atom not in self._values and atom in self._makers:
            self._values[atom] = self._result(self._makers[atom], atom)
        return _scalar(self._values.get(atom), atom)

    def _result(self, eqn: core.JaxprEqn, var: core.Var) -> Any:
        if eqn.primitive is core.primitives.jit_p:
            inner = Known(eqn.params["jaxpr"], [self[atom] for atom in eqn.invars])
            return inner[inner._jaxpr.outvars[eqn.outvars.index(var)]]
        if eqn.primitive.name not in _OPERATIONS:
            return None
        operands = [self[atom] for atom in eqn.invars]
        if any(operand is None for operand in operands):
            return None
        with np.errstate(all="ignore"):
            return _OPERATIONS[eqn.primitive.name](*operands)

    def arguments(self, eqn: core.JaxprEqn, inner: Program) -> list[Constant]:
        """The constants among the leading arguments that `eqn` gives to its program `inner`."""
        atoms, params = eqn.invars, eqn.params
        match eqn.primitive.name:
            case "cond":
                atoms = atoms[1:]
            case "scan":
                count = (
                    len(params["ft_in"].unpack()[0]) if "ft_in" in params else params["num_consts"]
                )
                atoms = atoms[:count]
            case "while" if inner is params["body_jaxpr"]:
                atoms = atoms[params["cond_nconsts"] :][: params["body_nconsts"]]
            case (
                "checkpoint"
                | "custom_jvp_call"
                | "custom_vjp_call"
                | "jit"
                | "remat2"
                | "shard_map"
            ):
                pass
            case _:
                atoms = []
        return [self[atom] for atom in atoms]
