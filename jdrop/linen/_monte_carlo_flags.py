"""Overruling the flags of Linen modules, by intercepting their methods."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from flax import linen as nn
from flax.linen.module import InterceptorContext

from jdrop._bindings.monte_carlo import flags
from jdrop._bindings.monte_carlo.flags import FLAGS
from jdrop._bindings.overriding import overriding_all
from jdrop.linen._intercept import intercepting


@dataclasses.dataclass(frozen=True)
class _OverruledNNXClass:
    """Stands in for the class from which `nnx.bridge.ToLinen` builds its module at each call."""

    nnx_class: Callable[..., object]

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        # Imported late, since Linen works on versions of JAX on which NNX does not import.
        from jdrop.nnx._monte_carlo_flags import overrule_flags

        module = self.nnx_class(*args, **kwargs)
        overrule_flags(module)
        return module


@functools.cache
def _with_overruled_properties(base: type, names: tuple[str, ...]) -> type:
    def read(name: str, module: nn.Module) -> object:
        return flags.overruled(name, inspect.getattr_static(base, name).__get__(module, base))

    members = {name: property(functools.partial(read, name)) for name in names}
    return type(base.__name__, (base,), members)


def _overruled_class(module: nn.Module) -> type:
    """The module's class, or a subclass if it has a flag as a property, which cannot be set."""
    kind: type = type(module)
    members = {name: inspect.getattr_static(kind, name, None) for name in FLAGS}
    names = tuple(name for name, member in members.items() if inspect.isdatadescriptor(member))
    return _with_overruled_properties(kind, names) if names else kind


def _belongs_in_call(name: str, module: nn.Module, call: flags.Call) -> bool:
    """Whether a flag is to be an argument. One that the model gave only as a field stays one."""
    if not call.takes(name) or not flags.is_flag(call.get(name)):
        return False
    return call.get(name) is not None or vars(module).get(name) is None


def _overruled_attributes(module: nn.Module, call: flags.Call) -> Iterator[tuple[str, object]]:
    """The attributes to change for the length of a call, with their values."""
    for name in FLAGS:
        held = inspect.getattr_static(module, name, dataclasses.MISSING)
        if flags.is_flag(held):
            # Linen wants a flag in the call or in the field, never in both.
            in_call = _belongs_in_call(name, module, call)
            yield name, None if in_call else flags.overruled(name, held)
    for field in dataclasses.fields(module):
        value = vars(module).get(field.name)
        if not isinstance(value, nn.Module) and (config := flags.overruled_config(value)):
            yield field.name, config
    bridge = sys.modules.get("flax.nnx.bridge")
    if bridge and isinstance(module, bridge.ToLinen):
        yield "nnx_class", _OverruledNNXClass(module.nnx_class)


def _intercept(
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: InterceptorContext,
) -> Any:
    if context.method_name == "__getattr__":  # Reading the module's attributes may call it.
        return method(*args, **kwargs)
    module, call = context.module, flags.Call(context.orig_method, args, kwargs)
    attributes = dict(_overruled_attributes(module, call))
    for name in FLAGS:
        if _belongs_in_call(name, module, call):
            call.overrule(name)
    kind = type(module)
    object.__setattr__(module, "__class__", _overruled_class(module))
    try:
        with overriding_all(module, attributes):
            return method(*call.args, **call.kwargs)
    finally:
        object.__setattr__(module, "__class__", kind)


def overruling_flags() -> contextlib.AbstractContextManager[None]:
    """A context in which every Linen module has dropout on and uses its running averages."""
    return intercepting(_intercept, "monte carlo")
