"""Reading traced programs."""

from collections.abc import Iterator

from jax.extend.core import JaxprEqn

from jdrop._transform.programs import Program, inner_programs, opened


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


_CALLS = {"jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call", "shard_map"}


def called_program(equation: JaxprEqn) -> Program | None:
    """The program that an equation runs once on its own operands, if that is all it does."""
    return next(inner_programs(equation)) if equation.primitive.name in _CALLS else None
