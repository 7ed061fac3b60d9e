"""The base of the NNX layers: a rate, a flag and an RNG stream, held as `nnx.Dropout` does."""

from collections.abc import Callable
from typing import Any, ClassVar, TypedDict

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import layers
from jdrop._core import checks
from jdrop._core.meshes import AxisName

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


def hold_rate(rate: Any, name: str = "rate") -> Any:
    """A rate as an attribute: a number is static, and an array is state."""
    if isinstance(rate, nnx.Variable):
        checks.rate(rate[...], name)
        return rate
    checked = checks.rate(rate, name)
    return DropoutRate(jnp.asarray(rate)) if isinstance(rate, Array | np.ndarray) else checked


def read_rate(rate: Any) -> Any:
    """The value of a rate that may be state."""
    return rate.get_value() if isinstance(rate, nnx.Variable) else rate


class Stochastic(nnx.Module):
    """A module that draws masks in training."""

    def __init__(
        self,
        rate: ArrayLike,
        *,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        axis_name: AxisName = None,
        forward_mode: bool = False,
    ) -> None:
        self.rate = hold_rate(rate)
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        self.axis_name = layers.hashable_axes(axis_name)
        self.forward_mode = forward_mode
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs[rng_collection]
        if not isinstance(rngs, nnx.RngStream | None):
            raise TypeError(
                f"rngs must be an nnx.Rngs, an nnx.RngStream or None, got "
                f"{checks.describe(rngs)}. Pass nnx.Rngs(key), or give the key to each call."
            )
        self.rngs: Any = nnx.data(None) if rngs is None else rngs.fork()

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`.

        Args:
          deterministic: if True, turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _flag(self, given: Any = None) -> Any:
        flag = self.deterministic if given is None else given
        if flag is None:
            raise ValueError(
                f"deterministic is None in both the constructor and the call of "
                f"{type(self).__name__}. Pass it to either, or use train(), eval() or nnx.view."
            )
        return flag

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
                "but dropout is active. Pass rngs=nnx.Rngs(0) to either, or call eval()."
            )
        return key

    def _run(
        self,
        function: Callable[..., Any],
        inputs: tuple[Any, ...],
        deterministic: Any = None,
        rngs: KeySource = None,
        rate: Any = None,
        return_mask: bool = False,
    ) -> Any:
        rate, flag = read_rate(self.rate if rate is None else rate), self._flag(deterministic)
        return layers.call(
            function, self, inputs, rate, flag, lambda: self._next_key(rngs), return_mask
        )


class Layer(Stochastic):
    """The module of a function `(key, x, rate, ...) -> (y, mask)`."""

    _function: ClassVar[Callable[..., Any]]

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
        return self._run(type(self)._function, (inputs,), deterministic, rngs, rate, return_mask)
