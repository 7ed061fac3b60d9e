"""Checks that a traced model's outputs are random, and only through the sample's own keys."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jdrop._bindings.programs import called_program
from jdrop._transform.programs import Atom, Program, inner_programs, opened


class _Origin(NamedTuple):
    """What a value was computed from."""

    sample: bool = False
    """Whether it depends on which sample this is."""
    fixed_draw: bool = False
    """Whether it took random numbers from a key that is the same in every sample."""


_Origins = tuple[_Origin, ...]


def _merge(origins: Iterable[_Origin]) -> _Origin:
    origins = list(origins)
    return _Origin(any(each.sample for each in origins), any(each.fixed_draw for each in origins))


def _merge_each(*groups: Sequence[_Origin]) -> _Origins:
    return tuple(map(_merge, zip(*groups, strict=True)))


def _is_key(variable: Atom) -> bool:
    kind = variable.aval
    return isinstance(kind, ShapedArray) and jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key)


def _scan_carry(equation: JaxprEqn) -> slice:
    """Which of a scan's operands it carries. JAX 0.10 and 0.12 record that differently."""
    if "num_carry" in equation.params:
        constants, carried = equation.params["num_consts"], equation.params["num_carry"]
    else:
        constants, carried, _ = map(len, equation.params["ft_in"].unpack())
    return slice(constants, constants + carried)


class _Follower:
    """Follows origins from a program's inputs to its outputs."""

    def __init__(self) -> None:
        self.drew = False
        self._known: dict[tuple[Program, _Origins], _Origins] = {}

    def program(self, program: Program, inputs: _Origins) -> _Origins:
        if (program, inputs) not in self._known:
            self._known[program, inputs] = self._follow(program, inputs)
        return self._known[program, inputs]

    def _follow(self, program: Program, inputs: _Origins) -> _Origins:
        jaxpr = opened(program)
        origins = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Sequence[Atom]) -> _Origins:
            constant = _Origin()
            return tuple(
                origins.get(each, constant) if isinstance(each, Var) else constant
                for each in variables
            )

        for equation in jaxpr.eqns:
            operands = read(equation.invars)
            origins.update(zip(equation.outvars, self._equation(equation, operands), strict=True))
            for variable in equation.invars:
                if isinstance(variable, Var) and isinstance(variable.aval, jax.ref.AbstractRef):
                    origins[variable] = _merge(operands)  # The equation may write to it.
        return read(jaxpr.outvars)

    def _equation(self, equation: JaxprEqn, operands: _Origins) -> _Origins:
        name, params = equation.primitive.name, equation.params
        if (called := called_program(equation)) is not None:
            return self.program(called, operands)
        if name == "cond":
            branches = [self.program(branch, operands[1:]) for branch in params["branches"]]
            return _merge_each(*branches, operands[:1] * len(equation.outvars))
        if name == "scan":
            return self._loop(params["jaxpr"], operands, _scan_carry(equation))
        if name == "while":
            split, constants = params["cond_nconsts"], params["body_nconsts"]
            carry = self._loop(params["body_jaxpr"], operands[split:], slice(constants, None))
            condition = self.program(params["cond_jaxpr"], operands[:split] + carry)
            return _merge_each(carry, condition * len(carry))
        return self._operation(equation, operands)

    def _loop(self, step: Program, operands: _Origins, carried: slice) -> _Origins:
        """Repeats a loop's step until its carry takes in nothing new."""
        inputs = list(operands)
        while True:
            before, outputs = tuple(inputs[carried]), self.program(step, tuple(inputs))
            after = _merge_each(before, outputs[: len(before)])
            if after == before:
                return after + outputs[len(before) :]
            inputs[carried] = after

    def _operation(self, equation: JaxprEqn, operands: _Origins) -> _Origins:
        """An operation that turns a key into numbers is a draw."""
        result = _merge(operands)
        pairs = zip(equation.invars, operands, strict=True)
        keys = [origin for variable, origin in pairs if _is_key(variable)]
        if keys and not list(inner_programs(equation)) and not all(map(_is_key, equation.outvars)):
            if any(key.sample for key in keys):
                self.drew = True
            else:
                result = _Origin(result.sample, fixed_draw=True)
        # A key is judged when it is drawn from: the sample's key may yet be folded into it.
        as_key = _Origin(result.sample)
        return tuple(as_key if _is_key(variable) else result for variable in equation.outvars)


def check_randomness(program: Program) -> None:
    """Refuses a program whose samples would share a draw, or would all be equal.

    Its first input is the one that differs from sample to sample.
    """
    follower = _Follower()
    others = [_Origin()] * (len(opened(program).invars) - 1)
    outputs = _merge(follower.program(program, (_Origin(sample=True), *others)))
    if outputs.fixed_draw:
        raise TypeError(
            "The model draws from a key that Monte Carlo dropout cannot refresh, so every sample "
            "would share that draw. It is a legacy PRNG key outside rngs=, or a key that the "
            "model closes over, holds in a static field or makes from a seed. Pass it in rngs=, "
            "or as an argument after jax.random.wrap_key_data(key). If the draw is meant to be "
            "fixed, make it outside the model and pass its result. jdrop.sites lists a model's "
            "dropout by file and line."
        )
    if not outputs.sample:
        cause = (
            "The model draws random numbers, but none reaches its outputs. Return a value that is "
            "computed after dropout."
            if follower.drew
            else "The model ran no dropout: it has none, or every rate is 0 or 1, or its own "
            "code turns dropout off by a name other than `deterministic`, as in `if train:`. "
            "Give it a rate between 0 and 1, or pass its own flag, such as train=True."
        )
        raise ValueError(f"No output depends on the sample's key, so all would be equal. {cause}")
