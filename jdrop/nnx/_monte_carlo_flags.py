"""Overruling the flags of NNX modules, which have no hook for it, by giving them subclasses."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jdrop._bindings.monte_carlo import flags
from jdrop._bindings.monte_carlo.flags import FLAGS


class _OverruledAttribute:
    """A flag that reads as Monte Carlo dropout wants it, whatever `eval` or `nnx.view` sets."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, module: nnx.Module | None, _: type) -> object:
        if module is None:
            return self
        own, inherited = vars(module), super(self.owner, module)
        held = own[self.name] if self.name in own else getattr(inherited, self.name)
        if isinstance(held, nnx.Variable) and flags.is_flag(value := held.get_value()):
            return held.replace(jnp.full_like(value, FLAGS[self.name]))
        return flags.overruled(self.name, held)

    def __set__(self, module: nnx.Module, value: object) -> None:
        vars(module)[self.name] = value  # NNX's transforms expect to find it there.


def _may_take_a_flag(member: object) -> bool:
    # A method under nnx.jit is no function, but it binds and wraps like one.
    is_method = inspect.isfunction(member) or hasattr(member, "__wrapped__")
    if not is_method or isinstance(member, staticmethod | classmethod) or not callable(member):
        return False
    parameters = inspect.signature(member).parameters.values()
    return any(each.name in FLAGS or each.kind is each.VAR_KEYWORD for each in parameters)


def _overruling_method(base: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name), updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        original = getattr(base, name)
        call = flags.Call(original, args, kwargs)
        for flag in filter(call.takes, FLAGS):
            call.overrule(flag)
        return original(*call.args, **call.kwargs)

    return method


@functools.cache
def _overruling_class(base: type, attributes: tuple[str, ...], is_pytree: bool) -> type:
    """A subclass that overrules these attributes, and the flags that its methods are passed.

    Each base class gets such a subclass too, so that a call through `super()` is overruled.
    """
    if issubclass(nnx.Module, base):
        return base
    members: dict[str, object] = {name: _OverruledAttribute() for name in attributes}
    for name, member in vars(base).items():
        if name != "__init__" and _may_take_a_flag(member):
            members[name] = _overruling_method(base, name)
    parents = [_overruling_class(parent, (), is_pytree) for parent in base.__bases__]
    overruling_parents = [parent for parent in parents if parent not in base.__bases__]
    if not members and not overruling_parents:
        return base
    options = {"pytree": is_pytree} if issubclass(base, nnx.Pytree) else {}
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base)(base.__name__, (base, *overruling_parents), members, **options)


def overrule_flags(tree: object) -> None:
    """Turns dropout on and running averages on, for good, in every module of `tree`."""
    for _, module in list(nnx.iter_graph(tree, graph=True)):
        if not isinstance(module, nnx.Module):
            continue
        for name, value in list(vars(module).items()):
            if not isinstance(value, nnx.Pytree) and (config := flags.overruled_config(value)):
                vars(module)[name] = config
        attributes = tuple(name for name in FLAGS if name in dir(module))
        is_pytree = jax.tree_util.is_tree_node(type(module))
        subclass = _overruling_class(type(module), attributes, is_pytree)
        object.__setattr__(module, "__class__", subclass)
