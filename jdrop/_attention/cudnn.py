"""cuDNN's attention, which is `jax.nn`'s to run."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from jdrop._attention.arguments import Operands, Window, window_sides
from jdrop._attention.attend import Settings, declined
from jdrop._attention.spec import Spec


@jax.custom_vjp
def _without_gradient(residual: Array, out: Array) -> Array:
    """`residual`, whose gradient is an error. `jax.nn` would silently give it none."""
    return residual


def _forward(residual: CustomVJPPrimal, out: CustomVJPPrimal) -> tuple[Array, None]:
    return residual.value, None


def _backward(_: None, cotangent: Array | SymbolicZero) -> tuple[None, None]:
    if not isinstance(cotangent, SymbolicZero):
        raise declined("cudnn", "its residual has no gradient, and the loss depends on it")
    return None, None


_without_gradient.defvjp(_forward, _backward, symbolic_zeros=True)


def attend(
    given: Operands,
    spec: Spec,
    drops: bool,
    settings: Settings,
    *,
    is_causal: bool,
    scale: ArrayLike | None = None,
    local_window_size: Window = None,
) -> tuple[Array, Array | None]:
    """As `attend.attend`. cuDNN wants the last three arguments static, as they were given."""
    visibility, (left, right) = spec.visibility, window_sides(local_window_size)
    lacks = {
        "dropout": drops,
        "segment_ids": visibility.query_segments is not None,
        "query_offset": visibility.offset is not None,
        "traced local_window_size": isinstance(left, Array) or isinstance(right, Array),
        "score_fn": spec.scoring.score_fn is not None,
        "precision": settings.precision is not None,
        "forward_mode": settings.forward_mode,
    }
    if missing := [name for name, is_needed in lacks.items() if is_needed]:
        raise declined("cudnn", f"it is jax.nn's, which has no {' or '.join(missing)}")
    result = jax.nn.dot_product_attention(  # type: ignore[call-overload, misc]
        given.query,
        given.key,
        given.value,
        spec.scoring.bias,
        visibility.mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=jax.tree.map(jnp.ravel, visibility.query_lengths),
        key_value_seq_lengths=jax.tree.map(jnp.ravel, visibility.key_lengths),
        local_window_size=None if left is None else (left, right),
        implementation="cudnn",
        return_residual=settings.return_residual,
    )
    if not settings.return_residual:
        return result.astype(settings.dtype or result.dtype), None
    out, residual = result
    return out, _without_gradient(residual, out)
