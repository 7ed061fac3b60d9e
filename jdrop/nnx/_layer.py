"""The base of the NNX layers: a rate, a flag and an RNG stream, held as `nnx.Dropout` does."""

import dataclasses
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import layers, operations
from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch

KeySource = nnx.Rngs | nnx.RngStream | Array | None


class DropoutRate(nnx.Variable):
    """A rate that was given as an array: state, but no parameter."""


class Common(TypedDict, total=False):
    """The constructor arguments that every layer has. `Dropout` describes them."""

    deterministic: bool | None
    rng_collection: str
    rngs: nnx.Rngs | nnx.RngStream | None
    axis_name: AxisName
    forward_mode: bool


def hold_rate(rate: ArrayLike | nnx.Variable, name: str = "rate") -> float | nnx.Variable:
    """A rate as an attribute: a number is static, and an array is state."""
    if isinstance(rate, nnx.Variable):
        checks.rate(rate[...], name)
        return rate
    checked = checks.rate(rate, name)
    if isinstance(rate, Array | np.ndarray):
        return DropoutRate(jnp.asarray(rate))
    return float(checked)


def read_rate(rate: ArrayLike | nnx.Variable) -> ArrayLike:
    """The value of a rate that may be state."""
    return rate.get_value() if isinstance(rate, nnx.Variable) else rate


def first_flag(given: ArrayLike | None, held: ArrayLike | None, layer: str) -> ArrayLike:
    """The call's `deterministic`, or else the layer's."""
    flag = held if given is None else given
    if flag is None:
        raise ValueError(
            f"deterministic is None in both the constructor and the call of {layer}. Pass it to "
            "either, or use train(), eval() or nnx.view."
        )
    return flag


def own_stream(rngs: object, collection: str) -> nnx.RngStream | None:
    """The stream that a layer forks from its `rngs` argument."""
    if isinstance(rngs, nnx.Rngs):
        rngs = rngs[collection]
    if not isinstance(rngs, nnx.RngStream | None):
        raise TypeError(
            f"rngs must be an nnx.Rngs, an nnx.RngStream or None, got "
            f"{checks.describe(rngs)}. Pass nnx.Rngs(key), or give the key to each call."
        )
    return None if rngs is None else rngs.fork()


@dataclasses.dataclass(eq=False, repr=False)
class Stochastic(nnx.Module, layers.Layer):
    """A module that draws masks in training. `Dropout` describes the fields."""

    rate: Any
    _: dataclasses.KW_ONLY
    deterministic: bool | None = False
    rngs: nnx.Rngs | nnx.RngStream | None = None

    def __post_init__(self) -> None:
        self._check_options()
        if self.deterministic is not None:
            checks.flag(self.deterministic)
        self.rate = nnx.data(hold_rate(self.rate))
        # NNX chose between state and static by the values as given, not as checked.
        for field in dataclasses.fields(self):
            if not nnx.has_data(value := vars(self)[field.name]):
                setattr(self, field.name, nnx.static(value))
        self.rngs = nnx.data(own_stream(self.rngs, self.rng_collection))

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`.

        Args:
          deterministic: if True, turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _flag(self, given: ArrayLike | None = None) -> ArrayLike:
        return first_flag(given, self.deterministic, type(self).__name__)

    def _next_key(self, given: KeySource = None) -> Array:
        source = self.rngs if given is None else given
        if isinstance(source, nnx.RngStream):
            return source()
        if isinstance(source, nnx.Rngs):
            return source[self.rng_collection]()
        key = checks.key(source, "rngs")
        if key is None:
            raise ValueError(
                f"rngs is None in both the constructor and the call of {type(self).__name__}, "
                "but dropout is active. Pass rngs=nnx.Rngs(0) to either or to with_dropout, or "
                "call eval()."
            )
        return key

    def _switch_of_call(self, rate: ArrayLike | None, deterministic: ArrayLike | None) -> Switch:
        """The switch, where the call's arguments win over the layer's."""
        rate = read_rate(self.rate if rate is None else rate)
        return self._switch(rate, self._flag(deterministic))

    def _sow(self, masks: Any) -> None:
        self.sow(nnx.Intermediate, "mask", masks)


class ArrayLayer(Stochastic, operations.Operation[ArrayLike]):
    """The module of a function of one array."""

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: ArrayLike | None = None,
        rngs: KeySource = None,
        rate: ArrayLike | None = None,
        return_mask: bool = False,
    ) -> Any:
        """Applies the layer. The arguments are those of `Dropout.__call__`."""
        switch = self._switch_of_call(rate, deterministic)
        return self._run(inputs, switch, lambda: self._next_key(rngs), return_mask)
