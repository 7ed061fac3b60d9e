"""Catching a function that changes what it is given, because a trace would lose the change."""

import contextlib
import functools
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

_NOT_STATE = (type, types.ModuleType, types.FunctionType, Array, np.ndarray, str, int, float)


class _Slot(NamedTuple):
    """A place that holds an array."""

    container: Any
    index: Any
    array: Array | np.ndarray
    owner: str


def _slots(roots: Sequence[object]) -> Iterator[_Slot]:
    """Every array that can be reached from `roots` through attributes and containers."""
    pending, seen = [(root, type(root).__name__) for root in roots], set()
    while pending:
        value, owner = pending.pop()
        if id(value) in seen or isinstance(value, _NOT_STATE):
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            pending += [(part, owner) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, types.MethodType):
            pending.append((value.__self__, owner))
        elif isinstance(value, dict | list | tuple | deque):
            for index, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if isinstance(item, Array | np.ndarray):
                    yield _Slot(value, index, item, owner)
                pending.append((item, owner))
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            pending.append((attributes, type(value).__name__))


def _closed_over(fn: object) -> list[object]:
    """The variables that `fn` itself names, and that the functions it wraps do."""
    found: list[object] = []
    while inspect.isfunction(fn):
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is not filled yet.
                found.append(cell.cell_contents)
        found += [fn.__globals__[name] for name in fn.__code__.co_names if name in fn.__globals__]
        fn = getattr(fn, "__wrapped__", None)
    return found


def _undo_leaks(slots: Sequence[_Slot]) -> list[str]:
    """Puts back each array that a tracer has replaced, and names the objects that held them."""
    owners = []
    for container, index, array, owner in slots:
        with contextlib.suppress(LookupError):
            if container[index] is not array and isinstance(container[index], Tracer):
                container[index] = array
                owners.append(owner)
    return owners


def _changed(value: object, before: tuple[list[Any], Any]) -> bool:
    leaves, tree = jax.tree.flatten(value)
    return tree != before[1] or any(a is not b for a, b in zip(leaves, before[0], strict=True))


def _impure(what: str) -> ValueError:
    return ValueError(
        f"fn must be pure, but it changes {what}. The change would be lost, and a random stream "
        "that never advances repeats one mask for ever. Return the new state instead, or for an "
        "NNX module use jdrop.nnx.convert."
    )


@contextlib.contextmanager
def watch(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, changes_are_errors: bool
) -> Iterator[None]:
    """Surrounds a traced call of `fn`, and takes back any tracer that it leaves in an object."""
    named = {"itself": fn} | {
        f"its argument {n!r}": a for n, a in (*enumerate(args), *kwargs.items())
    }
    before = {name: jax.tree.flatten(value) for name, value in named.items()}
    slots = list(_slots([*jax.tree.leaves(named), *_closed_over(fn)]))
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "TraceContextError":  # Flax's, which need not be installed.
            raise
        if changes_are_errors:
            raise _impure("an NNX module") from error
        error.add_note("Pass an NNX module to jdrop.sites as an argument, or as the function.")
        raise
    finally:
        leaked = _undo_leaks(slots)
    if changes_are_errors:
        for name, value in named.items():
            if _changed(value, before[name]):
                raise _impure(f"{name}, a {type(value).__name__}")
        if leaked:
            raise _impure(f"an array in a {leaked[0]}")


def check_results(leaves: Sequence[object]) -> None:
    """Results that are not arrays pass through, so they must hold no tracer of their own."""
    for leaf in leaves:
        attributes = getattr(leaf, "__dict__", None)
        if not callable(leaf) and any(isinstance(a, Tracer) for a in jax.tree.leaves(attributes)):
            raise TypeError(
                f"fn returns arrays inside a {type(leaf).__name__}, which is not a pytree. Return "
                "them in a tuple or a dict, or register the class with jax.tree_util."
            )
