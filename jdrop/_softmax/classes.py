"""The class axis: sums along it, and what lies at a label."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, P, lax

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

    def is_at(self, x: Array, positions: Array) -> Array:
        """True at each row's position, in the shape of `x`."""
        sharding = meshes.explicit(x)
        every = lax.broadcasted_iota(positions.dtype, x.shape, self.axis, out_sharding=sharding)
        return positions == every

    def _from_owner(self, x: Array, labels: Array, read: Callable[[Array], Array]) -> Array:
        """`read(positions)`, from the shard that holds each label. No position is out of range."""
        positions = self.local(x, labels)
        inside = jnp.clip(positions, 0, x.shape[self.axis] - 1)
        if not self.split:
            return read(inside)
        return lax.psum(jnp.where(inside == positions, read(inside), 0), self.split)

    def pick(self, x: Array, labels: Array) -> Array:
        """Each row's value at its label. It means nothing for a label that is out of range."""

        def read(positions: Array) -> Array:
            def select() -> Array:
                return jnp.where(self.is_at(x, positions), x, 0).sum(self.axis, keepdims=True)

            return workarounds.look_up_labels(x, positions, self.axis, select)

        return self._from_owner(x, labels, read)

    def pick_shared(self, values: Array, labels: Array) -> Array:
        """`pick` from one value a class, which all rows share."""
        sharding = meshes.explicit(labels)
        whole = meshes.reshard(values.ravel(), sharding and sharding.update(spec=P(None)))
        return self._from_owner(values, labels, lambda at: whole.at[at].get(out_sharding=sharding))
