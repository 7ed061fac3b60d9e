"""The base of the Linen layers: a rate, a flag and an RNG collection, as in `nn.Dropout`."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import layers
from jdrop._core import checks
from jdrop._core.meshes import AxisName


def run(
    function: Callable[..., Any],
    layer: Any,
    inputs: tuple[Any, ...],
    deterministic: Any,
    rng: Array | None,
    rate: Any,
    return_mask: bool,
) -> Any:
    """Calls a layer's function. Not a method, which Linen would wrap at a cost to each call."""

    def next_key() -> Array | None:
        return layer.make_rng(layer.rng_collection) if rng is None else checks.key(rng, "rng")

    flag = nn.merge_param("deterministic", layer.deterministic, deterministic)
    rate = layer.rate if rate is None else rate
    return layers.call(function, layer, inputs, rate, flag, next_key, return_mask)


class Stochastic(nn.Module):
    """A module that draws masks in training. `Dropout` describes the fields."""

    _: dataclasses.KW_ONLY
    deterministic: ArrayLike | None = None
    rng_collection: str = "dropout"
    axis_name: AxisName = None
    forward_mode: bool = False


class Layer(Stochastic):
    """The module of a function `(key, x, rate, ...) -> (y, mask)`."""

    _function: ClassVar[Callable[..., Any]]
    rate: ArrayLike

    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: ArrayLike | None = None,
        rng: Array | None = None,
        *,
        rate: ArrayLike | None = None,
        return_mask: bool = False,
    ) -> Any:
        """Applies the layer. The arguments are those of `Dropout.__call__`."""
        return run(type(self)._function, self, (inputs,), deterministic, rng, rate, return_mask)
