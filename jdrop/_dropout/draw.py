"""Drawing a packed mask. docs/stream.md is the specification."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jdrop import _xla
from jdrop._core import checks, meshes
from jdrop._core.checks import Rate
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.claim import claim_key
from jdrop._packed import PackedMask, from_words
from jdrop._stream.decision import clear_padding, mask_words
from jdrop._stream.packing import packed_axis, word_grid


@jax.jit(static_argnames=("shape", "sharding", "axis"))
def draw(
    key: Array,
    rate: Rate,
    shape: tuple[int, ...],
    sharding: NamedSharding | None = None,
    axis: int | None = None,
) -> PackedMask:
    """Draws a whole mask of the given sharding, packed along `axis` if there is one."""
    axis = axis or packed_axis(shape)
    grid = word_grid(shape, axis)
    sharding = meshes.for_words(sharding, shape, axis)

    key = _xla.key_in_own_kernel(claim_key(key, rate, shape))

    def words(drawn: tuple[int, ...]) -> Array:
        keep = mask_words(key, rate, shape, axis, [(0, n) for n in drawn], sharding)
        return clear_padding(keep, (shape or (1,))[axis], axis, sharding)

    return from_words(_xla.words_in_own_kernel(words, grid, axis), shape, axis)


def draw_mask(
    key: ArrayLike | None,
    shape: int | Sequence[int],
    rate: ArrayLike,
    *,
    axis_name: AxisName = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> PackedMask:
    """Draws the mask that `dropout` uses for this key, shape and rate.

    Args:
        key: One typed or legacy PRNG key. A static rate of 0 or 1 needs none.
        shape: The mask's shape.
        rate: The probability of dropping each element. A traced rate outside
            [0, 1] drops everything, and `apply_mask` then gives NaN.
        axis_name: The mapped axes along which masks differ. In `shard_map` it is
            required unless the key varies along every manual axis.
        out_sharding: The mask's sharding. Where shards would cut words, the packed
            axis is left unsharded.

    Returns:
        The packed mask.

    Example:
        >>> jdrop.draw_mask(jax.random.key(0), (512, 768), 0.25)
        PackedMask(shape=(512, 768), kept=74.9%)
    """
    key, shape, switch = checks.key(key), checks.shape(shape), Switch.of(rate)
    sharding = meshes.named(out_sharding)
    meshes.check_fits(sharding, shape)
    if (key := switch.key_to_draw_with(key)) is None:
        mask = PackedMask.pack(jnp.full(shape, not switch.is_on))
    else:
        axes = meshes.differing_axes(axis_name, key, meshes.tracked_axes(), shared=True)
        explicit = meshes.explicit_part(sharding)
        key = meshes.onto_mesh(meshes.fold(key, axes), explicit)
        mask = draw(key, switch.rate, shape, explicit)
    words = meshes.constrain(mask.words, meshes.for_words(sharding, shape, mask.axis or -1))
    return PackedMask(words, mask.axis, mask.length)
