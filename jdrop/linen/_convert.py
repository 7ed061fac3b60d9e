"""Adopting jdrop in an existing Linen model."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

from flax import linen as nn

from jdrop._attention.attend import Implementation
from jdrop._bindings import conversion
from jdrop._bindings.conversion import Kind, Options
from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._transform import watch
from jdrop.linen._intercept import intercepting
from jdrop.linen._interceptor import Interceptor, Plan


def _mode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What usually decides which layers a call runs: its flags, its method and its keywords."""
    flags = [value for value in (*args, *kwargs.values()) if isinstance(value, bool | str)]
    return tuple(flags), tuple(name for name, value in kwargs.items() if value is not None)


class Converted:
    """A Linen model whose `apply`, `init` and `init_with_output` run on jdrop.

    Its other attributes are the original's, which is `module`.
    """

    def __init__(self, module: nn.Module, plan: Plan, *, is_whole_model: bool = True) -> None:
        self.module = module
        self._plan = plan
        self._reported: set[str] = set()
        self._modes_seen: set[Hashable] = set()
        self._must_find_layers = is_whole_model

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `apply`."""
        return self._run(
            self.module.apply, args, kwargs, watch_draws=self._may_draw_anew(args, kwargs)
        )

    def init(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `init`."""
        return self._run(self.module.init, args, kwargs)

    def init_with_output(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `init_with_output`."""
        return self._run(self.module.init_with_output, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("bind", "clone", "copy"):
            raise AttributeError(
                f"A converted model has no {name}, whose result would run Flax's dropout again. "
                "Use apply, or convert a copy of the original, which is .module."
            )
        if name.startswith("_") or name == "module":
            raise AttributeError(name)
        return getattr(self.module, name)

    def _may_draw_anew(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Watching slows eager operations, so of the eager calls only each mode's first is."""
        if not watch.is_eager():
            return True
        mode = _mode(args, kwargs)
        is_new = mode not in self._modes_seen
        self._modes_seen.add(mode)
        return is_new

    def _run(
        self,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        watch_draws: bool = False,
    ) -> Any:
        interceptor = Interceptor(self._plan)
        on_draw = interceptor.note_draw if watch_draws else None
        with intercepting(interceptor, self._plan.effect, on_draw):
            result = method(*args, **kwargs)
        messages = sorted(interceptor.warnings - self._reported)
        self._reported |= interceptor.warnings
        if self._must_find_layers:
            messages += self._what_is_missing(interceptor.kinds)
            self._must_find_layers = False
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return result

    def _what_is_missing(self, kinds: set[Kind]) -> list[str]:
        """These are no errors, because another call may run other layers."""
        options = self._plan.options
        if options.implementation is not None and Kind.FLAX_ATTENTION not in kinds:
            return [options.unused_implementation()]
        if self._plan.requests:
            # With dropout off, a layer in a cached trace leaves no sign of itself.
            is_off = any(r.change and r.change.off is True for r in self._plan.requests)
            return [] if kinds or is_off else [conversion.NO_LAYER_FOUND]
        return [] if kinds & conversion.CONVERTED else [conversion.NOTHING_FOUND]


def convert(
    model: nn.Module,
    *,
    axis_name: AxisName = None,
    forward_mode: bool = False,
    implementation: Implementation = None,
) -> Converted:
    """Wraps a model so that it runs jdrop's `Dropout` and `attention_fn` in place of Flax's.

    The variables and the keys are the original's. Subclasses, custom attention functions and
    direct calls of `jax.random.bernoulli` are left as they are. Linen builds its layers as it
    runs, so the warning for each, or for finding nothing to convert, comes from a call.

    Args:
        model: The outermost module. It is not changed.
        axis_name: As in `jdrop.dropout`, for every converted layer.
        forward_mode: As in `jdrop.dropout`, for every converted layer.
        implementation: As in `jdrop.dot_product_attention`, for every converted attention layer.

    Returns:
        An object with the model's `apply`, `init`, `init_with_output` and fields. It is no
        module, so it cannot be bound, or be a layer of another model.

    Example:
        >>> import jdrop.linen
        >>> from flax import linen as nn
        >>> model, key = jdrop.linen.convert(nn.Dropout(0.5)), jax.random.key(0)
        >>> y = model.apply({}, jnp.ones(6), deterministic=False, rng=key)
        >>> bool((y == jdrop.dropout(key, jnp.ones(6), 0.5)[0]).all())
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a flax.linen.Module, got {checks.describe(model)}. Pass the module "
            "itself, not its class, its variables or a converted model."
        )
    return Converted(model, Plan(Options.of(axis_name, forward_mode, implementation)))
