"""A loop over equal chunks of rows, which copies nothing whole and keeps a batch sharded."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._core import meshes

# The rows whose logits one device holds at once. Each chunk reads the kernel and rewrites its
# gradient, so larger chunks are faster and smaller ones take less memory.
CHUNK_ROWS = 512
# A kernel wider than that gets fewer, to leave room for a tied embedding's transposed copy.
_ROWS_IF_WIDE = 416
# With few classes a chunk takes more rows, up to this many logits, or its kernels would be tiny.
CHUNK_LOGITS = 2**20

# A chunk draws on at least this many evenly spaced runs of rows. If the compiler shards the
# batch, as it may without any type showing it, every device then has a part of every chunk.
_RUNS = 16


class Chunk(NamedTuple):
    """The same stretch of rows in every run."""

    start: Array
    size: int
    owned: Array
    """How many of its first rows are its own. The next chunk does the others again."""

    def read(self, x: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(x, self.start, self.size, 1, allow_negative_indices=False)
        return lax.collapse(rows, 0, 2)

    def write(self, x: Array, rows: Array) -> Array:
        rows = rows.astype(x.dtype).reshape(x.shape[0], self.size, x.shape[2])
        return lax.dynamic_update_slice_in_dim(x, rows, self.start, 1, allow_negative_indices=False)

    def is_own(self, runs: int) -> Array:
        rows = lax.broadcasted_iota(self.owned.dtype, (runs, self.size, 1), 1)
        return lax.collapse(rows < self.owned, 0, 2)


def _auto_devices(arrays: object) -> int:
    """How many devices the compiler may spread a chunk over, as far as any mesh shows."""
    found = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)]
    return max(
        math.prod(mesh.shape[name] for name in mesh.auto_axes)
        for mesh in (jax.sharding.get_abstract_mesh(), *found)
    )


def _chunk_rows(width: int, classes: int) -> int:
    if not (isinstance(width, int) and isinstance(classes, int)):
        return CHUNK_ROWS
    rows = _ROWS_IF_WIDE if width > CHUNK_ROWS > _ROWS_IF_WIDE else CHUNK_ROWS
    # A very wide kernel's gradient costs more to rewrite, and outweighs this many rows of logits.
    return max(rows, CHUNK_LOGITS // classes, width // 2)


def as_runs(x: Array, operands: object) -> Array:
    """`x` with the axes `(run, row, last)`. `operands` is a pytree of all that the loop reads."""
    rows = math.prod(x.shape[:-1])
    runs = math.gcd(rows, _RUNS * _auto_devices(operands)) if isinstance(rows, int) else 1
    return x.reshape(runs, rows // runs, x.shape[-1])


def for_each_chunk[Carry](
    x: Array, classes: int, operands: object, step: Callable[[Carry, Chunk], Carry], carry: Carry
) -> Carry:
    """Loops over the rows of `x`, in runs. If they do not divide, the first two chunks overlap."""
    runs, rows, width = x.shape
    most = max(_chunk_rows(width, classes) * _auto_devices(operands) // runs, 1)
    count = jax.core.max_dim((rows + most - 1) // most, 1)
    size = (rows + count - 1) // count if isinstance(rows, int) else jax.core.min_dim(rows, most)
    ends = jnp.asarray(rows, np.int32) - size * jnp.arange(count, dtype=np.int32)[::-1]

    def body(carry: Carry, end: Array) -> tuple[Carry, None]:
        start = jnp.maximum(end - size, 0)
        return step(carry, Chunk(start, size, end - start)), None

    carry = jax.tree.map(lambda leaf: meshes.vary_like(leaf, operands), carry)
    return lax.scan(body, carry, ends)[0]
