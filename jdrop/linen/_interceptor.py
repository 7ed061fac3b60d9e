"""Running jdrop's dropout in place of Flax's, under the whole model's control, module by module."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
from flax import linen as nn
from flax.linen.module import InterceptorContext
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jdrop._bindings import controlled_attention, conversion, operations
from jdrop._bindings.control import NO_CONTROL, Control, Request, control_of
from jdrop._bindings.conversion import Kind, Options
from jdrop._bindings.overriding import overriding_all
from jdrop._transform.listing import Draw
from jdrop._transform.tracing import is_converting
from jdrop.linen._attention import attention_fn
from jdrop.linen._layer import run, sow_masks

_LINEN = conversion.Api(
    nn.Dropout,
    (nn.MultiHeadDotProductAttention, nn.MultiHeadAttention, nn.SelfAttention),
    nn.dot_product_attention,
    attention_fn,
)
# SelfAttention's call only leads to this one.
_ATTENTION_CALL = inspect.unwrap(nn.MultiHeadDotProductAttention.__call__)
# The named scope of a layer that has been dealt with, whether changed, skipped or left out.
_SEEN = "jdrop"


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to do to a model."""

    options: Options = dataclasses.field(default_factory=Options)
    requests: tuple[Request, ...] = ()

    @functools.cached_property
    def records(self) -> bool:
        """Whether any layer may sow its mask."""
        return any(request.change is None for request in self.requests)

    @property
    def effect(self) -> Hashable:
        """What tells this plan from another in jit's cache, which must hold no tracer."""
        return self.options, tuple(request.effect for request in self.requests)


@dataclasses.dataclass
class _StandIn(operations.Dropout):
    """jdrop's Dropout, made from the fields of Flax's for one call."""

    module: nn.Dropout

    def _sow(self, masks: Any) -> None:
        sow_masks(self.module, masks)


class Interceptor:
    """Carries out a plan during one call of a model, and notes what the user should know."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.kinds: set[Kind] = set()
        self.warnings: set[str] = set()

    def __call__(
        self,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: InterceptorContext,
    ) -> Any:
        module = context.module
        if self._plan.records and isinstance(module, nn.RNN):  # Stack each step's masks.
            axes = {"intermediates": 0, **module.variable_axes}
            with overriding_all(module, {"variable_axes": axes}):
                return call(*args, **kwargs)
        kind = _LINEN.kind(module)
        if kind is Kind.OTHER or (kind is not Kind.OUR_LAYER and context.method_name != "__call__"):
            return call(*args, **kwargs)
        self.kinds.add(kind)
        path = () if module.scope is None else module.path
        control = control_of(self._plan.requests, path, module)
        if control is not NO_CONTROL:
            _LINEN.check_controllable(kind, control, path, module)
        elif kind in conversion.SKIPPED and not self._plan.requests:
            self.warnings.add(conversion.skipped(kind, path, module))

        marked = self._plan.requests or kind in conversion.SKIPPED
        with jax.named_scope(_SEEN) if marked else contextlib.nullcontext():
            if kind is Kind.FLAX_DROPOUT:
                return self._drop(cast(nn.Dropout, module), control, *args, **kwargs)
            fields: dict[str, object] = {}
            if kind is Kind.OUR_LAYER:
                fields = {"_control": control} if self._plan.requests else {}
            elif cast(functools.partial[Any], context.orig_method).func is _ATTENTION_CALL:
                layer = cast(nn.MultiHeadDotProductAttention, module)
                fields, kwargs = self._attention(layer, kind, control, kwargs)
            with overriding_all(module, fields):
                return call(*args, **kwargs)

    def _drop(
        self,
        module: nn.Dropout,
        control: Control,
        inputs: ArrayLike,
        deterministic: ArrayLike | None = None,
        rng: Array | None = None,
    ) -> Any:
        layer = _StandIn(
            module.rate,
            module,
            broadcast_dims=module.broadcast_dims,
            axis_name=self._plan.options.axis_name,
            forward_mode=self._plan.options.forward_mode,
        )
        layer._control = control
        return run(layer, module, inputs, deterministic, rng, rate=None, return_mask=False)

    def _attention(
        self,
        layer: nn.MultiHeadDotProductAttention,
        kind: Kind,
        control: Control,
        kwargs: dict[str, Any],
    ) -> tuple[dict[str, object], dict[str, Any]]:
        """An attention layer's fields and keywords for one call."""
        function = layer.attention_fn
        if kind is Kind.FLAX_ATTENTION:
            function = self._plan.options.bind(attention_fn)
        flags = layer.deterministic, kwargs.get("deterministic")
        is_traced = any(isinstance(value, Tracer) for value in (layer.dropout_rate, *flags))
        if control is NO_CONTROL and (kind in conversion.SKIPPED or not is_traced):
            return {"attention_fn": function}, kwargs
        switch = controlled_attention.switch_of(
            control, layer.dropout_rate, lambda: nn.merge_param("deterministic", *flags)
        )
        sow = functools.partial(sow_masks, layer) if control.records else None
        fields = controlled_attention.fields(function, switch, sow)
        return fields | {"deterministic": None}, kwargs | {"deterministic": False}

    def note_draw(self, draw: Draw) -> None:
        """Notes a mask that is drawn outside every layer that the plan reaches."""
        if _SEEN in draw.place.scopes:
            self.kinds.add(Kind.OUR_LAYER)  # A cached trace runs no interceptor.
        elif self._plan.requests:
            self.warnings.add(
                f"with_dropout and with_masks cannot reach the mask drawn at {draw.place}, which "
                "comes from no dropout or attention layer. Draw it with one of jdrop's layers."
            )
        elif draw.drawn_by == "jax.random" and not is_converting():
            self.warnings.add(
                f"convert skipped the jax.random.bernoulli at {draw.place}, which is in no Flax "
                "Dropout or attention layer. jdrop.convert(model.apply) converts it, and "
                "jdrop.sites lists every draw."
            )
