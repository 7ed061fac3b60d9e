"""Runs a function of scalars on a kernel's tiles. Mosaic lowers too little of what `vmap` makes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jdrop._attention.program import Program


def _power(x: Array, y: int) -> Array:
    product = functools.reduce(lax.mul, [x] * abs(y), jnp.ones_like(x))
    return 1 / product if y < 0 else product


def _convert(x: Array, new_dtype: np.dtype, **_: Any) -> Array:
    """Mosaic cannot convert a tile to or from bools."""
    if x.dtype == new_dtype:
        return x
    if x.dtype == bool:
        return lax.select(x, jnp.ones_like(x, new_dtype), jnp.zeros_like(x, new_dtype))
    return x != 0 if new_dtype == np.bool_ else lax.convert_element_type(x, new_dtype)


_LOWERED = frozenset(
    "abs add and clamp div eq exp exp2 ge gt le log "  # noqa: SIM905
    "logistic lt max min mul ne neg or rem rsqrt select_n shift_left shift_right_arithmetic "
    "shift_right_logical sqrt square sub tanh xor one_minus_square".split()
)
_RESTATED: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "integer_pow": _power,
    "convert_element_type": _convert,
    "copy": lambda x: x,
    "not": lambda x: x ^ jnp.full_like(x, -1),
    "sign": lambda x: _convert(x > 0, x.dtype) - _convert(x < 0, x.dtype),
    "stop_gradient": lambda x: x,
}
_DTYPES = (np.bool_, np.int32, np.float32)


def _trace(function: Callable[..., Any], args: Sequence[Any]) -> tuple[core.Jaxpr, Any]:
    """A program with no calls in it, from scalar leaves to leaves, and its results' structure."""
    leaves, structure = jax.tree.flatten(args)
    results = []

    def flat(*leaves: Array) -> Any:
        results.append(function(*jax.tree.unflatten(structure, leaves)))
        return jax.tree.leaves(results[0])

    program = Program.of(flat, [np.zeros((), x.dtype) for x in leaves])
    return program.jaxpr.jaxpr, jax.tree.structure(results[0])


def _is_power_of_constant(eqn: core.JaxprEqn) -> bool:
    """Whether it is such as ALiBi's `2.0 ** x`. Mosaic has `exp2` but no `pow`."""
    if eqn.primitive.name != "pow" or not isinstance(base := eqn.invars[0], core.Literal):
        return False
    return bool(base.val > 0)


def first_unsupported(function: Callable[..., Any], *args: Any) -> str | None:
    """The first operation in `function` that `on_tiles` cannot put in a kernel."""
    for eqn in _trace(function, args)[0].eqns:
        name = eqn.primitive.name
        if name not in _LOWERED and name not in _RESTATED and not _is_power_of_constant(eqn):
            return name
        if name == "select_n" and eqn.invars[0].aval.dtype != bool:  # type: ignore[attr-defined]
            return "select_n by an integer"
        for var in eqn.outvars:
            aval: Any = var.aval
            if aval.shape or aval.dtype not in ((np.int32,) if name == "rem" else _DTYPES):
                return f"{name} that gives {aval.str_short()}"
    return None


def _apply(eqn: core.JaxprEqn, operands: list[Array]) -> Array:
    if _is_power_of_constant(eqn):
        base: Any = eqn.invars[0]
        return lax.exp2(operands[1].astype(np.float32) * np.log2(np.float32(base.val)))
    shape = max((x.shape for x in operands), key=len)
    operands = [jnp.broadcast_to(x, shape) for x in operands]
    if eqn.primitive.name in ("eq", "ne", "lt", "le", "gt", "ge") and operands[0].dtype == bool:
        operands = [_convert(x, np.dtype(np.int32)) for x in operands]
    if restated := _RESTATED.get(eqn.primitive.name):
        return restated(*operands, **eqn.params)
    return eqn.primitive.bind(*operands, **eqn.params)


def on_tiles(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, whose leaves are scalars or tiles of one shape. So are its results."""
    jaxpr, structure = _trace(function, args)
    values = dict(zip(jaxpr.invars, jax.tree.leaves(args), strict=True))

    def read(atom: Any) -> Array:
        is_literal = isinstance(atom, core.Literal)
        return jnp.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for eqn in jaxpr.eqns:
        values[eqn.outvars[0]] = _apply(eqn, list(map(read, eqn.invars)))
    return jax.tree.unflatten(structure, map(read, jaxpr.outvars))
