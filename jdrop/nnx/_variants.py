"""A module for each variant.

Each takes its function's options, and `Dropout`'s `deterministic`, `rng_collection`, `rngs`,
`axis_name` and `forward_mode`.
"""

from collections.abc import Sequence
from typing import Any, Unpack

from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._variants.alpha import alpha_dropout
from jdrop._variants.block import drop_block
from jdrop._variants.gaussian import gaussian_dropout
from jdrop._variants.structured import channel_dropout, drop_path, recurrent_dropout
from jdrop._variants.tokens import token_dropout
from jdrop._variants.zoneout import zoneout
from jdrop.nnx._layer import Common, KeySource, Layer, Stochastic


class ChannelDropout(Layer):
    """Drops whole channels: see `jdrop.channel_dropout`."""

    _function = staticmethod(channel_dropout)

    def __init__(
        self, rate: ArrayLike, *, channel_axis: int = -1, **common: Unpack[Common]
    ) -> None:
        self.channel_axis = checks.integer(channel_axis, "channel_axis")
        super().__init__(rate, **common)


class DropPath(Layer):
    """Drops whole examples, for stochastic depth: see `jdrop.drop_path`."""

    _function = staticmethod(drop_path)


class RecurrentDropout(Layer):
    """Drops the same features at every time step: see `jdrop.recurrent_dropout`."""

    _function = staticmethod(recurrent_dropout)

    def __init__(self, rate: ArrayLike, *, time_axis: int = 1, **common: Unpack[Common]) -> None:
        self.time_axis = checks.integer(time_axis, "time_axis")
        super().__init__(rate, **common)


class AlphaDropout(Layer):
    """Keeps mean 0 and variance 1, for SELU networks: see `jdrop.alpha_dropout`."""

    _function = staticmethod(alpha_dropout)

    def __init__(
        self, rate: ArrayLike, *, broadcast_dims: Sequence[int] = (), **common: Unpack[Common]
    ) -> None:
        self.broadcast_dims = checks.integers(broadcast_dims, "broadcast_dims")
        super().__init__(rate, **common)


class GaussianDropout(Layer):
    """Multiplies by Gaussian noise, which `return_mask` returns: see `jdrop.gaussian_dropout`."""

    _function = staticmethod(gaussian_dropout)

    def __init__(
        self, rate: ArrayLike, *, broadcast_dims: Sequence[int] = (), **common: Unpack[Common]
    ) -> None:
        self.broadcast_dims = checks.integers(broadcast_dims, "broadcast_dims")
        super().__init__(rate, **common)


class DropBlock(Layer):
    """Drops whole blocks of a feature map: see `jdrop.drop_block`."""

    _function = staticmethod(drop_block)

    def __init__(
        self,
        rate: ArrayLike,
        block_size: int | Sequence[int],
        *,
        channel_axis: int = -1,
        **common: Unpack[Common],
    ) -> None:
        sizes = checks.integers(block_size, "block_size", least=1)
        self.block_size = sizes if isinstance(block_size, Sequence) or len(sizes) > 1 else sizes[0]
        self.channel_axis = checks.integer(channel_axis, "channel_axis")
        super().__init__(rate, **common)


class TokenDropout(Layer):
    """Keeps a fixed count of tokens, whose indices `return_mask` returns.

    See `jdrop.token_dropout`.
    """

    _function = staticmethod(token_dropout)

    def __init__(
        self, rate: float, *, num_prefix_tokens: int = 0, **common: Unpack[Common]
    ) -> None:
        self.num_prefix_tokens = checks.integer(num_prefix_tokens, "num_prefix_tokens", least=0)
        super().__init__(checks.rate(rate), **common)  # It sets a shape, so it is no state.


class Zoneout(Stochastic):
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
        return self._run(zoneout, (previous, new), deterministic, rngs, rate, return_mask)
