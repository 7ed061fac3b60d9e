"""Adopting jdrop in an existing Linen model."""

import warnings
from collections.abc import Callable
from typing import Any

from flax import linen as nn

from jdrop._bindings import conversion, operations
from jdrop._bindings.conversion import Kind, Options
from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop.linen._attention import attention_fn
from jdrop.linen._intercept import intercepting, overriding
from jdrop.linen._layer import run

LINEN = conversion.Api(
    nn.Dropout,
    (nn.MultiHeadDotProductAttention, nn.MultiHeadAttention, nn.SelfAttention),
    nn.dot_product_attention,
    attention_fn,
)


class Converted:
    """A Linen model whose `apply`, `init` and `init_with_output` run on jdrop.

    Its other attributes are the original's, which is `module`.
    """

    def __init__(self, module: nn.Module, options: Options) -> None:
        self.module = module
        self._options = options
        self._attention_fn = options.bind(attention_fn)
        self._reported: set[str] = set()
        self._has_run = False

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `apply`."""
        return self._run(self.module.apply, args, kwargs)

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

    def _drop(
        self,
        module: nn.Dropout,
        inputs: Any,
        deterministic: Any = None,
        rng: Any = None,
    ) -> Any:
        operation = operations.Dropout(
            module.rate,
            broadcast_dims=module.broadcast_dims,
            axis_name=self._options.axis_name,
            forward_mode=self._options.forward_mode,
        )
        return run(operation, module, inputs, deterministic, rng, None, False)

    def _run(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        skips: set[str] = set()
        converted = False

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            nonlocal converted
            module = context.module
            if context.method_name != "__call__":
                return call(*args, **kwargs)
            kind = LINEN.kind(module)
            if kind is Kind.FLAX_DROPOUT:
                converted = True
                return self._drop(module, *args, **kwargs)
            if kind is Kind.FLAX_ATTENTION:
                converted = True
                with overriding(module, "attention_fn", self._attention_fn):
                    return call(*args, **kwargs)
            if kind in (Kind.SUBCLASS, Kind.CUSTOM_ATTENTION):
                skips.add(conversion.skipped(kind, module.path, module))
            return call(*args, **kwargs)

        with intercepting(intercept, self._options):
            result = method(*args, **kwargs)
        nothing = [] if converted or self._has_run else [conversion.NOTHING_FOUND]
        for message in sorted(skips - self._reported) + nothing:
            warnings.warn(message, stacklevel=3)
        self._reported |= skips
        self._has_run = True
        return result


def convert(
    model: nn.Module, *, axis_name: AxisName = None, forward_mode: bool = False
) -> Converted:
    """Wraps a model so that it runs jdrop's `Dropout` and `attention_fn` in place of Flax's.

    The variables and the keys are the original's. Subclasses and custom attention functions
    are left as they are. Linen builds its layers as it runs, so the warning for each, or for
    finding nothing to convert, comes from the first call.

    Args:
        model: The outermost module. It is not changed.
        axis_name: As in `jdrop.dropout`, for every converted layer.
        forward_mode: As in `jdrop.dropout`, for every converted layer.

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
    return Converted(model, Options.of(axis_name, forward_mode))
