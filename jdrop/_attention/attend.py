"""From checked arguments to the output: the back end, the mesh, and rows that see no key."""

import importlib
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdrop import _xla
from jdrop._attention.arguments import Operands
from jdrop._attention.back_end import BackEnd, Call, Dropout, Result
from jdrop._attention.differentiable import beside_outputs, differentiable
from jdrop._attention.sharded import on_each_device
from jdrop._attention.spec import Spec
from jdrop._core import checks, meshes
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.apply import kept_scale
from jdrop._dropout.claim import claim_key
from jdrop._dropout.source import MaskSource, mask_source

Implementation = Literal["xla", "mosaic_gpu", "cudnn"] | None


class Settings(NamedTuple):
    """What is fixed at compile time, besides shapes."""

    implementation: Implementation
    broadcast_dropout: bool
    precision: lax.PrecisionLike
    forward_mode: bool
    return_residual: bool = False
    may_round_logits: bool = False
    empty_rows: Literal["zero", "mean"] = "zero"
    """What a row that sees no key gives. The mean of the values is Flax's rule."""
    dtype: DTypeLike | None = None
    """The output's, if it is not the operands'."""


def check_implementation(implementation: Implementation) -> None:
    """One of the back ends' names, or `None`."""
    checks.choice("implementation", implementation, (None, "xla", "mosaic_gpu", "cudnn"))


def declined(implementation: Implementation, reason: str) -> ValueError:
    """The error for a named back end that cannot run a call."""
    return ValueError(
        f"implementation={implementation!r} cannot run this call: {reason.rstrip('.')}. "
        "Pass implementation=None, which always works."
    )


def weights_source(
    key: ArrayLike | None,
    key_name: str,
    switch: Switch,
    data: object,
    axis_name: AxisName,
    broadcast_dropout: bool,
) -> MaskSource | None:
    """The source of the weights' mask. A broadcast one is by default the same on all shards."""
    split = () if checks.static_flag(broadcast_dropout, "broadcast_dropout") else data
    checked = checks.key(key, key_name)
    if isinstance(switch.rate, Array):
        # Computed again in each pass, a traced rate could round differently there.
        switch = switch._replace(rate=_xla.compute_floats_once(switch.rate))
    return mask_source(checked, split, switch, axis_name, shared=False, key_name=key_name)


def mask_shape(given: Operands, broadcast_dropout: bool) -> tuple[int, ...]:
    """The shape of the weights' dropout mask."""
    return (1, 1, *given.weights_shape[2:]) if broadcast_dropout else given.weights_shape


def _dropout(source: MaskSource, shape: tuple[int, ...], dtype: DTypeLike) -> Dropout:
    rate = source.active_rate
    # A static rate of 1 needs no key, because every key drops everything.
    key = jnp.zeros(2, np.uint32) if source.key is None else claim_key(source.key, rate, shape)
    return Dropout(key, lax.stop_gradient(jnp.float32(rate)), kept_scale(rate, dtype), shape)


def _back_end(settings: Settings) -> BackEnd:
    """The chosen back end, which raises when it declines a device's part of a call."""
    name = settings.implementation or "xla"
    if settings.forward_mode and name != "xla":
        raise declined(settings.implementation, "a kernel has no forward_mode")
    # Imported by name, so that Pallas is loaded only when its kernel is asked for.
    back_end: BackEnd = importlib.import_module(f"jdrop._attention.{name}").BACK_END

    def forward(call: Call) -> Result:
        if reason := back_end.declines(call):
            raise declined(settings.implementation, reason)
        return back_end.forward(call)

    return back_end._replace(forward=forward)


def _mean_value(value: Array, out: Array) -> Array:
    """The mean over all keys, for each query head."""
    mean = value.mean(1, keepdims=True, dtype=out.dtype)
    if (group := out.shape[2] // value.shape[2]) > 1:
        mean = jnp.repeat(mean, group, axis=2, out_sharding=meshes.explicit(mean))
    return meshes.reshard(mean, meshes.explicit(out, mean.shape))


@jax.jit(static_argnames="settings")
def attend(
    given: Operands, spec: Spec, source: MaskSource | None, settings: Settings
) -> tuple[Array, Array | None]:
    """The output, and the log-sum-exp if the settings ask for it."""
    dtype, working = settings.dtype or given.dtype, spec.scoring.scale.dtype
    out_shape = (*given.query.shape[:-1], given.value.shape[-1])
    shape = given.weights_shape
    if 0 in shape:
        nothing = jnp.full(out_shape[:-1], -np.inf, working) if settings.return_residual else None
        return jnp.zeros(out_shape, dtype), nothing

    # float8 holds neither a weight nor a gradient. bfloat16 holds every float8 exactly.
    operand_dtype = jnp.bfloat16 if given.dtype.itemsize < 2 else given.dtype
    query, key, value = (x.astype(operand_dtype).reshape(shape[0], *x.shape[-3:]) for x in given)
    drawn = mask_shape(given, settings.broadcast_dropout)
    call = Call(
        query,
        key,
        value,
        spec,
        None if source is None else _dropout(source, drawn, working),
        precision=settings.precision,
        may_round_logits=settings.may_round_logits,
    )
    back_end, call = on_each_device(_back_end(settings), call)
    out, largest, total = differentiable(back_end, call, settings.forward_mode)

    is_empty = total == 0
    if settings.empty_rows == "mean" and spec.may_hide:
        out = jnp.where(beside_outputs(is_empty), _mean_value(value, out), out)
    out = out.astype(dtype).reshape(out_shape)
    if not settings.return_residual:
        return out, None
    log_sum_exp = jnp.where(is_empty, -np.inf, largest + jnp.log(jnp.where(is_empty, 1, total)))
    return out, beside_outputs(log_sum_exp).reshape(out_shape[:-1])
