"""The classes that Flax's attention layer and bridge become, with their state as it was."""

from typing import Any

from flax import nnx
from jax import Array

from jdrop._bindings import controlled_attention
from jdrop._bindings.control import NO_CONTROL
from jdrop._bindings.overriding import overriding_all
from jdrop._packed import PackedMask
from jdrop.linen._convert import Converted
from jdrop.linen._interceptor import Plan
from jdrop.nnx._layer import first_flag


class ControlledAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` under `with_dropout` or `with_masks`."""

    _control = NO_CONTROL

    def _sow(self, mask: PackedMask | None) -> None:
        self.sow(nnx.Intermediate, "mask", mask)

    def __call__(self, *args: Any, deterministic: bool | None = None, **kwargs: Any) -> Array:
        switch = controlled_attention.switch_of(
            self._control,
            self.dropout_rate,
            lambda: first_flag(deterministic, self.deterministic, "MultiHeadAttention"),
        )
        if switch.is_on and self.rngs is None and kwargs.get("rngs") is None:
            raise ValueError(
                "Dropout is active in a MultiHeadAttention that has no RNG stream, as one built "
                "with dropout_rate=0 has not. Pass rngs= to with_dropout, or to the layer's call."
            )
        sow = self._sow if self._control.records else None
        with overriding_all(self, controlled_attention.fields(self.attention_fn, switch, sow)):
            return super().__call__(*args, deterministic=False, **kwargs)


class Bridge(nnx.bridge.ToNNX):
    """`nnx.bridge.ToNNX`, which calls its Linen module through `jdrop.linen.convert`."""

    to_nnx__plan: Plan  # Flax takes an attribute without this prefix for a Linen variable.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        converted = Converted(self.to_nnx__module, self.to_nnx__plan, is_whole_model=False)
        with overriding_all(self, {"to_nnx__module": converted}):
            return super().__call__(*args, **kwargs)
