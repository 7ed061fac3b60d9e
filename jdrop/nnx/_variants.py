"""A module for each variant.

Each takes its function's options, and `Dropout`'s `deterministic`, `rng_collection`, `rngs`,
`axis_name` and `forward_mode`.
"""

import dataclasses
from typing import Any

from jax.typing import ArrayLike

from jdrop._bindings import operations
from jdrop.nnx._layer import ArrayLayer, KeySource, Stochastic


@dataclasses.dataclass(eq=False, repr=False)
class ChannelDropout(ArrayLayer, operations.ChannelDropout):
    """Drops whole channels: see `jdrop.channel_dropout`."""


@dataclasses.dataclass(eq=False, repr=False)
class DropPath(ArrayLayer, operations.DropPath):
    """Drops whole examples, for stochastic depth: see `jdrop.drop_path`."""


@dataclasses.dataclass(eq=False, repr=False)
class RecurrentDropout(ArrayLayer, operations.RecurrentDropout):
    """Drops the same features at every time step: see `jdrop.recurrent_dropout`."""


@dataclasses.dataclass(eq=False, repr=False)
class AlphaDropout(ArrayLayer, operations.AlphaDropout):
    """Keeps mean 0 and variance 1, for SELU networks: see `jdrop.alpha_dropout`."""


@dataclasses.dataclass(eq=False, repr=False)
class GaussianDropout(ArrayLayer, operations.GaussianDropout):
    """Multiplies by Gaussian noise, which `return_mask` returns: see `jdrop.gaussian_dropout`."""


@dataclasses.dataclass(eq=False, repr=False)
class DropBlock(ArrayLayer, operations.DropBlock):
    """Drops whole blocks of a feature map: see `jdrop.drop_block`."""


@dataclasses.dataclass(eq=False, repr=False)
class TokenDropout(ArrayLayer, operations.TokenDropout):
    """Keeps a fixed count of tokens, whose indices `return_mask` returns.

    See `jdrop.token_dropout`.
    """


@dataclasses.dataclass(eq=False, repr=False)
class Zoneout(Stochastic, operations.Zoneout):
    """Keeps parts of the previous state: see `jdrop.zoneout`, and `ZoneoutCell` for an RNN."""

    def __call__(
        self,
        previous: Any,
        new: Any,
        *,
        deterministic: ArrayLike | None = None,
        rngs: KeySource = None,
        rate: ArrayLike | None = None,
        return_mask: bool = False,
    ) -> Any:
        """Mixes two states, which may be pytrees. The rest is as in `Dropout.__call__`."""
        switch = self._switch_of_call(rate, deterministic)
        return self._run((previous, new), switch, lambda: self._next_key(rngs), return_mask)
