"""Argument checks. Each returns its argument in normal form, or raises with the fix."""

import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jdrop._core.numerics import widen_exactly

# After checking, a static value is a Python one, and an array is a traced value.
Rate = float | Array
Flag = bool | Array

_ARRAYS = (Array, np.ndarray, np.generic)


def _is_key(value: object) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def describe(value: object) -> str:
    """A value as an error message shows it: arrays by dtype and shape."""
    if isinstance(value, Array | np.ndarray) and (value.ndim or isinstance(value, Tracer)):
        return f"an array of dtype {value.dtype} and shape {value.shape}"
    text = repr(value)
    return text if len(text) < 80 else f"a {type(value).__name__}"


def array(value: Any, name: str) -> Array:
    """Anything that `jnp.asarray` accepts."""
    if isinstance(value, Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {describe(value)}.") from error


def data(value: Any, name: str = "x", *, real: bool = False) -> Array:
    """Floating-point data, or complex unless `real`."""
    value = array(value, name)
    if not jnp.issubdtype(value.dtype, jnp.floating if real else jnp.inexact):
        cast = f"Use {name}.astype(jnp.float32)"
        fix = "Check the order of the arguments" if _is_key(value) else cast
        kind = "real floating-point" if real else "floating-point or complex"
        raise TypeError(f"{name} must be {kind}, got dtype {value.dtype}. {fix}.")
    return value


def bool_mask(value: Any, name: str = "mask") -> Array:
    """A bool array."""
    value = array(value, name)
    if value.dtype != bool:
        raise TypeError(
            f"{name} must be bool, got dtype {value.dtype}. Check the order of the arguments, "
            f"or pass `{name} != 0`."
        )
    return value


def key(value: Any, name: str = "key") -> Array | None:
    """One typed or legacy key, or `None`."""
    if value is None:
        return None
    if isinstance(value, _ARRAYS):
        if _is_key(value):
            batch = value.shape
        elif value.dtype == np.uint32 and value.shape[-1:] in ((1,), (2,), (4,)):
            batch = value.shape[:-1]
        else:
            batch = None
        if batch == ():
            return array(value, name)
        if batch:
            raise ValueError(
                f"{name} must be one key, got a batch of shape {batch}. Map over it with jax.vmap."
            )
    raise TypeError(
        f"{name} must be a PRNG key, got {describe(value)}. Make one with jax.random.key(seed), "
        "and check the order of the arguments."
    )


def _scalar(value: Any, name: str, expected: str) -> Any:
    if isinstance(value, _ARRAYS) and value.ndim:
        raise ValueError(
            f"{name} must be a scalar, {expected}; got {describe(value)}. Check the order of "
            "the arguments, or map over it with jax.vmap."
        )
    return value


def rate(value: Any, name: str = "rate") -> Rate:
    """A probability. One that is not traced is checked and becomes a Python float.

    A traced one becomes float32 or float64.
    """
    if type(value) is not float:
        if isinstance(_scalar(value, name, "from 0 to 1"), _ARRAYS):
            real = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
        else:
            real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not real:
            raise TypeError(f"{name} must be a number from 0 to 1, got {describe(value)}.")
        if isinstance(value, Tracer):
            return widen_exactly(jnp.asarray(value))
        value = float(value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}. For 10%, pass 0.1.")
    return value


def is_static_zero(checked: Rate) -> bool:
    """Whether a share is known at compile time to be 0."""
    return isinstance(checked, float) and checked == 0


def flag(value: Any, name: str = "deterministic") -> Flag:
    """A truth value. One that is not traced becomes a Python bool."""
    if type(value) is bool:
        return value
    if not isinstance(_scalar(value, name, "True or False"), (int, *_ARRAYS)) or _is_key(value):
        raise TypeError(f"{name} must be True or False, got {describe(value)}.")
    return jnp.asarray(value, bool) if isinstance(value, Tracer) else bool(value)


def static_flag(value: Any, name: str) -> bool:
    """A truth value that shapes the program."""
    checked = flag(value, name)
    if not isinstance(checked, bool):
        raise TypeError(
            f"{name} must be a static True or False, got a traced value. Pass it through "
            "static_argnames under jax.jit."
        )
    return checked


def integer(value: Any, name: str, least: int | None = None) -> int:
    """A static integer."""
    if isinstance(value, _ARRAYS):
        whole = not value.ndim and jnp.issubdtype(value.dtype, jnp.integer)
    else:
        whole = hasattr(value, "__index__")
    if not whole or isinstance(value, bool | Tracer):
        raise TypeError(f"{name} takes static integers, got {describe(value)}.")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return operator.index(value)


def integers(values: Any, name: str, least: int | None = None) -> tuple[int, ...]:
    """One static integer, or any sequence of them."""
    many = isinstance(values, Iterable) and getattr(values, "ndim", None) != 0
    return tuple(integer(value, name, least) for value in (values if many else [values]))


def shape(value: Any) -> tuple[int, ...]:
    """An array shape."""
    return integers(value, "shape", least=0)


def axis(value: Any, ndim: int, name: str = "axis") -> int:
    """An axis of an array with `ndim` axes, counted from the front."""
    value = integer(value, name)
    if not -ndim <= value < ndim:
        fix = f"Use axes from {-ndim} to {ndim - 1}" if ndim else "A scalar has none"
        raise ValueError(f"{name} names axis {value} of an array with {ndim} axes. {fix}.")
    return value % ndim


def axes(values: Any, ndim: int, name: str) -> tuple[int, ...]:
    """Any number of axes, sorted and counted from the front."""
    return tuple(sorted({axis(value, ndim, name) for value in integers(values, name)}))


def rank(x: Array, least: int, layout: str) -> None:
    """Enough axes for the operation's `layout`."""
    if x.ndim < least:
        raise ValueError(f"x has too few axes: {layout} needs {least}, got shape {x.shape}.")


def broadcasts(name: str, small: Sequence[int], full: Sequence[int]) -> None:
    """A shape that broadcasts to `full` without enlarging it."""
    pairs = zip(reversed(small), reversed(full), strict=False)
    if len(small) > len(full) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(
            f"{name} has shape {tuple(small)}, which does not broadcast to {tuple(full)}. "
            "Give each axis that size, or size 1."
        )


def choice(name: str, value: object, options: Sequence[object]) -> None:
    """One of a few named options."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")
