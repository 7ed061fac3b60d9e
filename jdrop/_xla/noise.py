"""Drawing a whole random word for each element, and making noise of it."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jdrop._core import meshes
from jdrop._stream.cipher import coordinates, pick_word, random_words, words_at
from jdrop._xla.barriers import compute_floats_once, in_own_kernel
from jdrop._xla.lone_cpu import on_lone_cpu
from jdrop._xla.words import WORD_COST

_EVEN_ROW = 64


def _interleave(block: list[Array]) -> Array:
    """A block's four words along a new last axis. XLA would repeat the cipher for a stack."""
    axes, shape = range(block[0].ndim), (*block[0].shape, 4)
    block = [lax.broadcast_in_dim(word, shape, axes) for word in block]
    lane = lax.broadcasted_iota(np.int32, shape, len(axes), out_sharding=meshes.explicit(block[0]))
    return pick_word(block, lane)


def share_blocks_on_cpu(
    key: Array,
    shape: tuple[int, ...],
    sharding: NamedSharding | None,
    finish: Callable[[Array], Array],
    usual: Callable[[], Array],
) -> Array:
    """Gives `usual()`, which runs the cipher for each element, picks a word, and finishes it.

    An accelerator fuses that into its consumer. A CPU does better to run the cipher once for
    four elements, in a kernel of its own. With two consumers, JAX 0.12 would also split
    `finish` into a pass over memory for each costly operation.
    """
    *rows, length = shape or (1,)
    blocks = -(-length // 4)
    count, whole_blocks = math.prod(rows) * blocks, meshes.for_words(sharding, shape, -1)

    def cut(values: Array) -> Array:
        values = lax.reshape(values, (*rows, 4 * blocks), out_sharding=whole_blocks)
        return meshes.reshard(values[..., :length].reshape(shape), sharding)

    def in_own_rows() -> Array:
        words = _interleave(random_words(key, (*rows, blocks), 1, whole_blocks))
        return compute_floats_once(finish(cut(words)))

    def in_even_rows() -> Array:
        # A loop over short rows, or over a single long one, is not vectorised (JAX 0.10 to 0.12).
        def values() -> Array:
            row, column = coordinates((-(-count // _EVEN_ROW), _EVEN_ROW))
            number, each = lax.mul(row, np.uint32(_EVEN_ROW)) + column, np.uint32(blocks)
            block = words_at(key, lax.div(number, each), lax.rem(number, each), 1)
            return finish(_interleave(block))

        return cut(in_own_kernel(values).ravel()[: 4 * count])

    def on_cpu() -> Array:
        if count > 2**32:
            return in_own_rows()
        return on_lone_cpu(WORD_COST * math.prod(shape), in_even_rows, in_own_rows)

    if length > 2**32:  # A uint32 can number the blocks, but not the elements.
        return in_own_rows()
    return lax.platform_dependent(cpu=on_cpu, default=usual)


def index_in_each_thread(index: Array, row: ArrayLike) -> Array:
    """Gives `index`, the position along the last axis, in a form that depends on the row.

    XLA's GPU back end (JAX 0.11) would compute what depends only on it in a kernel of its own.
    LLVM then could not see that a thread's four elements share one cipher block.
    """
    return lax.sub(lax.add(index, row), row)


def redraw_on_accelerators[Result](multiply: Callable[[Array], Result], x: Array) -> Result:
    """Gives `multiply(x)`, which multiplies by noise that it draws.

    XLA (JAX 0.10 to 0.12) keeps the noise for the backward pass, at four bytes an element.
    Only a CPU, where arithmetic costs more than memory, should.
    """
    return lax.platform_dependent(x, cpu=multiply, default=jax.checkpoint(multiply))
