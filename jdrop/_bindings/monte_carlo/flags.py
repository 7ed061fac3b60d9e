"""The flags that Monte Carlo dropout overrules, in attributes and in arguments."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

FLAGS = {"deterministic": False, "use_running_average": True}


def is_flag(value: object) -> bool:
    """Whether a value can be a flag, as a world model's `deterministic` state cannot."""
    if isinstance(value, Array | np.ndarray | np.generic):
        return value.dtype == bool or (not value.ndim and jnp.issubdtype(value.dtype, jnp.integer))
    return value is None or isinstance(value, int)


def overruled(name: str, given: object) -> object:
    """The value that replaces a flag. An array of flags, one for each layer, keeps its shape."""
    if not is_flag(given):
        return given
    if isinstance(given, Array | np.ndarray) and given.ndim:
        return np.full(given.shape, FLAGS[name])
    return FLAGS[name]


def overruled_config(config: object) -> object | None:
    """A copy of a dataclass with its flags overruled, or `None` if it is none or has none."""
    if isinstance(config, type) or not dataclasses.is_dataclass(config):
        return None
    names = [field.name for field in dataclasses.fields(config) if field.name in FLAGS]
    if not names:
        return None
    config = copy.copy(config)
    for name in names:
        object.__setattr__(config, name, overruled(name, getattr(config, name)))
    return config


class Call:
    """The arguments of one call, in which a flag can be read and set wherever it was passed."""

    def __init__(
        self, function: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        self._parameters = inspect.signature(function).parameters
        positional = [
            name
            for name, parameter in self._parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        self._positions = {name: index for index, name in enumerate(positional[: len(args)])}

    def takes(self, name: str) -> bool:
        """Whether the function has this parameter, or gets it among its `**kwargs`."""
        return name in self._parameters or name in self.kwargs

    def get(self, name: str) -> object:
        """The argument's value, or its default, or else `None`."""
        if name in self._positions:
            return self.args[self._positions[name]]
        if name in self.kwargs:
            return self.kwargs[name]
        default = self._parameters[name].default
        return None if default is inspect.Parameter.empty else default

    def overrule(self, name: str) -> None:
        """Sets a flag. It stays where the caller put it, on which `static_argnums` relies."""
        value = overruled(name, self.get(name))
        if name in self._positions:
            self.args[self._positions[name]] = value
        elif name in self.kwargs or self._parameters[name].default is not value:
            self.kwargs[name] = value
