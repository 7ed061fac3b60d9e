"""Choosing a loop that suits a CPU, but that XLA could not split between devices."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jdrop._core import meshes

# Below this many multiplies, a slow loop costs less than one more kernel.
_WORTH_A_KERNEL = 2**15


def _lower_is_whole(context: mlir.LoweringRuleContext) -> list[mlir.ir.Value]:
    # Inside shard_map there is no count, and the types have already shown any Auto axis.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    return [mlir.ir_constant(np.bool_(devices == 1))]


# Whether the program is for one device. Types miss `in_shardings`, but lowering knows.
_is_whole = Primitive("jdrop_is_whole")
_is_whole.def_impl(lambda: np.True_)
_is_whole.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_is_whole, _lower_is_whole)


def on_lone_cpu(cost: int, special: Callable[[], Array], usual: Callable[[], Array]) -> Array:
    """`special()` for unsharded work on a CPU that takes `cost` multiplies, or else `usual()`."""
    if jax.export.is_symbolic_dim(cost) or cost < _WORTH_A_KERNEL:
        return usual()
    usual = jax.jit(usual)  # It is traced once, however many branches call it.
    result = usual()
    # An Explicit mesh puts its axes in the types even if it has only one device.
    if meshes.may_be_sharded(result) or meshes.explicit(result):
        return result
    return lax.platform_dependent(
        cpu=lambda: lax.cond(_is_whole.bind(), special, usual), default=usual
    )
