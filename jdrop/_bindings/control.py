"""One control for all of a model's dropout: what it does to each layer's rate and flag."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jdrop._core import checks
from jdrop._core.checks import Flag, Rate
from jdrop._core.switch import Switch

_REAL = jnp.floating, jnp.integer


def _times(rate: Rate, scale: Rate) -> Rate:
    if checks.is_static_zero(rate) or checks.is_static_zero(scale):
        return 0.0  # Still static, so the layer still needs no key.
    if isinstance(rate, float) and isinstance(scale, float):
        if rate * scale > 1:
            raise ValueError(
                f"scale is {scale}, which takes a layer's rate of {rate} above 1. Lower it, or "
                "leave that layer out with only=."
            )
        return rate * scale
    # Half precision would round the product, and XLA may skip that rounding in one pass.
    dtype = jnp.result_type(float)
    return jnp.asarray(rate, dtype) * jnp.asarray(scale, dtype)


def _either(first: Flag, second: Flag) -> Flag:
    if isinstance(first, bool):
        return first or second
    if isinstance(second, bool):
        return second or first
    return first | second


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """The checked arguments of one `with_dropout`."""

    rate: Rate | None
    scale: Rate | None
    off: Flag

    @classmethod
    def of(cls, rate: object, scale: object, off: object) -> "Change":
        """Checks the arguments."""
        return cls(
            None if rate is None else Switch.of_layer(rate).rate,
            None if scale is None else _checked_scale(scale),
            checks.flag(off, "off"),
        )

    def adjust(self, switch: Switch) -> Switch:
        """A layer's rate and flag after this change."""
        rate = switch.rate if self.rate is None else self.rate
        if self.scale is not None:
            rate = _times(rate, self.scale)
        return Switch(rate, _either(switch.deterministic, self.off))

    # A change is part of jit's cache key, where an array can only stand for itself.
    def _key(self) -> tuple[object, ...]:
        values = self.rate, self.scale, self.off
        return tuple((Array, id(value)) if isinstance(value, Array) else value for value in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Change) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


def _checked_scale(scale: object) -> Rate:
    """A factor of 0 or more. As with a layer's rate, a JAX array counts as traced."""
    error = f"scale must be one finite number, 0 or more; got {checks.describe(scale)}."
    array = scale if isinstance(scale, Array) else np.asarray(scale)
    if array.ndim or not any(jnp.issubdtype(array.dtype, kind) for kind in _REAL):
        raise TypeError(error)
    if not isinstance(array, Tracer) and not 0 <= float(array) < math.inf:
        raise ValueError(error)
    return array if isinstance(array, Array) else float(array)


@dataclasses.dataclass(frozen=True)
class Control:
    """What `with_dropout` and `with_masks` ask of one layer. By default, nothing."""

    changes: tuple[Change, ...] = ()
    records: bool = False

    def then(self, later: "Control") -> "Control":
        """This control, followed by another."""
        return Control(self.changes + later.changes, self.records or later.records)

    def adjust(self, switch: Switch) -> Switch:
        """A layer's rate and flag after every change."""
        for change in self.changes:
            switch = change.adjust(switch)
        return switch
