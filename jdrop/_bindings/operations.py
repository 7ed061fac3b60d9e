"""Each function as a layer: its options, their checks, and the call that passes them on.

NNX's and Linen's modules inherit these, so an option is added here and nowhere else.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings.layers import Layer, NextKey
from jdrop._core import checks
from jdrop._core.switch import Switch
from jdrop._dropout.apply import Scaling
from jdrop._dropout.dropout import dropout
from jdrop._variants.alpha import alpha_dropout
from jdrop._variants.block import drop_block
from jdrop._variants.gaussian import gaussian_dropout
from jdrop._variants.structured import channel_dropout, drop_path, recurrent_dropout
from jdrop._variants.tokens import token_dropout
from jdrop._variants.zoneout import zoneout


@dataclasses.dataclass(eq=False, repr=False)
class Operation[Inputs](Layer):
    """A layer that is one call of a function `(key, inputs, rate, ...) -> (outputs, mask)`."""

    rate: ArrayLike

    def _operate(self, key: Array | None, x: Inputs, switch: Switch) -> tuple[Any, Any]:
        raise NotImplementedError

    def _is_identity(self, switch: Switch) -> bool:
        """Whether the call may hand back its input unexamined."""
        return False

    def _run(self, x: Inputs, switch: Switch, next_key: NextKey, return_mask: bool) -> Any:
        """The whole call, once the module has found its rate and its flag."""
        if not return_mask and self._is_identity(switch):
            return x
        outputs, mask = self._operate(next_key() if switch.needs_key else None, x, switch)
        if switch.is_on:
            self._record(mask)
        return (outputs, mask) if return_mask else outputs


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _Broadcasting(Operation[ArrayLike]):
    broadcast_dims: Sequence[int] = ()

    def _check_options(self) -> None:
        super()._check_options()
        self.broadcast_dims = checks.integers(self.broadcast_dims, "broadcast_dims")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _OverChannels(Operation[ArrayLike]):
    channel_axis: int = -1

    def _check_options(self) -> None:
        super()._check_options()
        self.channel_axis = checks.integer(self.channel_axis, "channel_axis")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Dropout(_Broadcasting):
    scaling: Scaling = "train"

    def _check_options(self) -> None:
        super()._check_options()
        checks.choice("scaling", self.scaling, ("train", "inference"))

    def _is_identity(self, switch: Switch) -> bool:
        # Inference scaling changes the input in evaluation too, unless the rate is 0.
        return not switch.is_on if self.scaling == "train" else checks.is_static_zero(switch.rate)

    def _operate(self, key: Array | None, x: ArrayLike, switch: Switch) -> tuple[Array, Array]:
        return dropout(
            key,
            x,
            switch.rate,
            broadcast_dims=self.broadcast_dims,
            deterministic=switch.deterministic,
            scaling=self.scaling,
            axis_name=self.axis_name,
            forward_mode=self.forward_mode,
        )


class ChannelDropout(_OverChannels):
    def _operate(self, key: Array | None, x: ArrayLike, switch: Switch) -> tuple[Array, Array]:
        return channel_dropout(
            key,
            x,
            switch.rate,
            channel_axis=self.channel_axis,
            deterministic=switch.deterministic,
            axis_name=self.axis_name,
            forward_mode=self.forward_mode,
        )


class DropPath(Operation[ArrayLike]):
    def _operate(self, key: Array | None, x: ArrayLike, switch: Switch) -> tuple[Array, Array]:
        return drop_path(
            key,
            x,
            switch.rate,
            deterministic=switch.deterministic,
            axis_name=self.axis_name,
            forward_mode=self.forward_mode,
        )


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class RecurrentDropout(Operation[ArrayLike]):
    time_axis: int = 1

    def _check_options(self) -> None:
        super()._check_options()
        self.time_axis = checks.integer(self.time_axis, "time_axis")

    def _operate(self, key: Array | None, x: ArrayLike, switch: Switch) -> tuple[Array, Array]:
        return recurrent_dropout(
            key,
            x,
            switch.rate,
            time_axis=self.time_axis,
            deterministic=switch.deterministic,
            axis_name=self.axis_name,
            forward_mode=self.forward_mode,
        )


class AlphaDropout(_Broadcasting):
    def _operate(self, key: Array | None, x: ArrayLike, switch: Switch) -> tuple[Array, Array]:
        return alpha_dropout(
            key,
            x,
            switch.rate,
            broadcast_dims=self.broadcast_dims,
            deterministic=switch.deterministic,
            axis_name=self.axis_name,
            forward_mode=self.forward_mode,
        )


class GaussianDropout(_Broadcasting):
    def _operate(self, key: Array | None, x: ArrayLike, switch: Switch) -> tuple[Array, Array]:
        # Forward mode always works here, so either value of `forward_mode` is met.
        return gaussian_dropout(
            key,
            x,
            switch.rate,
            broadcast_dims=self.broadcast_dims,
            deterministic=switch.deterministic,
            axis_name=self.axis_name,
        )


@dataclasses.dataclass(eq=False, repr=False)
class DropBlock(_OverChannels):
    block_size: int | Sequence[int]

    def _check_options(self) -> None:
        super()._check_options()
        sizes = checks.integers(self.block_size, "block_size", least=1)
        self.block_size = sizes if np.iterable(self.block_size) else sizes[0]

    def _operate(self, key: Array | None, x: ArrayLike, switch: Switch) -> tuple[Array, Array]:
        return drop_block(
            key,
            x,
            switch.rate,
            self.block_size,
            channel_axis=self.channel_axis,
            deterministic=switch.deterministic,
            axis_name=self.axis_name,
            forward_mode=self.forward_mode,
        )


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class TokenDropout(Operation[ArrayLike]):
    num_prefix_tokens: int = 0

    def _check_options(self) -> None:
        super()._check_options()
        self.num_prefix_tokens = checks.integer(
            self.num_prefix_tokens, "num_prefix_tokens", least=0
        )
        self.rate = checks.rate(self.rate)  # It sets a shape, so it must not become state.

    def _operate(self, key: Array | None, x: ArrayLike, switch: Switch) -> tuple[Array, Array]:
        # Forward mode always works here too. The function refuses a traced rate or flag.
        return token_dropout(
            key,
            x,
            cast(float, switch.rate),
            num_prefix_tokens=self.num_prefix_tokens,
            deterministic=cast(bool, switch.deterministic),
            axis_name=self.axis_name,
        )


class Zoneout(Operation[tuple[Any, Any]]):
    def _operate(self, key: Array | None, x: tuple[Any, Any], switch: Switch) -> tuple[Any, Any]:
        previous, new = x
        return zoneout(
            key,
            previous,
            new,
            switch.rate,
            deterministic=switch.deterministic,
            axis_name=self.axis_name,
            forward_mode=self.forward_mode,
        )
