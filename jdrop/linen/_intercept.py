"""Changing what Linen modules do for the length of one `apply`."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from flax import linen as nn

# Part of jit's cache key. Without it a submodule under nn.jit would reuse a trace made
# without the interceptor, or leave an intercepted one behind for the original model.
_active = jax.make_user_context(())


@contextlib.contextmanager
def intercepting(interceptor: Callable[..., Any], effect: Hashable) -> Iterator[None]:
    """`nn.intercept_methods`, where interceptors with an equal `effect` may share traces."""
    with _active((*_active.value, effect)), nn.intercept_methods(interceptor):
        yield


@contextlib.contextmanager
def overriding(module: nn.Module, field: str, value: Any) -> Iterator[None]:
    """Sets a field of a bound module, which is `apply`'s own copy."""
    original = getattr(module, field)
    object.__setattr__(module, field, value)
    try:
        yield
    finally:
        object.__setattr__(module, field, original)
