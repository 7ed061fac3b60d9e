"""Watching a function run, with no second trace: its draws, and the rules that it leaves behind.

A custom derivative's rules stay Python until a transform needs them, often after the function has
returned. Whatever context the function ran in is then gone, unless the rules take it with them.

A second trace would show both, but a rule that closes over one of the function's values would then
hold a dead tracer. So a trace with no tracers of its own hands each primitive straight on.
"""

import contextlib
import copy
import functools
import operator
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax.extend import core, linear_util, source_info_util

from jdrop._transform import bernoulli
from jdrop._transform.listing import Draw, Place, has_draws, list_draws
from jdrop._transform.programs import inner_programs, opened

Program = core.Jaxpr | core.ClosedJaxpr
_PROGRAMS = {core.Jaxpr, core.ClosedJaxpr}

# The parameters of the primitives that have rules: the function itself, and its rules.
_FUNCTIONS = {"call", "call_jaxpr", "callee", "fwd_jaxpr"}
_RULES_THAT_GIVE_PROGRAMS = {
    "fun_jaxpr_thunk",
    "fwd_jaxpr_thunk",
    "jvp_jaxpr_fun",
    "transpose_thunk",
}
_RULES_THAT_COMPUTE = {"bwd", "fwd", "jvp_rule", "rule"}
# Their rules call none of the user's code, but `jax.custom_gradient`'s do.
_LIBRARIES = tuple(
    os.path.dirname(file) + os.sep for file in (jax.__file__, os.path.dirname(__file__))
)
_CUSTOM_GRADIENT = jax.custom_gradient.__code__.co_filename

with jax.core.eval_context():
    _EAGER = core.find_top_trace(())


class Context(NamedTuple):
    """A context for rules to run in. Entering it twice must do no more than entering it once."""

    enter: Callable[[], AbstractContextManager[object]]
    effect: Hashable
    """Equal for contexts that do the same."""


def is_eager() -> bool:
    """Whether no transform is running, so that no rule can be called later."""
    return core.find_top_trace(()) is _EAGER


@contextlib.contextmanager
def watching(context: Context, on_draw: Callable[[Draw], None] | None = None) -> Iterator[None]:
    """Enters `context`, now and in each rule met on the way, and reports each draw.

    A reported draw has only its place and who draws it.
    """
    watcher = _Watcher(context, on_draw)
    try:
        with context.enter(), core.set_current_trace(watcher):
            yield
    finally:  # JAX's caches keep the watcher, and these two may hold tracers.
        del watcher._context, watcher._on_draw


def _is_users(debug_info: Any) -> bool:
    file = debug_info.func_filename or ""
    return file == _CUSTOM_GRADIENT or not file.startswith(_LIBRARIES)


def _wrapped(function: Any, caller: Callable[..., Any]) -> Any:
    """`caller(function, ...)`, as the same kind of object as `function`."""
    if isinstance(function, linear_util.WrappedFun):
        return linear_util.transformation2(caller)(function)
    return functools.update_wrapper(functools.partial(caller, function), function)


def _calling_inside(function: Any, enter: Callable[[], AbstractContextManager[object]]) -> Any:
    def call(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with enter():
            return inner(*args, **kwargs)

    return _wrapped(function, call)


class _Watcher(jax.core.Trace):
    """Stands in for the trace that was current, and passes everything to it."""

    def __init__(self, context: Context, on_draw: Callable[[Draw], None] | None) -> None:
        super().__init__()
        self.parent_trace: Any = core.find_top_trace(())
        self.requires_low = self.parent_trace.requires_low
        self._context, self._on_draw = context, on_draw

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def stage_value(self, val: Any) -> Any:
        return self.parent_trace.stage_value(val)

    def process_primitive(self, primitive: core.Primitive, args: Any, params: Any, /) -> Any:
        if self._on_draw is not None and params:
            for draw in _draws(primitive, params):
                self._on_draw(draw)
        return self.parent_trace.process_primitive(primitive, args, _carry(params, self._context))

    def _watched(self, function: Any) -> Any:
        """The parent calls a function under a new trace, which needs a watcher of its own."""
        # The closure must not hold self, which would keep the parent trace alive.
        context, on_draw = self._context, self._on_draw and _from_here(self._on_draw)
        return _calling_inside(function, lambda: watching(context, on_draw))

    def _watched_if_users(self, fun: Any, *rules: Any) -> Sequence[Any]:
        if not _is_users(fun.debug_info):
            return fun, *rules
        return [self._watched(function) for function in (fun, *rules)]

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        fun, jvp = self._watched_if_users(fun, jvp)
        return self.parent_trace.process_custom_jvp_call(primitive, fun, jvp, args, **params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        fun, fwd, bwd = self._watched_if_users(fun, fwd, bwd)
        return self.parent_trace.process_custom_vjp_call(primitive, fun, fwd, bwd, args, **params)

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, /, **params: Any) -> Any:
        return self.parent_trace.process_shard_map(primitive, self._watched(fun), args, **params)

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        return self.parent_trace.process_call(primitive, self._watched(fun), args, params)


def _here() -> Place:
    """The named scopes that are open, and the traceback."""
    info = source_info_util.current()
    return Place().at(core.new_jaxpr_eqn([], [], core.primitives.jit_p, {}, core.no_effects, info))


def _from_here(on_draw: Callable[[Draw], None]) -> Callable[[Draw], None]:
    """Puts back the scopes that are open now, which a new trace may hide."""
    outer = _here().scopes

    def report(draw: Draw) -> None:
        scopes = draw.place.scopes
        scopes = scopes if scopes[: len(outer)] == outer else outer + scopes
        on_draw(draw._replace(place=draw.place._replace(scopes=scopes)))

    return report


def _draws(primitive: core.Primitive, params: dict[str, Any]) -> Iterator[Draw]:
    """The draws in the programs that one call of a primitive holds."""
    eqn = core.new_jaxpr_eqn([], [], primitive, params, core.no_effects)
    if not has_draws(eqn):
        return
    if bernoulli.sampler(eqn):
        draws = [Draw(Place(), (), None, "jax.random")]
    else:
        draws = [draw for program in inner_programs(eqn) for draw in list_draws(program)]
    for draw in draws:
        here = _here()
        scopes, tracebacks = draw.place
        yield draw._replace(place=Place(here.scopes + scopes, tracebacks + here.tracebacks))


# JAX compiles each distinct program once, so one program must always give the same new one.
# `None` stands for a program that stays as it is, which would otherwise keep itself alive.
_CARRIED: weakref.WeakKeyDictionary[Program, dict[Hashable, Program] | None] = (
    weakref.WeakKeyDictionary()
)


def _carry(params: dict[str, Any], context: Context) -> dict[str, Any]:
    """A primitive's parameters, with rules that run in `context`. Without any, the same object."""
    new: dict[str, Any] = {}
    for name, value in params.items():
        if type(value) in _PROGRAMS:
            new[name] = _program_that_carries(value, context)
            if name in _FUNCTIONS and _is_users(opened(value).debug_info):
                new |= _rules_that_carry(params, context)
        elif name == "branches":
            branches = tuple(_program_that_carries(branch, context) for branch in value)
            new[name] = value if all(map(operator.is_, branches, value)) else branches
        elif name == "_prim":
            new[name] = _object_that_carries(value, context)
    return params if all(value is params[name] for name, value in new.items()) else params | new


def _program_that_carries(program: Program, context: Context) -> Program:
    known = _CARRIED.setdefault(program, {})
    if known is not None and context.effect not in known:
        jaxpr = opened(program)
        pairs = [(eqn, _carry(eqn.params, context)) for eqn in jaxpr.eqns]
        if all(params is eqn.params for eqn, params in pairs):
            known = _CARRIED[program] = None
        else:
            new = jaxpr.replace(eqns=[eqn.replace(params=params) for eqn, params in pairs])
            known[context.effect] = new if program is jaxpr else program.replace(jaxpr=new)
    return program if known is None else known[context.effect]


def _rules_that_carry(params: dict[str, Any], context: Context) -> dict[str, Any]:
    def trace_rule(thunk: Callable[..., Any], *args: Any) -> Any:
        with context.enter():
            result = thunk(*args)
        if isinstance(result, Program):
            return _program_that_carries(result, context)
        return _program_that_carries(result[0], context), *result[1:]

    rules = {}
    for name in params.keys() & _RULES_THAT_GIVE_PROGRAMS:
        rules[name] = _wrapped(params[name], trace_rule)
    for name in params.keys() & _RULES_THAT_COMPUTE:
        rules[name] = _calling_inside(params[name], lambda: watching(context))
    return rules


def _object_that_carries(holder: Any, context: Context) -> Any:
    """Under `jax_custom_vjp3` and `jax_custom_jvp3`, one object holds a function and its rules."""
    if "traced" not in holder.params or not _is_users(opened(holder.traced.jaxpr).debug_info):
        return holder
    rules = _rules_that_carry(holder.params, context)
    new = copy.copy(holder)
    vars(new).update(rules, params=holder.params | rules)
    return new
