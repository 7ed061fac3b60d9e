"""DropBlock: draw a packed mask of block corners, then grow each into a block."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop._core import checks, meshes
from jdrop._core.checks import Rate
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.apply import Mask, apply, unpack_for
from jdrop._dropout.draw import draw
from jdrop._dropout.source import MaskSource, all_kept, mask_source
from jdrop._packed import from_words
from jdrop._variants.structured import channel_layout

_RATE_BINS = 1024


@functools.lru_cache
def _seed_ratios(shape: tuple[int, ...], block: tuple[int, ...]) -> np.ndarray:
    """Seed rate over dropped share, at the middle of each bin of rates, and then at rate 1."""
    # An element that `covers` seeds can reach is dropped unless all of them are kept.
    covers, shares = np.ones(1), np.ones(1)
    for length, size in zip(shape, block, strict=True):
        if size > 1:
            index = np.arange(length)
            reach = np.minimum(index, length - size) - np.maximum(index - size + 1, 0) + 1
            reach, counts = np.unique(reach, return_counts=True)
            covers, group = np.unique(np.outer(covers, reach).ravel(), return_inverse=True)
            shares = np.bincount(group, np.outer(shares, counts / length).ravel())

    rates = (np.arange(_RATE_BINS) + 0.5) / _RATE_BINS
    ratios = np.zeros(_RATE_BINS)
    for step in 0.5 ** np.arange(1, 54):  # Bisection: the share grows with the seed rate.
        dropped = -np.expm1(np.outer(np.log1p(-rates * (ratios + step)), covers)) @ shares
        ratios += step * (dropped <= rates)
    return np.append(ratios, 1).astype(np.float32)


def _seed_rate(rate: Rate, shape: tuple[int, ...], block: tuple[int, ...]) -> Array:
    """The rate of block corners at which the expected dropped share is `rate`."""
    # A look-up and one product round alike on every back end, traced or not. A solver would not.
    rate = jnp.asarray(rate, np.float32)
    index = (jnp.clip(rate, 0, 1) * _RATE_BINS).astype(np.int32)
    return rate * lax.dynamic_index_in_dim(_seed_ratios(shape, block), index, keepdims=False)


def _grow(words: Array, axis: int, size: int) -> Array:
    """Spreads each clear bit over `size` places along `axis`, which gains `size - 1`."""
    window = [size if other == axis else 1 for other in range(words.ndim)]
    padding = [(length - 1, length - 1) for length in window]
    kept = np.uint32(2**32 - 1)
    return lax.reduce_window(words, kept, lax.bitwise_and, window, padding=padding)


def _block_mask(source: MaskSource, x: Array, block: tuple[int, ...], channel_axis: int) -> Mask:
    if source.key is None:
        return source.mask(x)
    corners = tuple(length - size + 1 for length, size in zip(x.shape, block, strict=True))
    rate, packed = _seed_rate(source.active_rate, x.shape, block), channel_axis - x.ndim
    words = draw(source.key, rate, corners, meshes.explicit(x, corners), packed).words
    for axis, size in enumerate(block):
        if size > 1:
            words = _grow(words, axis, size)
    return from_words(words, x.shape, packed)


@jax.jit(static_argnames=("block", "channel_axis", "forward_mode"))
def _drop_block(
    source: MaskSource, x: Array, block: tuple[int, ...], channel_axis: int, forward_mode: bool
) -> tuple[Array, Array]:
    mask = _block_mask(source, x, block, channel_axis)
    y = apply(mask, x, source.rate, source.deterministic, "train", forward_mode)
    return y, unpack_for(mask, x)


def _block_shape(
    block_size: int | Sequence[int], x: Array, spatial: tuple[int, ...]
) -> tuple[int, ...]:
    """The block's size along every axis of `x`."""
    sizes = checks.integers(block_size, "block_size", least=1)
    if not np.iterable(block_size):
        sizes *= len(spatial)
    lengths = tuple(x.shape[axis] for axis in spatial)
    if len(sizes) != len(spatial):
        raise ValueError(
            f"block_size {sizes} does not match the spatial axes {lengths} of x with shape "
            f"{x.shape}. Pass one integer, or one for each spatial axis."
        )
    if any(size > length for size, length in zip(sizes, lengths, strict=True)):
        raise ValueError(
            f"block_size {sizes} is larger than the map {lengths} of x with shape {x.shape}. "
            "Use a smaller block, and check channel_axis."
        )
    return tuple(sizes[spatial.index(axis)] if axis in spatial else 1 for axis in range(x.ndim))


def drop_block(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    block_size: int | Sequence[int],
    *,
    channel_axis: int = -1,
    deterministic: ArrayLike = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """Drops whole blocks from each channel's map, and divides the rest by `1 - rate`.

    Blocks lie wholly inside the map and may overlap, so the middle is dropped more
    often than the border. On average over the map, the dropped share is `rate`.

    Args:
        key: As in `dropout`.
        x: Data of shape `(batch, ..., channels)`, with one or more spatial axes.
        rate: The expected share of dropped elements. It may be traced.
        block_size: The block's side, or one for each spatial axis.
        channel_axis: Where the channels are. With 0, `x` is one example with no batch axis.
        deterministic: As in `dropout`.
        axis_name: As in `dropout` with `broadcast_dims`.
        forward_mode: As in `dropout`.

    Returns:
        `(y, mask)`. The mask is True where kept, and has the shape of `x`.

    Example:
        >>> y, mask = jdrop.drop_block(jax.random.key(0), jnp.ones((8, 14, 14, 64)), 0.2, 5)
        >>> round(float(mask.mean()), 1)
        0.8

    Reference:
        Ghiasi et al., "DropBlock: a regularization method for convolutional networks", 2018.
    """
    key, x = checks.key(key), checks.data(x)
    channel_axis, spatial = channel_layout(x, channel_axis)
    if not spatial:
        checks.rank(x, 3, "(batch, spatial axes..., channels)")
    block = _block_shape(block_size, x, spatial)
    source = mask_source(key, x, Switch.of(rate, deterministic), axis_name, shared=True)
    if source is None:
        return x, all_kept(x)
    return _drop_block(source, x, block, channel_axis, forward_mode)
