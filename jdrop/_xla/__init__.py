"""Workarounds for XLA. None changes a value, beyond the order of a sum.

Each says which fault it avoids. benchmarks/workarounds.py times the program with and without
it, and tests/xla fails if it is no longer used.
"""

from jdrop._xla.barriers import compute_floats_once, compute_once, in_own_kernel
from jdrop._xla.lone_cpu import on_lone_cpu
from jdrop._xla.noise import (
    index_in_each_thread,
    redraw_on_accelerators,
    share_blocks_on_cpu,
)
from jdrop._xla.products import contract
from jdrop._xla.reductions import any_in_own_step, reduce
from jdrop._xla.repacking import join_rows_on_cpu, words_from_bytes_once
from jdrop._xla.selecting import select
from jdrop._xla.sorting import lowest_indices
from jdrop._xla.unpacking import unpack_beside
from jdrop._xla.words import (
    key_in_own_kernel,
    words_in_own_kernel,
)

__all__ = [
    "any_in_own_step",
    "compute_floats_once",
    "compute_once",
    "contract",
    "in_own_kernel",
    "index_in_each_thread",
    "join_rows_on_cpu",
    "key_in_own_kernel",
    "lowest_indices",
    "on_lone_cpu",
    "redraw_on_accelerators",
    "reduce",
    "select",
    "share_blocks_on_cpu",
    "unpack_beside",
    "words_from_bytes_once",
    "words_in_own_kernel",
]
