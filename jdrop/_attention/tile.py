"""A box of attention's weights, and the part of each array that goes with it.

Axes are named by letters: batch, query heads, key heads, queries (t), keys (s) and depth. An
array's layout is a string of them.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._attention.back_end import Cotangents, Result
from jdrop._attention.spec import Scoring, Spec

QUERIES, KEYS, WEIGHTS = "bthd", "bskd", "bhts"
RESULT_LAYOUTS = Result._make((QUERIES, WEIGHTS, WEIGHTS))


class Tile(NamedTuple):
    """Where a box starts and how long it is, along each axis that it does not span."""

    start: dict[str, Array]
    size: dict[str, int]

    def _box(self, x: Array, layout: str) -> tuple[list[Array | np.int32], list[int]]:
        cut = [
            axis in self.start and length not in (1, self.size[axis])
            for axis, length in zip(layout, x.shape, strict=True)
        ]
        starts = [self.start[a] if c else np.int32(0) for a, c in zip(layout, cut, strict=True)]
        sizes = [self.size[a] if c else n for a, c, n in zip(layout, cut, x.shape, strict=True)]
        return starts, sizes

    def read(self, x: Array, layout: str = WEIGHTS) -> Array:
        """This tile's part of `x`. Axes of size 1 stay, to be broadcast."""
        starts, sizes = self._box(x, layout)
        if tuple(sizes) == x.shape:
            return x
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    def write(self, x: Array, part: Array, layout: str = WEIGHTS) -> Array:
        """`x` with this tile's part replaced."""
        part = part.astype(x.dtype)
        if part.shape == x.shape:
            return part
        starts, _ = self._box(x, layout)
        return lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False)

    def add(self, x: Array, part: Array, layout: str = WEIGHTS) -> Array:
        """`x` with `part` added to this tile's part."""
        return self.write(x, self.read(x, layout) + part.astype(x.dtype), layout)

    def read_scoring(self, scoring: Scoring) -> Scoring:
        """`scoring` for this tile. Only the bias follows the weights' axes."""
        if scoring.bias is None:
            return scoring
        return dataclasses.replace(scoring, bias=self.read(scoring.bias))

    def read_spec(self, spec: Spec) -> Spec:
        """`spec` for this tile."""
        return Spec(jax.tree.map(self.read, spec.visibility), self.read_scoring(spec.scoring))

    def add_scoring(self, sums: Scoring, part: Scoring) -> Scoring:
        """Adds this tile's share to the gradient of a `Scoring`."""
        return jax.tree.map(
            lambda x, part: (
                x + part.astype(x.dtype) if x.shape == part.shape else self.add(x, part)
            ),
            sums,
            part,
        )

    def read_result(self, result: Result) -> Result:
        """This tile's rows of `result`."""
        return jax.tree.map(self.read, result, RESULT_LAYOUTS)

    def write_result(self, result: Result, part: Result) -> Result:
        """`result` with this tile's rows replaced."""
        return jax.tree.map(self.write, result, part, RESULT_LAYOUTS)

    def read_cotangents(self, cotangents: Cotangents) -> Cotangents:
        """This tile's rows of `cotangents`."""
        rows = jax.tree.map(self.read, cotangents.log_sum_exp)
        return Cotangents(self.read(cotangents.out, QUERIES), rows)


def repeat[T](count: int, step: Callable[[T, Array], T], state: T) -> T:
    """Folds `step` over `range(count)`. A static count makes it differentiable."""
    if count == 1:
        return step(state, jnp.int32(0))
    return lax.fori_loop(0, count, lambda i, state: step(state, jnp.int32(i)), state)
