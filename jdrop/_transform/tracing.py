"""Tracing a call whose arguments and results need not be arrays."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jdrop._core import checks
from jdrop._transform import purity

_ARRAY = object()
_CONSTANTS = (types.NoneType, type, enum.Enum, types.FunctionType, types.BuiltinFunctionType)


_CONVERTING = contextvars.ContextVar("converting", default=False)


def is_converting() -> bool:
    """Whether the code that is running is being traced in order to be converted."""
    return _CONVERTING.get()


@contextlib.contextmanager
def tracing(*, to_convert: bool = True) -> Iterator[None]:
    """Surrounds every trace whose draws are read."""
    token = _CONVERTING.set(to_convert or is_converting())
    try:
        with jax.disable_jit(False):  # Without `jit`, a draw leaves no equation of its own.
            yield
    finally:
        _CONVERTING.reset(token)


def check_callable(fn: object) -> None:
    """The first argument of `convert` and `sites`."""
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, got {checks.describe(fn)}. Pass the function that applies the "
            "model, such as model.apply."
        )


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, Array)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Skeleton:
    """A pytree without its arrays."""

    tree: Any
    leaves: list[object]

    @classmethod
    def of(cls, value: object, is_array: Callable[[object], bool]) -> tuple["_Skeleton", list[Any]]:
        leaves, tree = jax.tree.flatten(value)
        skeleton = cls(tree, [_ARRAY if is_array(leaf) else leaf for leaf in leaves])
        return skeleton, [leaf for leaf in leaves if is_array(leaf)]

    def fill(self, arrays: Sequence[Any]) -> Any:
        left = iter(arrays)
        return self.tree.unflatten([next(left) if leaf is _ARRAY else leaf for leaf in self.leaves])


def _fingerprint(leaf: Any) -> object:
    """What a trace may depend on in a leaf. It raises `TypeError` if that could change unseen."""
    if isinstance(leaf, float | complex | np.generic):
        return type(leaf), repr(leaf)  # Equality would confuse 0.0 with -0.0.
    if isinstance(leaf, functools.partial):
        parts = jax.tree.leaves((leaf.func, leaf.args, leaf.keywords))
        return leaf, *(
            id(part) if isinstance(part, Array) else _fingerprint(part) for part in parts
        )
    jax_function = callable(leaf) and type(leaf).__module__.split(".")[0] in ("jax", "jaxlib")
    if leaf is _ARRAY or jax_function or isinstance(leaf, _CONSTANTS):
        return leaf
    if type(leaf).__hash__ is object.__hash__ or isinstance(leaf, types.MethodType):
        raise TypeError
    return type(leaf), hash(leaf), leaf


@dataclasses.dataclass(frozen=True)
class _Signature:
    """A call without its arrays, which is equal to another if they trace alike."""

    call: _Skeleton = dataclasses.field(compare=False)
    fingerprint: Hashable


class Traced(NamedTuple):
    """A call as a program, with the arrays to run it on."""

    program: core.ClosedJaxpr
    arrays: list[Any]
    results: _Skeleton

    def run(self) -> Any:
        """The call's results."""
        # `jaxpr_as_fun` would turn `jax.debug_nans` off.
        arrays = jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts, *self.arrays)
        return self.results.fill([jnp.asarray(array) for array in arrays])


_OnArrays = Callable[..., tuple[_Skeleton, list[Array]]]


def _trace(fn: _OnArrays, arrays: list[Any], *, to_convert: bool = True) -> Traced:
    with tracing(to_convert=to_convert):
        program, (results, _) = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    return Traced(program, arrays, results)


def _on_arrays(signature: _Signature, abstract: bool) -> _OnArrays:
    def converted(*arrays: Array) -> tuple[_Skeleton, list[Array]]:
        fn, args, kwargs = signature.call.fill(arrays)
        with purity.watch(fn, args, kwargs, changes_are_errors=not abstract):
            result = fn(*args, **kwargs)
        skeleton, results = _Skeleton.of(result, _is_array)
        if not abstract:
            purity.check_results(skeleton.leaves)
        return skeleton, results

    return converted


@jax.tree_util.register_static
class _Ticket:
    """Stands for a trace in JAX's caches, which would keep the trace's constants alive."""


def _remembering(signature: _Signature, abstract: bool) -> Callable[[list[Any]], Traced]:
    """Traces calls of one signature. JAX keeps the traces, by types and by its configuration."""
    fn = _on_arrays(signature, abstract)
    traces: dict[_Ticket, Traced] = {}

    # It computes nothing. Calling it finds a trace several times as fast as `make_jaxpr` does.
    @jax.jit
    def find(*arrays: Array) -> _Ticket:
        traces[ticket := _Ticket()] = _trace(fn, list(arrays))._replace(arrays=[])
        return ticket

    def trace(arrays: list[Any]) -> Traced:
        if abstract or not arrays or any(isinstance(x, jax.core.Tracer) for x in arrays):
            return _trace(fn, arrays, to_convert=not abstract)
        with tracing():
            return traces[find(*arrays)]._replace(arrays=arrays)

    return trace


class CallTracer:
    """Traces calls, and remembers the traces for as long as it lives.

    With `abstract`, the program is only to be read. Arguments may then be
    `jax.ShapeDtypeStruct`s, and it does not matter what the function changes.
    """

    def __init__(self, *, abstract: bool = False) -> None:
        self._abstract = abstract
        self._remembered = functools.lru_cache(_remembering)

    def _is_input(self, leaf: object) -> bool:
        return _is_array(leaf) or (self._abstract and isinstance(leaf, jax.ShapeDtypeStruct))

    def __call__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Traced:
        if isinstance(fn, types.MethodType):
            args, fn = (fn.__self__, *args), fn.__func__
        # The function goes with the arguments, because a model is often both callable and a pytree.
        call, arrays = _Skeleton.of((fn, tuple(args), kwargs), self._is_input)
        try:
            signature = _Signature(call, (call.tree, *map(_fingerprint, call.leaves)))
            trace = self._remembered(signature, self._abstract)
        except TypeError:
            on_arrays = _on_arrays(_Signature(call, None), self._abstract)
            return _trace(on_arrays, arrays, to_convert=not self._abstract)
        return trace(arrays)


def trace_rule(rule: Callable[..., Any], args: Sequence[Any]) -> Traced:
    """Traces one call of a rule that JAX calls, whose arguments may be symbolic zeros."""
    call, arrays = _Skeleton.of(args, _is_array)

    def converted(*arrays: Array) -> tuple[_Skeleton, list[Array]]:
        return _Skeleton.of(rule(*call.fill(arrays)), _is_array)

    return _trace(converted, arrays)
