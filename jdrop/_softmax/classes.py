"""The class axis: sums along it, and what lies at a label."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdrop import _xla
from jdrop._core import meshes
from jdrop._core.meshes import Axes
from jdrop._xla import softmax as workarounds


class Classes(NamedTuple):
    """Where an array's classes lie. A result for each row keeps the class axis, with size 1."""

    axis: int
    split: Axes = ()
    """The mapped axes whose shards each hold a run of the classes. Labels count them all."""

    def count(self, x: Array) -> int:
        """How many classes there are, on all shards together."""
        return x.shape[self.axis] * lax.axis_size(self.split)

    def sum(self, x: Array) -> Array:
        return lax.psum(_xla.reduce("sum", x, self.axis), self.split)

    def max(self, x: Array) -> Array:
        top = _xla.reduce("max", x, self.axis)
        return lax.pmax(top, self.split) if self.split else top

    def local(self, x: Array, labels: Array) -> Array:
        """The labels as positions in this shard of `x`. Other shards' are out of range."""
        if not self.split:
            return labels
        return labels - lax.axis_index(self.split).astype(labels.dtype) * x.shape[self.axis]

    def is_label(self, x: Array, labels: Array) -> Array:
        """True at each row's label, in the shape of `x`."""
        sharding = meshes.explicit(x)
        positions = lax.broadcasted_iota(labels.dtype, x.shape, self.axis, out_sharding=sharding)
        return self.local(x, labels) == positions

    def pick(self, x: Array, labels: Array) -> Array:
        """Each row's value at its label, or 0 for a label that is out of range."""

        def select() -> Array:
            return jnp.where(self.is_label(x, labels), x, 0).sum(self.axis, keepdims=True)

        picked = workarounds.look_up_labels(x, self.local(x, labels), self.axis, select)
        return lax.psum(picked, self.split)

    def pick_shared(self, values: Array, labels: Array) -> Array:
        """`pick` from one value a class, which all rows share."""
        positions = self.local(values, labels)
        inside = jnp.clip(positions, 0, values.size - 1)
        vector = meshes.reshard(values.ravel(), meshes.explicit(labels, [0]))
        picked = vector.at[inside].get(out_sharding=meshes.explicit(labels))
        return lax.psum(jnp.where(inside == positions, picked, 0), self.split)
