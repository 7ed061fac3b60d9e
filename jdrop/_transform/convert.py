"""`convert`: any JAX function, with jdrop's masks."""

import functools
import warnings
from collections.abc import Callable

from jdrop._transform.bernoulli import SPLIT
from jdrop._transform.listing import list_draws
from jdrop._transform.rewrite import rewrite, warn_of_draws_left
from jdrop._transform.tracing import CallTracer, check_callable


def convert[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Makes every `jax.random.bernoulli` in `fn` draw jdrop's packed mask. Nothing else changes.

    Flax, Keras, Equinox, Haiku and Hugging Face's Flax models all drop through that function.
    `convert` reaches into every transform and custom derivative in `fn`, and goes inside or
    outside `jit`, `grad` and `vmap`. Like `grad`, it compiles nothing itself: put `jit` round it.

    It warns if it finds no draw, and of each that it must leave, such as one with a probability
    for each element. A `vmap` over rates therefore goes outside.

    Args:
        fn: A pure function, as for `jax.jit`. Its array arguments are traced, and any other
            argument or result passes through. If it changes an argument, the call raises: for an
            NNX module use `jdrop.nnx.convert`.

    Returns:
        A function with the same arguments and results.

    Example:
        >>> keep = jdrop.convert(lambda key: jax.random.bernoulli(key, 0.75, (8, 64)))
        >>> key = jax.random.key(0)
        >>> bool((keep(key) == jdrop.draw_mask(key, (8, 64), 0.25).unpack()).all())
        True
    """
    check_callable(fn)
    tracer = CallTracer()

    @functools.wraps(fn, updated=())
    def converted(*args: P.args, **kwargs: P.kwargs) -> R:
        traced = tracer(fn, args, kwargs)
        draws = list_draws(traced.program)
        warn_of_draws_left(draws)
        if any(draw.obstacle == SPLIT for draw in draws):
            # Its twin in the other pass may be whole, and converting only that would be wrong.
            warnings.warn("jdrop.convert therefore leaves all of fn as it is.", stacklevel=2)
            return traced.run()
        if not any(draw.drawn_by == "jax.random" for draw in draws):
            warnings.warn(
                "jdrop.convert found no jax.random.bernoulli in fn. Is dropout turned on in this "
                "call? jdrop.sites lists the draws that there are.",
                stacklevel=2,
            )
        return traced._replace(program=rewrite(traced.program)).run()

    return converted
