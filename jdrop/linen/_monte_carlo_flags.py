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
from jdrop.linen._intercept import intercepting, overriding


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
def _with_constant_property(base: type, name: str) -> type:
    """A subclass in which a flag that `base` computes, and so cannot be set, is overruled."""
    members = {name: property(lambda _: FLAGS[name]), "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def _belongs_in_call(name: str, module: nn.Module, call: flags.Call) -> bool:
    """Whether a flag is to be an argument. One that the model gave only as a field stays one."""
    if not call.takes(name):
        return False
    return call.get(name) is not None or vars(module).get(name) is None


def _overruled_attributes(module: nn.Module, call: flags.Call) -> Iterator[tuple[str, object]]:
    """The attributes to change for the length of a call, with their values."""
    kind: type = type(module)
    for name in FLAGS:
        held = inspect.getattr_static(module, name, dataclasses.MISSING)
        if inspect.isdatadescriptor(held):
            yield "__class__", (kind := _with_constant_property(kind, name))
        elif held is not dataclasses.MISSING and not callable(held):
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
    call = flags.Call(context.orig_method, args, kwargs)
    attributes = dict(_overruled_attributes(context.module, call))
    for name in FLAGS:
        if _belongs_in_call(name, context.module, call):
            call.overrule(name)
    with contextlib.ExitStack() as stack:
        for name, value in attributes.items():
            stack.enter_context(overriding(context.module, name, value))
        return method(*call.args, **call.kwargs)


def overruling_flags() -> contextlib.AbstractContextManager[None]:
    """A context in which every Linen module has dropout on and uses its running averages."""
    return intercepting(_intercept, "monte carlo")
