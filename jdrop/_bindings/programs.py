"""Reading traced programs."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jdrop._transform.programs import Atom, Program, inner_programs, opened


def nested_programs(program: Program) -> Iterator[Program]:
    """`program` and every program inside it, each once."""
    seen, waiting = {program}, [program]
    while waiting:
        yield (current := waiting.pop())
        for equation in opened(current).eqns:
            for inner in inner_programs(equation):
                if inner not in seen:
                    seen.add(inner)
                    waiting.append(inner)


_CALLS = {
    "jit",
    "remat2",
    "closed_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "shard_map",
}


def called_program(equation: JaxprEqn) -> Program | None:
    """The program that an equation runs once on its own operands, if that is all it does."""
    return next(inner_programs(equation)) if equation.primitive.name in _CALLS else None


def _parameter(value: object) -> Hashable:
    """A primitive's parameter as a dictionary key. One that cannot be hashed equals no other."""
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


def number_outputs(program: Program) -> list[int]:
    """A number for each output, the same for two that are computed alike and so are equal."""
    numbers: dict[Hashable, int] = {}

    def number(description: Hashable) -> int:
        return numbers.setdefault(description, len(numbers))

    def follow(program: Program, inputs: Sequence[int]) -> list[int]:
        jaxpr = opened(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Atom) -> int:
            if not isinstance(atom, Literal):
                return known[atom] if atom in known else number(atom)
            return number(object() if np.ndim(atom.val) else (atom.aval, repr(atom.val)))

        for equation in jaxpr.eqns:
            results = apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def apply(equation: JaxprEqn, operands: list[int]) -> list[int]:
        if (called := called_program(equation)) is not None:
            return follow(called, operands)
        if equation.primitive.name == "cond":
            branches = [follow(branch, operands[1:]) for branch in equation.params["branches"]]
            return [number((operands[0], *choices)) for choices in zip(*branches, strict=True)]
        parameters = tuple((name, _parameter(value)) for name, value in equation.params.items())
        call = object() if equation.effects else (equation.primitive, parameters, *operands)
        return [number((call, index)) for index in range(len(equation.outvars))]

    return follow(program, [number(variable) for variable in opened(program).invars])
