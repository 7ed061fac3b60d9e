"""The programs inside an equation, and which of them `convert` may change."""

from collections.abc import Iterator
from typing import cast

import jax
from jax.core import ShapedArray
from jax.extend import core

Atom = core.Var | core.Literal
Program = core.Jaxpr | core.ClosedJaxpr

# These primitives hold ordinary JAX. Any other's program, such as a Pallas kernel, is left alone.
_ENTERED = {
    "call",
    "checkpoint",
    "closed_call",
    "cond",
    "custom_jvp_call",
    "custom_lin",
    "custom_linear_solve",
    "custom_vjp_call",
    "custom_vmap_call",
    "eval_jaxpr",
    "jit",
    "linear_call",
    "remat2",
    "remat_opt",
    "scan",
    "shard_map",
    "while",
}


def is_entered(eqn: core.JaxprEqn) -> bool:
    """Whether `convert` changes the programs and the rules that an equation holds."""
    return eqn.primitive.name in _ENTERED


def inner_programs(eqn: core.JaxprEqn) -> Iterator[Program]:
    """The programs that an equation holds."""
    pending = list(eqn.params.values())
    if eqn.primitive.name == "call_hi_primitive":  # Its programs are one level further down.
        pending = [inner for value in pending for inner in getattr(value, "params", {}).values()]
    for value in pending:
        if isinstance(value, Program):
            yield value
        elif isinstance(value, jax.stages.Traced):
            yield value.jaxpr
        elif isinstance(value, tuple):
            pending.extend(value)


def type_of(atom: Atom) -> ShapedArray:
    """The type of a value that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def opened(program: Program) -> core.Jaxpr:
    """A program without its constants. From JAX 0.12 on, the two types are one."""
    return program if isinstance(program, core.Jaxpr) else program.jaxpr
