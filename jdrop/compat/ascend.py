"""Ascend's `DropOutGenMask` and `DropOutDoMask`, and their byte format.

Flat element `i` is bit `i % 8` of byte `i // 8`, least significant first, and 1 keeps.
The bytes are padded to a multiple of 16.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jdrop import _xla
from jdrop._core import checks, meshes
from jdrop._core.checks import Rate
from jdrop._core.meshes import AxisName
from jdrop._core.numerics import nan_unless_valid, working_dtype
from jdrop._dropout.apply import masked_multiply
from jdrop._dropout.draw import draw_mask
from jdrop._packed import PackedMask, from_words, pack_along
from jdrop._stream.packing import WORD, word_grid

__all__ = ["do_mask", "gen_mask"]

_BLOCK = 128


def _byte_count(size: int) -> int:
    return -(-size // _BLOCK) * (_BLOCK // 8)


def _by_rows(sharding: NamedSharding | None, shape: Sequence[int]) -> NamedSharding | None:
    """The bytes' sharding if each shard holds whole rows and blocks, or else a replicated one."""
    if sharding is None:
        return None
    devices = sharding.mesh.size
    shards = devices // sharding.shard_shape((devices,))[0]
    if shape and shape[0] % shards == 0 and math.prod(shape) % (_BLOCK * shards) == 0:
        return sharding
    return NamedSharding(sharding.mesh, PartitionSpec())


def _flat_words(mask: PackedMask) -> Array:
    size = math.prod(mask.shape)
    if mask.axis == -1 and mask.length in (None, size):
        return mask.words.ravel()
    return _xla.join_rows_on_cpu(mask, lambda: pack_along(mask.unpack().reshape(size), -1).words)


@jax.jit(static_argnames="sharding")
def _to_bytes(mask: PackedMask, sharding: NamedSharding | None) -> Array:
    size = math.prod(mask.shape)
    flat = lax.bitcast_convert_type(_flat_words(mask), np.uint8).ravel()
    if padding := _byte_count(size) - flat.size:
        flat = jnp.pad(flat, (0, padding))
    return meshes.constrain(flat, sharding)


def gen_mask(
    key: ArrayLike | None,
    shape: int | Sequence[int],
    keep_prob: ArrayLike,
    *,
    axis_name: AxisName = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> Array:
    """Ascend's `DropOutGenMask`: `jdrop.draw_mask` at rate `1 - keep_prob`, as bytes.

    Args:
        key: One PRNG key. A static `keep_prob` of 0 or 1 needs none.
        shape: The shape of the data to be masked.
        keep_prob: The probability of keeping each element. It may be traced.
        axis_name: As in `jdrop.draw_mask`.
        out_sharding: The sharding of the bytes. Each device draws only its own if they
            cover whole rows of the first axis and a multiple of 128 elements.

    Returns:
        `16 * ceil(n / 128)` uint8 bytes for `n` elements, with the padding bits clear.

    Example:
        >>> from jdrop.compat import ascend
        >>> ascend.gen_mask(jax.random.key(0), (10, 13), 0.9).shape
        (32,)
    """
    shape, keep_prob = checks.shape(shape), checks.rate(keep_prob, "keep_prob")
    sharding = meshes.named(out_sharding)
    if sharding is not None and len(sharding.spec) > 1:
        raise ValueError(f"out_sharding must have one axis, as the bytes do; got {sharding.spec}.")
    # In float32 either way, so that a static and a traced keep_prob give one mask.
    rate = 1 - (np if isinstance(keep_prob, float) else jnp).float32(keep_prob)
    mask = draw_mask(key, shape, rate, axis_name=axis_name, out_sharding=_by_rows(sharding, shape))
    return _to_bytes(mask, sharding)


@jax.jit(static_argnames="forward_mode")
def _do_mask(x: Array, mask: Array, keep_prob: Rate, forward_mode: bool) -> Array:
    keep_prob = jnp.asarray(keep_prob, working_dtype(x.dtype))
    scale = nan_unless_valid(keep_prob, 1 / jnp.where(keep_prob == 0, 1, keep_prob))
    mask = jnp.where(keep_prob == 0, np.uint8(0), mask)
    mask = meshes.reshard(mask, _by_rows(meshes.explicit(mask), x.shape))
    words = lax.bitcast_convert_type(mask.reshape(mask.size // 4, 4), np.uint32)
    words = _xla.words_from_bytes_once(words[: -(-x.size // WORD)])
    if x.ndim and x.shape[-1] % WORD == 0:
        rows = from_words(words.reshape(word_grid(x.shape, -1)), x.shape, -1)
        return masked_multiply(rows, x, scale, forward_mode)

    def multiply(words: Array, x: Array, scale: Array) -> Array:
        keep = from_words(words, (x.size,), -1).unpack().reshape(x.shape)
        return masked_multiply(keep, x, scale, forward_mode)

    # The backward pass would otherwise save the unpacked mask.
    return jax.checkpoint(multiply, prevent_cse=False)(words, x, scale)


def do_mask(
    x: ArrayLike, mask: ArrayLike, keep_prob: ArrayLike, *, forward_mode: bool = False
) -> Array:
    """Ascend's `DropOutDoMask`: `x / keep_prob` where the mask keeps, and 0 elsewhere.

    Args:
        x: Floating-point data, of any shape.
        mask: uint8 bytes in `gen_mask`'s format. Padding bits are ignored.
        keep_prob: The probability at which the mask was drawn. It may be traced. At 0
            the result is all zeros.
        forward_mode: As in `jdrop.dropout`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> from jdrop.compat import ascend
        >>> ascend.do_mask(jnp.ones(4), np.full(16, 0b1101, np.uint8), 0.5)
        Array([2., 0., 2., 2.], dtype=float32)
    """
    x, mask = checks.data(x), checks.array(mask, "mask")
    if mask.dtype != np.uint8:
        raise TypeError(
            f"mask must be packed uint8 bytes, got dtype {mask.dtype}. Make it with gen_mask, "
            "or apply a bool mask with jdrop.apply_mask."
        )
    if mask.shape != (_byte_count(x.size),):
        raise ValueError(
            f"mask must have shape ({_byte_count(x.size)},), 16 bytes for every 128 elements of "
            f"x of shape {x.shape}; got shape {mask.shape}. Make it with gen_mask."
        )
    return _do_mask(x, mask, checks.rate(keep_prob, "keep_prob"), forward_mode)
