"""Drawing a whole random word for each element, and making noise of it."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jdrop._core import meshes
from jdrop._stream.cipher import pick_word, random_words
from jdrop._xla.barriers import in_own_kernel
from jdrop._xla.lone_cpu import on_lone_cpu
from jdrop._xla.words import WORD_COST

Result = TypeVar("Result")


def share_blocks_on_cpu(
    key: Array, shape: tuple[int, ...], sharding: NamedSharding | None, usual: Callable[[], Array]
) -> Array:
    """Gives `usual()`, which runs the cipher for each element and picks one word of the four.

    An accelerator fuses that into its consumer. A CPU does better to run it once for four
    elements, but XLA (JAX 0.10 to 0.12) repeats it for each operand of a stack, and in any
    consumer that it is fused into. So the four words are selected, in a kernel of their own.
    """
    *rows, length = shape or (1,)
    blocks = -(-length // 4)
    whole_blocks = meshes.for_words(sharding, shape, -1)

    def interleaved() -> Array:
        grid, stacked = (*rows, blocks), (*rows, blocks, 4)
        block = random_words(key, grid, 1, whole_blocks)
        block = [lax.broadcast_in_dim(word, stacked, range(len(grid))) for word in block]
        sharding = meshes.explicit(block[0])
        return pick_word(
            block, lax.broadcasted_iota(np.int32, stacked, len(grid), out_sharding=sharding)
        )

    def by_blocks() -> Array:
        cost = WORD_COST * math.prod(shape)
        words = on_lone_cpu(cost, lambda: in_own_kernel(interleaved), interleaved)
        words = lax.reshape(words, (*rows, 4 * blocks), out_sharding=whole_blocks)
        return meshes.reshard(words[..., :length].reshape(shape), sharding)

    if length > 2**32:  # A uint32 can number the blocks, but not the elements.
        return by_blocks()
    return lax.platform_dependent(cpu=by_blocks, default=usual)


def index_in_each_thread(index: Array, row: ArrayLike) -> Array:
    """Gives `index`, the position along the last axis, in a form that depends on the row.

    XLA's GPU back end (JAX 0.11) would compute what depends only on it in a kernel of its own.
    LLVM then could not see that a thread's four elements share one cipher block.
    """
    return lax.sub(lax.add(index, row), row)


def redraw_on_accelerators(multiply: Callable[[Array], Result], x: Array) -> Result:
    """Gives `multiply(x)`, which multiplies by noise that it draws.

    XLA (JAX 0.10 to 0.12) keeps the noise for the backward pass, at four bytes an element.
    Only a CPU, where arithmetic costs more than memory, should.
    """
    return lax.platform_dependent(x, cpu=multiply, default=jax.checkpoint(multiply))
