"""The back end that runs anywhere: loops over tiles, in plain JAX operations."""

import jax

from jdrop._attention.back_end import BackEnd, Call, Cotangents, Gradients, Result
from jdrop._attention.spec import Scoring
from jdrop._attention.xla import passes
from jdrop._attention.xla.tile_sizes import on_each_platform


@jax.jit  # A custom_vjp calls it twice, and it need be traced only once.
def _forward(call: Call) -> Result:
    return on_each_platform(call, passes.forward)


def _backward(call: Call, result: Result, cotangents: Cotangents, wanted: Scoring) -> Gradients:
    return on_each_platform(call, lambda grid: passes.backward(grid, result, cotangents, wanted))


BACK_END = BackEnd(declines=lambda call: None, forward=_forward, backward=_backward)
