"""A whole random word for each element, where one bit is not enough."""

from collections.abc import Callable

import jax
from jax import Array
from jax.sharding import NamedSharding

from jdrop import _xla
from jdrop._stream.cipher import coordinates, pick_word, words_at


@jax.jit(static_argnames=("shape", "sharding", "finish"))
def element_words(
    key: Array,
    shape: tuple[int, ...],
    sharding: NamedSharding | None,
    finish: Callable[[Array], Array] = lambda words: words,
) -> Array:
    """Random uint32 from the words that `claim_key` gave, each put through `finish`.

    Along the last axis, element `i` is word `i % 4` of block `i // 4`.
    """
    key = _xla.key_in_own_kernel(key)

    def each_element() -> Array:
        row, index = coordinates(shape or (1,), sharding if shape else None)
        index = _xla.index_in_each_thread(index, row)
        return finish(pick_word(words_at(key, row, index >> 2, 1), index & 3).reshape(shape))

    return _xla.share_blocks_on_cpu(key, shape, sharding, finish, each_element)
