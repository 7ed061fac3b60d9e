"""What every module that drops has, in NNX and in Linen."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdrop._bindings.control import NO_CONTROL
from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._packed import PackedMask

NextKey = Callable[[], Array]


def typed_key(key: object, name: str = "key") -> Array:
    """One key of either kind, as a typed one."""
    key = checks.key(key, name)
    if key is None:
        raise TypeError(f"{name} must be a PRNG key, got None. Make one with jax.random.key(seed).")
    return jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key


def hashable_axes(axis_name: AxisName) -> AxisName:
    """An `axis_name` that can be a static attribute."""
    return tuple(axis_name) if isinstance(axis_name, list) else axis_name


def _packed(mask: Array | PackedMask) -> Array | PackedMask:
    """Packs a bool mask. A multiplier or a list of indices stays as it is."""
    return PackedMask.pack(mask) if isinstance(mask, Array) and mask.dtype == jnp.bool else mask


# Flax has its own rules for equality and printing, so no dataclass here defines them.
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Layer:
    """The options that every layer has. A Flax module inherits them as its fields."""

    rng_collection: str = "dropout"
    axis_name: AxisName = None
    forward_mode: bool = False

    # `with_dropout` and `with_masks` set this. It has no annotation, so it is no field.
    _control = NO_CONTROL

    def _check_options(self) -> None:
        """Checks the fields, and leaves them in normal form. A subclass adds its own."""
        if not isinstance(self.rng_collection, str):
            raise TypeError(
                f"rng_collection must be a name such as 'dropout', got "
                f"{checks.describe(self.rng_collection)}."
            )
        self.axis_name = hashable_axes(self.axis_name)
        self.forward_mode = checks.static_flag(self.forward_mode, "forward_mode")

    def _switch(self, rate: object, deterministic: object, rate_name: str = "rate") -> Switch:
        """The rate and the flag that hold for this call, under the whole model's control."""
        return self._control.adjust(Switch.of_layer(rate, deterministic, rate_name))

    @property
    def _records(self) -> bool:
        return self._control.records

    def _record(self, masks: Any) -> None:
        """Hands a mask, or a pytree of them, to Flax's capture if `with_masks` asked for it."""
        if self._control.records:
            self._sow(jax.tree.map(_packed, masks))

    def _sow(self, masks: Any) -> None:
        raise NotImplementedError
