"""The tools that the workarounds are built from."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def divide_by_one(words: Array) -> Array:
    """Gives unsigned `words`, which a CPU will not compute again inside each consumer.

    XLA's CPU back end (JAX 0.10 to 0.12) removes barriers before it fuses, but never repeats
    a division. It cannot tell that the divisor is 1. LLVM can, and emits nothing for it.
    """
    return lax.optimization_barrier(lax.div(words, (words | 1) & 1))


def compute_once(words: Array) -> Array:
    """Gives unsigned `words`, which XLA would otherwise compute again inside each consumer."""
    return lax.platform_dependent(words, cpu=divide_by_one, default=lax.optimization_barrier)


@jax.custom_jvp
def compute_floats_once(x: Array) -> Array:
    """`compute_once` for floating-point values."""
    words = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(compute_once(words), x.dtype)


compute_floats_once.defjvps(lambda tangent, *_: tangent)


def in_own_kernel(compute: Callable[[], Array]) -> Array:
    """Gives `compute()`, which XLA will not fuse even into its only consumer.

    Nothing fuses out of a conditional, and the barrier hides that this one is always taken.
    """
    compute = jax.jit(compute)
    always = lax.optimization_barrier(jnp.asarray(True))
    return lax.cond(always, compute, lambda: jnp.zeros_like(compute()))
