"""What `convert` does with each module, and what it tells the user, in NNX and in Linen."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable
from typing import Protocol, cast

from jax import Array

from jdrop._attention.attend import Implementation, check_implementation
from jdrop._bindings.control import Control
from jdrop._bindings.layers import Layer, hashable_axes
from jdrop._core import checks
from jdrop._core.meshes import AxisName

AttentionFn = Callable[..., Array]

NOTHING_FOUND = "convert found nothing to convert: no Flax Dropout or default attention function."
NO_LAYER_FOUND = "with_dropout and with_masks found no dropout or attention layer to act on."


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked options of `convert`."""

    axis_name: AxisName = None
    forward_mode: bool = False
    implementation: Implementation = None

    @classmethod
    def of(
        cls, axis_name: AxisName, forward_mode: object, implementation: Implementation
    ) -> "Options":
        """Checks the options."""
        check_implementation(implementation)
        forward_mode = checks.static_flag(forward_mode, "forward_mode")
        return cls(hashable_axes(axis_name), forward_mode, implementation)

    def bind(self, attention_fn: AttentionFn) -> AttentionFn:
        """jdrop's attention function, with these options."""
        return attention_fn if self == Options() else _bound(attention_fn, self)

    def unused_implementation(self) -> str:
        """What to say if there is an `implementation`, and no attention layer to take it."""
        return (
            f"implementation is {self.implementation!r}, but convert found no attention layer to "
            "convert. Leave it out, or bind it to the layer's own attention_fn."
        )


@functools.cache  # Two conversions then give equal models, which share their compiled programs.
def _bound(attention_fn: AttentionFn, options: Options) -> AttentionFn:
    return functools.partial(
        attention_fn,
        axis_name=options.axis_name,
        forward_mode=options.forward_mode,
        implementation=options.implementation,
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


CONVERTED = frozenset({Kind.FLAX_DROPOUT, Kind.FLAX_ATTENTION})
SKIPPED = frozenset({Kind.SUBCLASS, Kind.CUSTOM_ATTENTION})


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

    def check_controllable(
        self, kind: Kind, control: Control, path: Iterable[object], module: object
    ) -> None:
        """Refuses a layer that might go on dropping as before, or whose mask is unknown."""
        is_attention = isinstance(module, self.attention_layers)
        if kind is Kind.SUBCLASS or (is_attention and type(module) not in self.attention_layers):
            why = f"{type(module).__name__} is a subclass, which may drop in its own way"
        elif kind is Kind.CUSTOM_ATTENTION and control.records:
            why = "it has a custom attention_fn, which may draw any mask"
        else:
            return
        name = "with_masks" if control.records else "with_dropout"
        raise TypeError(f"{name} cannot reach {place(path)}: {why}. Leave it out with only=.")


class AttentionLayer(Protocol):
    """What jdrop reads of Flax's attention layers."""

    attention_fn: AttentionFn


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
