"""Queues in shared memory, which one warpgroup fills while the others compute.

All of the kernels' barriers are here. Each warpgroup counts the same steps, and step `n` uses
slot `n % stages` of every queue.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jdrop._attention.mosaic_gpu.tuning import WARPGROUPS

Ref = Any
"""Pallas has no one public type for references and their views."""

_SWIZZLE_BYTES = 128


def matrices(shape: Sequence[int], dtype: DTypeLike, columns: int) -> Ref:
    """Shared memory in the arrangement that the tensor cores read, for tiles of this width."""
    size = np.dtype(dtype).itemsize
    swizzle = min(_SWIZZLE_BYTES, columns * size)
    tiled = plgpu.TilingTransform((8, swizzle // size))  # type: ignore[abstract]
    swizzled = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiled, swizzled))


class Queue(NamedTuple):
    """Buffers whose first axis is the slot, and two barriers for each slot."""

    buffers: list[Ref]
    full: Ref
    free: Ref

    @classmethod
    def of(cls, buffers: list[Ref]) -> "Queue":
        """What to allocate."""
        stages = buffers[0].shape[0]
        assert stages in (2, 4), stages
        full = plgpu.Barrier(num_arrivals=len(buffers), num_barriers=stages)
        return cls(buffers, full, plgpu.Barrier(num_arrivals=WARPGROUPS, num_barriers=stages))

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def _slot(self, step: Array) -> Array:
        return step & (self.stages - 1)

    def _wait_until_free(self, step: Array) -> None:
        @pl.when(step >= self.stages)
        def _() -> None:
            plgpu.barrier_wait(self.free.at[self._slot(step)])

    def fill(self, step: Array, sources: Sequence[Ref]) -> None:
        """Starts a step's copies, once every reader has released the slot."""
        self._wait_until_free(step)
        slot = self._slot(step)
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.full.at[slot])

    def drain(self, steps: Array) -> None:
        """Waits for the releases that no `fill` has waited for."""
        for later in range(self.stages):
            self._wait_until_free(steps + later)

    def wait(self, step: Array) -> list[Ref]:
        """A step's buffers, once their copies have arrived."""
        slot = self._slot(step)
        plgpu.barrier_wait(self.full.at[slot])
        return [buffer.at[slot] for buffer in self.buffers]

    def release(self, step: Array) -> None:
        """Gives up a step's buffers. Every product that reads them must have been awaited."""
        plgpu.barrier_arrive(self.free.at[self._slot(step)])

    def release_after_loads(self, step: Array) -> None:
        """`release` for buffers that threads read themselves, which a copy could overtake."""
        plgpu.commit_smem()
        self.release(step)


class Turns(NamedTuple):
    """Keeps two warpgroups half a step apart, so that one multiplies while the other does not.

    They meet twice a step, and the second starts one meeting late.
    """

    barrier: Ref | None

    @classmethod
    def of(cls, wanted: bool) -> "Turns":
        """What to allocate."""
        return cls(plgpu.Barrier(num_arrivals=WARPGROUPS) if wanted else None)

    def meet(self) -> None:
        if self.barrier is not None:
            plgpu.barrier_arrive(self.barrier)
            plgpu.barrier_wait(self.barrier)

    def staggered(self, warpgroup: Array, steps: Callable[[], Any]) -> Any:
        pl.when(warpgroup == 1)(self.meet)
        result = steps()
        pl.when(warpgroup == 0)(self.meet)
        return result


def load(sources: Sequence[Ref], buffers: Sequence[Ref], barrier: Ref) -> None:
    """Copies to shared memory and waits. The barrier must expect one arrival for each source."""
    for source, buffer in zip(sources, buffers, strict=True):
        plgpu.copy_gmem_to_smem(source, buffer, barrier)
    plgpu.barrier_wait(barrier)


def store(values: Sequence[Array], buffers: Sequence[Ref], targets: Sequence[Ref]) -> None:
    """Writes matrices out through shared memory. Rows past a target's end are left out."""
    for value, buffer in zip(values, buffers, strict=True):
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for buffer, target in zip(buffers, targets, strict=True):
        plgpu.copy_smem_to_gmem(buffer, target)
    plgpu.wait_smem_to_gmem(0)
