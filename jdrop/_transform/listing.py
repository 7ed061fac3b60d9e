"""Listing the draws of a traced program, each with its place, shape and rate."""

import os
import sysconfig
import weakref
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from jax.extend import core

from jdrop._dropout.claim import site_p
from jdrop._transform import bernoulli, constants
from jdrop._transform.programs import Program, inner_programs, is_entered, opened

_JDROP = str(PurePath(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = {"equinox", "flax", "haiku", "jax", "jaxtyping", "keras"}


class Place(NamedTuple):
    """Where an equation is: its named scopes, and the tracebacks of the calls round it."""

    scopes: tuple[str, ...] = ()
    tracebacks: tuple[Any, ...] = ()

    def at(self, eqn: core.JaxprEqn) -> "Place":
        """The place of an equation in the program that is here."""
        stack = eqn.source_info.name_stack.stack
        scopes = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
        return Place((*self.scopes, *scopes), (eqn.source_info.traceback, *self.tracebacks))

    def __str__(self) -> str:
        line = next((line for traceback in self.tracebacks for line in _user_lines(traceback)), "")
        # Equinox's own scopes name classes, which the attributes beside them make redundant.
        path = "/".join(scope for scope in self.scopes if not scope.startswith("eqx.nn."))
        return f"{path} ({line})" if path and line else path or line or "an unknown place"


def _user_lines(traceback: Any) -> Iterator[str]:
    """The user's lines in a traceback, innermost first, as far as the call that began the trace.

    JAX traces a function once for many callers, so the lines beyond may be another's.
    """
    for frame in traceback.frames if traceback else ():
        if "trace_to_jaxpr" in frame.function_name:
            return
        file = frame.file_name
        _, installed, inside = file.rpartition("-packages" + os.sep)
        if installed:
            is_users = PurePath(inside).parts[0] not in _LIBRARIES
        else:
            is_users = not file.startswith((_STANDARD_LIBRARY, "<frozen"))
        if is_users and not file.startswith(_JDROP):
            yield f"{inside.removeprefix(os.getcwd() + os.sep)}:{frame.line_num}"


class Draw(NamedTuple):
    """One draw in a program."""

    place: Place
    shape: tuple[int, ...]
    rate: float | None
    drawn_by: Literal["jdrop", "jax.random"]
    obstacle: str | None = None
    """Why `convert` leaves it, if it does."""


_HAS_DRAWS: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
_DRAWS: weakref.WeakKeyDictionary[Any, tuple[Draw, ...]] = weakref.WeakKeyDictionary()


def has_draws(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a draw, or holds one at any depth."""
    if sampler := bernoulli.sampler(eqn):
        return sampler == "bernoulli"
    for program in inner_programs(eqn):
        if program not in _HAS_DRAWS:
            _HAS_DRAWS[program] = any(map(has_draws, opened(program).eqns))
        if _HAS_DRAWS[program]:
            return True
    return eqn.primitive is site_p


def list_draws(program: Program) -> tuple[Draw, ...]:
    """A program's draws, in order. One in a loop is there once."""
    if program not in _DRAWS:
        _DRAWS[program] = tuple(_draws(program, (), Place(), None))
    return _DRAWS[program]


def _draws(
    program: Program,
    arguments: Sequence[constants.Constant],
    outer: Place,
    obstacle: str | None,
) -> Iterator[Draw]:
    known = constants.Known(program, arguments)
    for eqn in filter(has_draws, opened(program).eqns):
        place = outer.at(eqn)
        if eqn.primitive is site_p:
            yield Draw(place, eqn.params["shape"], _decimal(known[eqn.invars[1]]), "jdrop")
        elif bernoulli.sampler(eqn):
            if draw := bernoulli.read(eqn):
                rate = _complement(_decimal(known[draw.probability] if draw.probability else None))
                yield Draw(place, draw.shape, rate, "jax.random", obstacle or draw.obstacle)
        elif eqn.params.get("name") == "packed_bernoulli":
            body = eqn.params["jaxpr"]
            marks = list(_draws(body, known.arguments(eqn, body), place, obstacle))
            yield marks[-1]._replace(rate=_complement(marks[-1].rate))  # It holds the probability.
        else:
            within = obstacle if is_entered(eqn) else f"it is inside a {eqn.primitive.name}"
            for inner in inner_programs(eqn):
                yield from _draws(inner, known.arguments(eqn, inner), place, within)


def _complement(share: float | None) -> float | None:
    return None if share is None else float(1 - Decimal(repr(share)))


def _decimal(value: constants.Constant) -> float | None:
    """The shortest decimal that rounds to `value`, which is what the user wrote."""
    return None if value is None else float(str(value))
