"""The base of the Linen layers: a rate, a flag and an RNG collection, as in `nn.Dropout`."""

import warnings
from typing import Any

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import conversion, layers
from jdrop._bindings.operations import Operation
from jdrop._core import checks


def sow_masks(module: nn.Module, masks: Any) -> None:
    """Stores a layer's masks among the intermediates, or says why it cannot."""
    if not module.is_initializing() and not module.sow("intermediates", "mask", masks):
        warnings.warn(
            f"with_masks lost the mask of {conversion.place(module.path)}, where 'intermediates' "
            "is not mutable. Pass mutable='intermediates' to apply, and put it in the "
            "variable_axes of any nn.scan or nn.vmap around the layer.",
            stacklevel=2,
        )


class Stochastic(layers.Layer, nn.Module, kw_only=True):
    """A module that draws masks in training. `Dropout` describes the fields."""

    deterministic: ArrayLike | None = None

    def __post_init__(self) -> None:
        self._check_options()
        if isinstance(self, Operation):
            checks.rate(self.rate)
        if self.deterministic is not None:
            checks.flag(self.deterministic)
        super().__post_init__()

    @nn.nowrap
    def _sow(self, masks: Any) -> None:
        sow_masks(self, masks)


def run[Inputs](
    operation: Operation[Inputs],
    module: Stochastic | nn.Dropout,
    inputs: Inputs,
    deterministic: ArrayLike | None,
    rng: Array | None,
    rate: ArrayLike | None,
    return_mask: bool,
) -> Any:
    """A layer's call, with the flag and the keys of `module`, which may be Flax's Dropout."""

    def next_key() -> Array:
        key = checks.key(rng, "rng")
        return module.make_rng(module.rng_collection) if key is None else key

    flag = nn.merge_param("deterministic", module.deterministic, deterministic)
    switch = operation._switch(operation.rate if rate is None else rate, flag)
    return operation._run(inputs, switch, next_key, return_mask)


class ArrayLayer(Stochastic, Operation[ArrayLike], kw_only=True):
    """The module of a function of one array."""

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
        return run(self, self, inputs, deterministic, rng, rate, return_mask)
