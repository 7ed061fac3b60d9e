"""What takes the place of a `jax.random.bernoulli`: jdrop's mask at the same probability."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jdrop._core import meshes
from jdrop._core.numerics import widen_exactly
from jdrop._dropout.claim import mark_site
from jdrop._dropout.draw import draw
from jdrop._packed import PackedMask

# Below this, float32 would lose too many of a probability's digits in `1 - p`.
_SMALL = 2.0**-7


def _packed(
    key: Array, p: Array, shape: tuple[int, ...], sharding: NamedSharding | None
) -> PackedMask:
    # A small probability is drawn as the rate, and the mask is then inverted.
    invert = ~(p >= _SMALL)
    rate = jnp.where(invert, p, 1 - p)
    mask = draw(key, jnp.where(rate > 0, rate, 0).astype(np.float32), shape, sharding)
    flip = jnp.where(invert, np.uint32(2**32 - 1), np.uint32(0))
    # `sites` reads the probability from this second mark, since the draw's own may be inverted.
    return jax.tree.map(lambda words: mark_site(words ^ flip, p, shape), mask)


@jax.jit(static_argnames=("shape", "key_axes", "result"))
def packed_bernoulli(
    key: Array,
    p: Array,
    shape: tuple[int, ...],
    key_axes: tuple[int, ...],
    result: jax.core.ShapedArray,
) -> Array:
    """For each key, a mask of `shape` that is True with probability `p`, in the type `result`."""
    p = widen_exactly(lax.stop_gradient(p).reshape(()))
    whole = result.sharding if result.sharding.mesh.explicit_axes else None
    each = whole and NamedSharding(
        whole.mesh, PartitionSpec(*whole.spec[result.ndim - len(shape) :])
    )

    def one(key: Array) -> Array:
        return _packed(key, p, shape, each).unpack()

    for _ in key_axes:
        one = jax.vmap(one)
    keep = one(key.transpose(key_axes))
    keep = lax.reshape(keep, result.shape, out_sharding=whole)
    return meshes.vary_like(meshes.reshard(keep, whole), key, p)
