"""The loops over samples: one that stacks them, and one that takes their moments."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Sample = Callable[[Array], list[Array]]
"""Gives the model's outputs for a sample's number."""

Summary = Callable[[Sample, int], list[list[Array]]]
"""Gives one or more statistics of that many samples, each with an array for every output."""


def samples(sample: Sample, count: int) -> list[list[Array]]:
    """Every sample, along a new first axis."""
    return [lax.map(sample, jnp.arange(count, dtype=np.uint32))]


class _Mean(NamedTuple):
    """A running mean. Late values move it by less than a float's step, so `rest` collects them."""

    rounded: Array
    rest: Array

    def distance(self, value: Array) -> Array:
        return value - self.rounded - self.rest

    def including(self, value: Array, count: Array) -> "_Mean":
        """The mean of `count` values, of which `value` is the last."""
        count = count.astype(value.dtype)
        change = self.distance(value) / count + self.rest
        rounded = self.rounded + change
        rest = change - (rounded - self.rounded)
        # There is no distance between two infinities, but they have a weighted sum.
        weighted = self.rounded * ((count - 1) / count) + value / count
        finite = jnp.isfinite(change)
        return _Mean(jnp.where(finite, rounded, weighted), jnp.where(finite, rest, 0))


class _Moments(NamedTuple):
    """Welford's running mean and variance."""

    mean: _Mean
    variance: _Mean

    @classmethod
    def empty(cls, output: Array) -> "_Moments":
        """The moments of no samples, with the sharding of `output`, in float32 at least."""
        is_wide = jnp.issubdtype(output.dtype, jnp.inexact) and output.dtype.itemsize >= 4
        zero = jnp.zeros_like(output, output.dtype if is_wide else np.float32)
        return cls(_Mean(zero, zero), _Mean(zero.real, zero.real))

    def including(self, output: Array, count: Array) -> "_Moments":
        output = output.astype(self.mean.rounded.dtype)
        distance = jnp.abs(self.mean.distance(output))
        count = count.astype(distance.dtype)
        square = distance * ((count - 1) / count) * distance
        return _Moments(self.mean.including(output, count), self.variance.including(square, count))


def moments(sample: Sample, count: int) -> list[list[Array]]:
    """The mean and the variance, holding one sample at a time."""

    def step(carry: tuple[Array, list[_Moments]], _: None) -> tuple[tuple[Array, list], None]:
        number, so_far = carry
        pairs = zip(so_far, sample(number), strict=True)
        return (number + 1, [old.including(output, number + 1) for old, output in pairs]), None

    first = jnp.uint32(0)
    empty = [_Moments.empty(output) for output in jax.eval_shape(sample, first)]
    (_, results), _ = lax.scan(step, (first, empty), length=count)
    return [[each.mean.rounded for each in results], [each.variance.rounded for each in results]]
