"""Changing what Linen modules do for the length of one `apply`."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
from flax import linen as nn
from flax.linen.module import InterceptorContext

from jdrop._bindings.overriding import overriding_all
from jdrop._transform import watch
from jdrop._transform.listing import Draw

Interceptor = Callable[
    [Callable[..., Any], tuple[Any, ...], dict[str, Any], InterceptorContext], Any
]

# Part of jit's cache key. Without it a submodule under nn.jit would reuse a trace made
# without the interceptor, or leave an intercepted one behind for the original model.
_active = jax.make_user_context(())


def intercepting(
    interceptor: Interceptor, effect: Hashable, on_draw: Callable[[Draw], None] | None = None
) -> AbstractContextManager[None]:
    """`nn.intercept_methods`, which also holds in derivative rules that JAX calls afterwards.

    Interceptors with an equal `effect` may share traces. `on_draw` is told of each mask drawn.
    """

    @contextlib.contextmanager
    def enter() -> Iterator[None]:
        if effect in _active.value:
            yield
            return
        with _active((*_active.value, effect)), nn.intercept_methods(interceptor):
            yield

    if on_draw is None and watch.is_eager():  # Watching would slow each operation.
        return enter()
    return watch.watching(watch.Context(enter, effect), on_draw)


def overriding(module: nn.Module, field: str, value: object) -> AbstractContextManager[None]:
    """Sets a field of a bound module, which is `apply`'s own copy."""
    return overriding_all(module, {field: value})
