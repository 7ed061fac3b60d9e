"""A module for each variant.

Each takes its function's options, and `Dropout`'s `deterministic`, `rng_collection`,
`axis_name` and `forward_mode`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jdrop._variants.alpha import alpha_dropout
from jdrop._variants.block import drop_block
from jdrop._variants.gaussian import gaussian_dropout
from jdrop._variants.structured import channel_dropout, drop_path, recurrent_dropout
from jdrop._variants.tokens import token_dropout
from jdrop._variants.zoneout import zoneout
from jdrop.linen._layer import Layer, Stochastic, run


class ChannelDropout(Layer):
    """Drops whole channels: see `jdrop.channel_dropout`."""

    _function = staticmethod(channel_dropout)
    _: dataclasses.KW_ONLY
    channel_axis: int = -1


class DropPath(Layer):
    """Drops whole examples, for stochastic depth: see `jdrop.drop_path`."""

    _function = staticmethod(drop_path)


class RecurrentDropout(Layer):
    """Drops the same features at every time step: see `jdrop.recurrent_dropout`."""

    _function = staticmethod(recurrent_dropout)
    _: dataclasses.KW_ONLY
    time_axis: int = 1


class AlphaDropout(Layer):
    """Keeps mean 0 and variance 1, for SELU networks: see `jdrop.alpha_dropout`."""

    _function = staticmethod(alpha_dropout)
    _: dataclasses.KW_ONLY
    broadcast_dims: Sequence[int] = ()


class GaussianDropout(Layer):
    """Multiplies by Gaussian noise, which `return_mask` returns: see `jdrop.gaussian_dropout`."""

    _function = staticmethod(gaussian_dropout)
    _: dataclasses.KW_ONLY
    broadcast_dims: Sequence[int] = ()


class DropBlock(Layer):
    """Drops whole blocks of a feature map: see `jdrop.drop_block`."""

    _function = staticmethod(drop_block)
    block_size: int | Sequence[int]
    _: dataclasses.KW_ONLY
    channel_axis: int = -1


class TokenDropout(Layer):
    """Keeps a fixed count of tokens, whose indices `return_mask` returns.

    See `jdrop.token_dropout`.
    """

    _function = staticmethod(token_dropout)
    _: dataclasses.KW_ONLY
    num_prefix_tokens: int = 0


class Zoneout(Stochastic):
    """Keeps parts of the previous state: see `jdrop.zoneout`, and `ZoneoutCell` for an RNN."""

    rate: ArrayLike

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
        return run(zoneout, self, (previous, new), deterministic, rng, rate, return_mask)
