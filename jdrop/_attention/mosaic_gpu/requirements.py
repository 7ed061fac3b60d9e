"""What the kernels need of JAX, of the device, and of a call. This file loads no Pallas."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdrop._attention.back_end import Call
from jdrop._attention.mosaic_gpu.elementwise import first_unsupported
from jdrop._attention.score_fn import Positions
from jdrop._attention.spec import Scoring, Spec, Visibility

OLDEST_JAX = (0, 11, 2)
DEPTHS = (64, 128)
_HOPPER = "9.0"


def _declines_score_fn(scoring: Scoring) -> str | None:
    if scoring.score_fn is None:
        return None
    if scoring.score_fn.arrays:
        return "its score_fn closes over an array or a traced value; pass that as bias instead"
    spec = Spec(Visibility(), Scoring(scoring.scale, score_fn=scoring.score_fn))
    at = Positions(*[np.int32(0)] * 4)  # type: ignore[arg-type]
    if operation := first_unsupported(jax.value_and_grad(Spec.scores, 1), spec, scoring.scale, at):
        return f"its score_fn or that function's derivative uses {operation}, which a kernel lacks"
    return None


def declines(call: Call) -> str | None:
    """Why the kernels cannot run this call, or `None` if they can."""
    if jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        return f"it needs JAX {oldest} or later, and this is {jax.__version__}"
    if call.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16 operands, got {call.query.dtype}"
    for name, x in {"query and key": call.query, "value": call.value}.items():
        if x.shape[-1] not in DEPTHS:
            return f"the depth of {name} must be 64 or 128, got {x.shape[-1]}"
    if not all(isinstance(size, int) for size in call.shape):
        return f"it needs fixed sizes, got {call.shape}"
    if (mesh := jax.sharding.get_abstract_mesh()).manual_axes and mesh.auto_axes:
        return f"a mesh must be all Auto or have no Auto axis, but only {mesh.auto_axes} are Auto"
    algorithms = lax.DotAlgorithm | lax.DotAlgorithmPreset
    precision = call.precision
    if isinstance(precision, algorithms) or precision in list(lax.DotAlgorithmPreset.__members__):
        return f"it has one algorithm for products, so precision cannot be {precision}"
    return _declines_score_fn(call.spec.scoring)


def _refuse(device: str) -> ValueError:
    return ValueError(
        f"implementation='mosaic_gpu' needs a Hopper GPU, such as an H100, but this call is for "
        f"{device}. Pass implementation=None, which always works. To try the kernel on a CPU, "
        "trace it under jax.experimental.pallas.mosaic_gpu.force_gpu_interpret_mode()."
    )


def _lower(context: mlir.LoweringRuleContext, x: Any, *, is_interpreted: bool) -> list[Any]:
    module = context.module_context
    if is_interpreted:
        return [x]
    if list(module.platforms) != ["cuda"]:
        raise _refuse(" and ".join(module.platforms))
    # An exported program has no devices, and those of a compile-only client have no capability.
    for device in module.backend.devices()[:1] if module.backend else ():
        if getattr(device, "compute_capability", _HOPPER) != _HOPPER:
            raise _refuse(f"{device.device_kind} (compute capability {device.compute_capability})")
    return [x]


def _no_derivative(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "implementation='mosaic_gpu' has first derivatives in reverse mode only. For others, pass "
        "implementation=None."
    )


# The identity. Only lowering knows which device a program is for.
_on_hopper = Primitive("jdrop_on_hopper")
_on_hopper.def_abstract_eval(lambda x, **_: x)
_on_hopper.def_impl(lambda x, **params: _run_alone(x, **params))
mlir.register_lowering(_on_hopper, _lower)
batching.defvectorized(_on_hopper)
ad.primitive_jvps[_on_hopper] = _no_derivative


def _run_alone(x: Array, *, is_interpreted: bool) -> Array:
    with jax.disable_jit(False):
        return jax.jit(on_hopper, static_argnums=1)(x, is_interpreted)


def on_hopper(x: Array, is_interpreted: bool) -> Array:
    """Gives `x`, in a program that refuses to be compiled for any other device."""
    return _on_hopper.bind(x, is_interpreted=is_interpreted)
