"""A module for each variant.

Each takes its function's options, and `Dropout`'s `deterministic`, `rng_collection`,
`axis_name` and `forward_mode`.
"""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import operations
from jdrop.linen._layer import ArrayLayer, Stochastic, run


class ChannelDropout(ArrayLayer, operations.ChannelDropout, kw_only=True):
    """Drops whole channels: see `jdrop.channel_dropout`."""


class DropPath(ArrayLayer, operations.DropPath, kw_only=True):
    """Drops whole examples, for stochastic depth: see `jdrop.drop_path`."""


class RecurrentDropout(ArrayLayer, operations.RecurrentDropout, kw_only=True):
    """Drops the same features at every time step: see `jdrop.recurrent_dropout`."""


class AlphaDropout(ArrayLayer, operations.AlphaDropout, kw_only=True):
    """Keeps mean 0 and variance 1, for SELU networks: see `jdrop.alpha_dropout`."""


class GaussianDropout(ArrayLayer, operations.GaussianDropout, kw_only=True):
    """Multiplies by Gaussian noise, which `return_mask` returns: see `jdrop.gaussian_dropout`."""


class DropBlock(ArrayLayer, operations.DropBlock, kw_only=True):
    """Drops whole blocks of a feature map: see `jdrop.drop_block`."""


class TokenDropout(ArrayLayer, operations.TokenDropout, kw_only=True):
    """Keeps a fixed count of tokens, whose indices `return_mask` returns.

    See `jdrop.token_dropout`.
    """


class Zoneout(Stochastic, operations.Zoneout, kw_only=True):
    """Keeps parts of the previous state: see `jdrop.zoneout`, and `ZoneoutCell` for an RNN."""

    def __call__(
        self,
        previous: Any,
        new: Any,
        deterministic: ArrayLike | None = None,
        rng: Array | None = None,
        *,
        rate: ArrayLike | None = None,
        return_mask: bool = False,
    ) -> Any:
        """Mixes two states, which may be pytrees. The rest is as in `Dropout.__call__`."""
        return run(self, self, (previous, new), deterministic, rng, rate, return_mask)
