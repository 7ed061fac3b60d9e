"""Fused attention with dropout for Hopper GPUs, in Pallas's Mosaic GPU.

`kernels` has the mathematics, `sweep` and `pipeline` move its data, and `passes` prepares its
inputs. Those that need a recent Pallas are imported only once `declines` has accepted a call.
"""

import dataclasses

import jax

from jdrop._attention.back_end import BackEnd, Call, Cotangents, Gradients, Result
from jdrop._attention.mosaic_gpu import partitioning
from jdrop._attention.mosaic_gpu.requirements import declines, on_hopper
from jdrop._attention.spec import Scoring


def _checked(call: Call) -> tuple[Call, bool]:
    """The call, tied to a device that can run it, and whether XLA may yet split it."""
    from jdrop._attention.mosaic_gpu.sweep import is_interpreted

    interpreted, mesh = is_interpreted(), jax.sharding.get_abstract_mesh()
    # The interpreter calls back into Python, which a custom partition may not.
    may_split = not interpreted and (mesh.empty or bool(mesh.auto_axes))
    return dataclasses.replace(call, query=on_hopper(call.query, interpreted)), may_split


def _forward(call: Call) -> Result:
    from jdrop._attention.mosaic_gpu.passes import forward

    call, may_split = _checked(call)
    return partitioning.forward(forward, call) if may_split else forward(call)


def _backward(call: Call, result: Result, cotangents: Cotangents, wanted: Scoring) -> Gradients:
    from jdrop._attention.mosaic_gpu.passes import backward

    call, may_split = _checked(call)
    if may_split:
        return partitioning.backward(backward, call, result, cotangents, wanted)
    return backward(call, result, cotangents, wanted)


BACK_END = BackEnd(declines, _forward, _backward)
