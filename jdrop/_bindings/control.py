"""One control for all of a model's dropout: what it does to each layer's rate and flag."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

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


@dataclasses.dataclass(frozen=True)
class Change:
    """The checked arguments of one `with_dropout`."""

    rate: Rate | None = dataclasses.field(compare=False)
    scale: Rate | None = dataclasses.field(compare=False)
    off: Flag = dataclasses.field(compare=False)
    effect: Hashable
    """What it is in jit's cache key: its values, unless one is an array, which equals nothing."""

    @classmethod
    def of(cls, rate: object, scale: object, off: object) -> "Change":
        """Checks the arguments."""
        values = (
            None if rate is None else Switch.of_layer(rate).rate,
            None if scale is None else _checked_scale(scale),
            checks.flag(off, "off"),
        )
        has_array = any(isinstance(value, Array) for value in values)
        return cls(*values, effect=object() if has_array else values)

    def adjust(self, switch: Switch) -> Switch:
        """A layer's rate and flag after this change."""
        rate = switch.rate if self.rate is None else self.rate
        if self.scale is not None:
            rate = _times(rate, self.scale)
        return Switch(rate, _either(switch.deterministic, self.off))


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

    def adjust(self, switch: Switch) -> Switch:
        """A layer's rate and flag after every change."""
        for change in self.changes:
            switch = change.adjust(switch)
        return switch


NO_CONTROL = Control()

Path = tuple[Any, ...]
Only = Callable[[Path, Any], bool]


@dataclasses.dataclass(frozen=True)
class Request:
    """One call of `with_dropout`, or with no change, of `with_masks`."""

    change: Change | None
    only: Only | None

    def __post_init__(self) -> None:
        if self.only is not None and (isinstance(self.only, type) or not callable(self.only)):
            raise TypeError(
                f"only must be a function of a layer's path and the layer, got "
                f"{checks.describe(self.only)}. An example is lambda path, layer: 'head' in path."
            )

    @property
    def effect(self) -> Hashable:
        """What it is in jit's cache key."""
        return self.change and self.change.effect, self.only

    def covers(self, path: Path, module: object) -> bool:
        """Whether it applies to this layer."""
        return self.only is None or bool(self.only(path, module))

    def after(self, earlier: Control) -> Control:
        """A layer's control, with this request added."""
        if self.change is None:
            return Control(earlier.changes, records=True)
        return Control((*earlier.changes, self.change), earlier.records)


def control_of(requests: Iterable[Request], path: Path, module: object) -> Control:
    """What these requests ask of one layer."""
    control = NO_CONTROL
    for request in requests:
        if request.covers(path, module):
            control = request.after(control)
    return control
