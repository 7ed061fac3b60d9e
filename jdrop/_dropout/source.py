"""Where an operation's masks come from: its key, its rate and its flag."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jdrop._core import meshes
from jdrop._core.checks import Rate
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.apply import Mask
from jdrop._dropout.draw import draw


class MaskSource(NamedTuple):
    """The checked arguments that decide a mask. A jitted function takes them as one."""

    key: Array | None
    """This shard's key, or `None` where a static rate of 1 drops everything."""
    rate: Rate
    deterministic: Array | None
    """The flag if it is traced, or `None` for a static False."""

    @property
    def active_rate(self) -> Rate:
        """The rate, or 0 where a traced flag turns dropout off."""
        if self.deterministic is None:
            return self.rate
        return jnp.where(self.deterministic, 0, self.rate)

    def mask(self, x: Array, shared: Sequence[int] = ()) -> Mask:
        """Draws the mask for `x`, with one decision for all of the `shared` axes."""
        shape = mask_shape(x, shared)
        if self.key is None:
            return jnp.full(shape, self.active_rate == 0)
        return draw(self.key, self.active_rate, shape, meshes.explicit(x, shape))


def mask_source(
    key: Array | None,
    data: object,
    switch: Switch,
    axis_name: AxisName,
    *,
    shared: bool,
    key_name: str = "key",
) -> MaskSource | None:
    """The source of the masks for this shard of `data`, or `None` if dropout is off.

    `shared` says that one decision covers several elements.
    """
    if not switch.is_on:
        return None
    if (key := switch.key_to_draw_with(key, key_name)) is not None:
        key = meshes.shard_key(key, axis_name, data, shared=shared)
    flag = None if switch.deterministic is False else jnp.asarray(switch.deterministic)
    return MaskSource(key, switch.rate, flag)


def mask_shape(x: Array, shared: Sequence[int]) -> tuple[int, ...]:
    """The shape of `x`, with size 1 along the `shared` axes."""
    return tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))


@jax.jit(static_argnames=("shared", "dtype"))
def all_kept(x: Array, shared: tuple[int, ...] = (), dtype: DTypeLike = bool) -> Array:
    """The mask of a call that drops nothing."""
    shape = mask_shape(x, shared)
    return jnp.ones(shape, dtype, out_sharding=meshes.explicit(x, shape))
