"""Workarounds in the softmax and its cross-entropy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdrop._core import meshes
from jdrop._xla import compute_floats_once, on_lone_cpu

# A logarithm takes about as long as this many multiplies.
_LOG_COST = 16
_MOST_SLABS = 8
# Transposing an operand pays if the other is this many times its size.
_WORTH_TRANSPOSING = 8

Contract = Callable[[Array, Array, int, int], Array]
"""A matrix product, given each operand's contracted axis."""


def look_up_labels(x: Array, labels: Array, axis: int, usual: Callable[[], Array]) -> Array:
    """Gives `usual()`, which finds each row's value at its label by a select and a sum.

    The CPU back end of JAX 0.10 to 0.12 writes the select out at full size, and JAX 0.11's GPU
    back end may spend a pass over `x` on it. So there one element a row is read instead. The
    labels must be in range.
    """

    def look_up() -> Array:
        return jnp.take_along_axis(x, labels, axis, mode="promise_in_bounds")

    sharding = meshes.explicit(x)
    if sharding is not None and sharding.spec[axis] is not None:
        return usual()
    return lax.platform_dependent(cpu=look_up, cuda=look_up, default=usual)


def scatter_on_cpu(
    x: Array, labels: Array, change: Array, axis: int, usual: Callable[[], Array]
) -> Array:
    """Gives `usual()`, which adds `change` to each row of `x` at its label by a select.

    On the CPU of JAX 0.10 to 0.12, comparing every class with the label slows the loop that
    computes `x`. Updating one element a row afterwards costs nothing.
    """

    def scatter() -> Array:
        # checkify reports an index that is out of range, and crashes on a vmapped scatter.
        inside = jnp.clip(labels, 0, x.shape[axis] - 1)
        places = (*jnp.indices(labels.shape, labels.dtype, sparse=True)[:-1], inside)
        changes = jnp.where(inside == labels, change, 0)
        return x.at[places].add(changes, mode="promise_in_bounds", wrap_negative_indices=False)

    return on_lone_cpu(x.size, scatter, usual) if axis == x.ndim - 1 else usual()


def unshared_difference(logits: Array, top: Array, scale: float) -> Array:
    """Gives `(logits - top) * scale`, in a form that XLA cannot share with the softmax's own.

    JAX 0.10 to 0.12 would store a shared `logits - top` at full size. `scale` is a power of 2,
    so its products are exact.
    """
    return logits * scale - top * scale


def unshared_top(top: Array, total: Array) -> Array:
    """Gives `top`, in a form that makes an accelerator's backward pass repeat the exponentials.

    JAX 0.10 to 0.12 would store the forward pass's at full size. Only a CPU reads them faster
    than it computes them. `total` is at least 1.
    """
    return lax.platform_dependent(cpu=lambda: top, default=lambda: jnp.where(total > 0, top, 0))


def losses_in_own_kernel(losses: Array) -> Array:
    """Gives `losses`, whose logarithm JAX 0.10 to 0.12 do not vectorise inside a CPU's sum."""
    return on_lone_cpu(_LOG_COST * losses.size, lambda: compute_floats_once(losses), lambda: losses)


def transpose_first(left: Array, right: Array, contract: Contract) -> Array:
    """Gives `left.T @ right`, which JAX 0.10 leaves to a slower library on a CPU."""
    if jax.__version_info__ < (0, 11) and right.size >= _WORTH_TRANSPOSING * left.size:
        return contract(compute_floats_once(left.T), right, 1, 0)
    return contract(left, right, 0, 0)


def add_product_in_slabs(total: Array, left: Array, right: Array, contract: Contract) -> Array:
    """Gives `total + left.T @ right`.

    A CPU (JAX 0.10 to 0.12) stores a whole product before it adds it. So the product is taken
    in slabs, which fit where the chunk's logits were.
    """

    def usual() -> Array:
        return total + contract(left, right, 0, 0)

    def in_slabs() -> Array:
        rows, width = left.shape
        counts = range(max(-(-width // rows), 1), _MOST_SLABS + 1)
        count = next((count for count in counts if width % count == 0), 1)
        size = width // count

        def add_slab(number: Array, total: Array) -> Array:
            start = number * size
            product = transpose_first(
                lax.dynamic_slice_in_dim(left, start, size, 1), right, contract
            )
            slab = lax.dynamic_slice_in_dim(total, start, size) + product
            return lax.dynamic_update_slice_in_dim(total, slab, start, 0)

        return lax.fori_loop(0, count, add_slab, total)

    return on_lone_cpu(left.size * right.shape[1], in_slabs, usual)
