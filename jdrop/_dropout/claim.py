"""The one place where an operation takes its key, and the mark by which `sites` finds it."""

from typing import Any

from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jdrop._core.checks import Rate
from jdrop._core.keys import mark_used
from jdrop._stream.cipher import key_words

# It gives its first operand, and lowers to nothing. Unlike a named `jit`, a primitive keeps its
# rate when a transform splits a program or prunes what is unused.
site_p = Primitive("jdrop_site")


def _batch(
    _: Any, args: tuple[Array, Array], axes: tuple[int | None, ...], *, shape: tuple[int, ...]
) -> tuple[Array, int | None]:
    return site_p.bind(*args, shape=shape), axes[0]


site_p.def_impl(lambda words, rate, *, shape: words)
site_p.def_abstract_eval(lambda words, rate, *, shape: words)
mlir.register_lowering(site_p, lambda context, words, rate, *, shape: [words])
batching.fancy_primitive_batchers[site_p] = _batch


def mark_site(words: Array, rate: Rate, shape: tuple[int, ...]) -> Array:
    """Gives `words`, and notes in a traced program that they make a mask of this rate and shape."""
    return site_p.bind(words, lax.stop_gradient(rate), shape=tuple(shape))


def claim_key(key: Array, rate: Rate, shape: tuple[int, ...]) -> Array:
    """The words of `key`, with which the caller draws one mask of this rate and shape."""
    words = key_words(key)
    if words.ndim != 1 or len(words) > 4:
        raise ValueError(
            f"key has {words.size} words, and jdrop's cipher takes four at most. Make one that "
            "fits with jax.random.wrap_key_data(jax.random.bits(key, (2,), 'uint32'))."
        )
    mark_used(key)
    return mark_site(words, rate, shape)
