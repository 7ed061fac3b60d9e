"""Applying a mask: the one masked multiply, and its gradient."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdrop import _xla
from jdrop._core import checks, meshes
from jdrop._core.checks import Flag, Rate
from jdrop._core.numerics import nan_unless_valid, working_dtype
from jdrop._packed import PackedMask

Scaling = Literal["train", "inference"]
Mask = PackedMask | Array


def unpack_for(mask: Mask, x: Array) -> Array:
    """The mask as bools, sharded to match `x`."""
    keep = _xla.unpack_beside(mask, x) if isinstance(mask, PackedMask) else mask
    return meshes.reshard(keep, meshes.explicit(x, keep.shape))


def _multiply(mask: Mask, x: Array, scale: Array) -> Array:
    if jnp.iscomplexobj(x):  # A complex product would turn inf + 0j into NaN.
        return lax.complex(_multiply(mask, x.real, scale), _multiply(mask, x.imag, scale))
    # Selecting before the product clears a dropped NaN or infinity.
    kept = _xla.select(unpack_for(mask, x), x, jnp.zeros_like(x, scale.dtype))
    return (kept * scale).astype(x.dtype)


def _forward(mask: Mask, x: Array, scale: Array) -> tuple[Array, tuple[Mask, Array]]:
    return _multiply(mask, x, scale), (mask, scale)


def _backward(saved: tuple[Mask, Array], cotangent: Array) -> tuple[None, Array, None]:
    mask, scale = saved
    return None, _multiply(mask, cotangent, scale), None


_multiply_with_vjp = jax.custom_vjp(_multiply)
_multiply_with_vjp.defvjp(_forward, _backward)
# Ordinary autodiff would save the unpacked mask, which is eight times the size.
_multiply_with_jvp = jax.checkpoint(_multiply, prevent_cse=False)


def masked_multiply(mask: Mask, x: Array, scale: Array, forward_mode: bool) -> Array:
    """`x * scale` where kept and 0 elsewhere, computed in the dtype of `scale`."""
    multiply = _multiply_with_jvp if forward_mode else _multiply_with_vjp
    plain = meshes.vary_like(meshes.reshard(x, meshes.explicit(x)), mask, scale)
    return meshes.reduced_like(multiply(mask, plain, lax.stop_gradient(scale)), x)


def kept_scale(
    rate: Rate, dtype: DTypeLike, deterministic: Flag = False, scaling: Scaling = "train"
) -> Array:
    """The factor for kept values of `dtype`."""
    rate = lax.stop_gradient(jnp.asarray(rate, working_dtype(dtype)))
    kept = nan_unless_valid(rate, 1 - rate)
    if scaling == "train":
        return jnp.where(deterministic, 1, 1 / jnp.where(kept == 0, 1, kept))
    return jnp.where(deterministic, kept, nan_unless_valid(rate, jnp.ones_like(rate)))


@jax.jit(static_argnames=("scaling", "forward_mode"))
def apply(
    mask: Mask,
    x: Array,
    rate: Rate,
    deterministic: Flag | None,
    scaling: Scaling,
    forward_mode: bool,
) -> Array:
    """`apply_mask` on checked arguments. A flag of `None` is False, known at compile time."""
    if deterministic is None:
        deterministic = False
    else:
        everything = jnp.where(deterministic, np.uint32(2**32 - 1), np.uint32(0))
        mask = jax.tree.map(lambda bits: bits | everything.astype(bits.dtype), mask)
    scale = kept_scale(rate, x.dtype, deterministic, scaling)
    return masked_multiply(mask, x, scale, forward_mode)


def evaluate(x: Array, rate: ArrayLike, scaling: Scaling, forward_mode: bool) -> Array:
    """The output when it is known at compile time that nothing is dropped."""
    if scaling == "train":
        return x
    return apply(jnp.asarray(True), x, checks.rate(rate), True, scaling, forward_mode)


def apply_mask(
    mask: PackedMask | ArrayLike,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    deterministic: ArrayLike = False,
    scaling: Scaling = "train",
    forward_mode: bool = False,
) -> Array:
    """Drops and scales `x` under a given mask, exactly as `dropout` does.

    Args:
        mask: A `PackedMask` or a bool array, True where kept, that broadcasts to `x`.
            The backward pass saves it as given, so pack it to save memory.
        x: Floating-point or complex data.
        rate: The rate at which the mask was drawn. It sets the scale.
        deterministic: Ignore the mask, as in evaluation. It may be traced.
        scaling: As in `dropout`.
        forward_mode: As in `dropout`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> jdrop.apply_mask(jnp.array([True, False]), jnp.array([1.0, jnp.nan]), 0.5)
        Array([2., 0.], dtype=float32)
    """
    mask = mask if isinstance(mask, PackedMask) else checks.bool_mask(mask)
    x, rate, deterministic = checks.data(x), checks.rate(rate), checks.flag(deterministic)
    checks.broadcasts("mask", mask.shape, x.shape)
    checks.choice("scaling", scaling, ("train", "inference"))
    if deterministic is True:
        return evaluate(x, rate, scaling, forward_mode)
    flag = None if deterministic is False else deterministic
    return apply(mask, x, rate, flag, scaling, forward_mode)
