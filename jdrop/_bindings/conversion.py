"""What `convert` does with each module, and what it tells the user, in NNX and in Linen."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable
from typing import Protocol, cast

from jax import Array

from jdrop._bindings.layers import Layer, hashable_axes
from jdrop._core import checks
from jdrop._core.meshes import AxisName

AttentionFn = Callable[..., Array]

NOTHING_FOUND = "convert found nothing to convert: no Flax Dropout or default attention function."


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked options of `convert`."""

    axis_name: AxisName = None
    forward_mode: bool = False

    @classmethod
    def of(cls, axis_name: AxisName, forward_mode: object) -> "Options":
        """Checks the options."""
        return cls(hashable_axes(axis_name), checks.static_flag(forward_mode, "forward_mode"))

    def bind(self, attention_fn: AttentionFn) -> AttentionFn:
        """jdrop's attention function, with these options."""
        if self == Options():
            return attention_fn
        return functools.partial(
            attention_fn, axis_name=self.axis_name, forward_mode=self.forward_mode
        )


class Kind(enum.Enum):
    """What a module is to `convert`."""

    FLAX_DROPOUT = enum.auto()
    FLAX_ATTENTION = enum.auto()
    OUR_LAYER = enum.auto()
    OUR_ATTENTION = enum.auto()
    SUBCLASS = enum.auto()
    CUSTOM_ATTENTION = enum.auto()
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Api:
    """The classes and functions of NNX or of Linen that `convert` must tell apart."""

    dropout: type
    attention_layers: tuple[type, ...]
    flax_attention_fn: AttentionFn
    our_attention_fn: AttentionFn

    def kind(self, module: object) -> Kind:
        """The one decision of both converters."""
        if isinstance(module, Layer):
            return Kind.OUR_LAYER
        if isinstance(module, self.dropout):
            return Kind.FLAX_DROPOUT if type(module) is self.dropout else Kind.SUBCLASS
        if not isinstance(module, self.attention_layers):
            return Kind.OTHER
        function = cast(AttentionLayer, module).attention_fn
        if function is self.flax_attention_fn:
            return Kind.FLAX_ATTENTION if type(module) in self.attention_layers else Kind.SUBCLASS
        if isinstance(function, functools.partial):
            function = function.func
        return Kind.OUR_ATTENTION if function is self.our_attention_fn else Kind.CUSTOM_ATTENTION


class AttentionLayer(Protocol):
    """What jdrop reads of Flax's attention layers."""

    attention_fn: AttentionFn
    dropout_rate: float


def place(path: Iterable[object]) -> str:
    """A module's path, as a message shows it."""
    return "/".join(map(str, path)) or "the model"


def skipped(kind: Kind, path: Iterable[object], module: object) -> str:
    """The warning for a module that `convert` leaves as it is."""
    if kind is Kind.CUSTOM_ATTENTION:
        why = "it has a custom attention_fn, which may do other work."
    else:
        why = (
            f"{type(module).__name__} is a subclass, which may do other work. Give it jdrop's "
            "Dropout as its base, or jdrop's attention_fn."
        )
    return f"convert skipped {place(path)}: {why}"
