"""Naming the modules of the libraries that do not name them in a traced program.

Linen, Haiku and Keras open a `jax.named_scope` for each module. NNX and Equinox do not, so while
`sites` traces, a profile hook opens one for each call of their modules.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax

_BASES = {("flax.nnx.module", "Module"), ("equinox._module._module", "Module")}


class _Call(NamedTuple):
    frame: FrameType
    module: object
    scope: Any


def _children(module: object) -> Iterator[tuple[str, object]]:
    items = vars(module) if hasattr(module, "__dict__") else module
    if isinstance(items, dict):
        yield from ((str(name), child) for name, child in items.items())
    elif isinstance(items, list | tuple):
        yield from ((str(index), child) for index, child in enumerate(items))


def _is_module(value: object) -> bool:
    return any((base.__module__, base.__name__) in _BASES for base in type(value).__mro__)


def _path(parent: object, module: object) -> str | None:
    """The attributes that lead from `parent` to `module`, by the shortest way."""
    pending, seen = [("", parent)], set()
    for path, value in pending:
        if value is module:
            return path.removeprefix("/")
        holds_modules = isinstance(value, dict | list | tuple) or _is_module(value)
        if holds_modules and id(value) not in seen:
            seen.add(id(value))
            pending += [(f"{path}/{name}", child) for name, child in _children(value)]
    return None


@contextlib.contextmanager
def named_modules() -> Iterator[None]:
    """Gives each module that is called in this thread a named scope."""
    if sys.getprofile() is not None:  # A profiler is running, and could not be put back.
        yield
        return
    calls: list[_Call] = []

    def hook(frame: FrameType, event: str, _: object) -> None:
        if event == "return" and calls and calls[-1].frame is frame:
            calls.pop().scope.__exit__(None, None, None)
        elif event == "call" and frame.f_code.co_name == "__call__":
            module = frame.f_locals.get("self")
            parent = calls[-1].module if calls else None
            if module is parent or not _is_module(module):
                return
            scope = jax.named_scope(_path(parent, module) or type(module).__name__)
            scope.__enter__()
            calls.append(_Call(frame, module, scope))

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)
