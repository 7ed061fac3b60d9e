"""An einsum for attention's tiles that moves as little memory as it can."""

import math
from collections.abc import Sequence

from jax import Array, lax
from jax.typing import DTypeLike

_BATCH = "bh"


def contract(
    left: Array,
    right: Array,
    layouts: Sequence[str],
    precision: lax.PrecisionLike,
    dtype: DTypeLike,
) -> Array:
    """Sums over the axes that the last of the three `layouts` lacks, accumulating in `dtype`."""
    first, second, result = layouts
    size = dict(zip(first + second, left.shape + right.shape, strict=True))
    summed = [axis for axis in first if axis not in result]

    def free(layout: str) -> list[str]:
        return [axis for axis in layout if axis in result and axis not in _BATCH]

    def transposed(first: str, second: str) -> int:
        """The elements whose last axis is not the one that XLA's matrix product wants last."""
        moves = {first: first[-1] not in summed, second: second[-1] in summed}
        moves[result] = result[-1] not in second
        return sum(math.prod(map(size.__getitem__, axes)) for axes in moves if moves[axes])

    if transposed(second, first) < transposed(first, second):
        left, right, first, second = right, left, second, first
    contracting, batch = (
        ([first.index(axis) for axis in axes], [second.index(axis) for axis in axes])
        for axes in (summed, _BATCH)
    )
    out = lax.dot_general(left, right, (contracting, batch), precision, dtype)
    order = [*_BATCH, *free(first), *free(second)]
    return out.transpose([order.index(axis) for axis in result])
