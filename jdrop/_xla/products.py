"""Matrix products for attention's tiles."""

import math

from jax import Array, lax
from jax.typing import DTypeLike

_BATCH = "bk"


def _should_swap(first: str, second: str, result: str, size: dict[str, int]) -> bool:
    """Whether a product moves less memory with its operands swapped."""

    def transposed(left: str, right: str) -> int:
        moves = {left: left[-1] in result, right: right[-1] not in result}
        moves[result] = result[-1] not in right
        return sum(math.prod(size[axis] for axis in axes) for axes in moves if moves[axes])

    return transposed(second, first) < transposed(first, second)


def contract(
    left: Array,
    right: Array,
    layouts: tuple[str, str, str],
    key_heads: int,
    precision: lax.PrecisionLike,
    dtype: DTypeLike,
) -> Array:
    """An einsum over each example (b) and key head (k), whose query heads (h) share that head.

    XLA (JAX 0.10 to 0.12) transposes any array whose last axis is not the one that its matrix
    product wants last, and `jnp.einsum` orders the operands with no thought for that.
    """

    def grouped(x: Array, layout: str) -> Array:
        if (axis := layout.find("h")) < 0:
            return x
        group = x.shape[axis] // key_heads
        return x.reshape(*x.shape[:axis], key_heads, group, *x.shape[axis + 1 :])

    left, right = grouped(left, layouts[0]), grouped(right, layouts[1])
    first, second, result = (layout.replace("h", "kg") for layout in layouts)
    size = dict(zip(first + second, left.shape + right.shape, strict=True))
    known = {axis: length if isinstance(length, int) else 1 for axis, length in size.items()}
    if _should_swap(first, second, result, known):
        left, right, first, second = right, left, second, first
    contracting, batch = (
        ([first.index(axis) for axis in axes], [second.index(axis) for axis in axes])
        for axes in ([axis for axis in first if axis not in result], _BATCH)
    )
    out = lax.dot_general(left, right, (contracting, batch), precision, dtype)
    order = [*_BATCH, *[axis for axis in first + second if axis in result and axis not in _BATCH]]
    size["h"] = key_heads * size["g"]
    out = out.transpose([order.index(axis) for axis in result])
    return out.reshape([size[axis] for axis in layouts[2]])
