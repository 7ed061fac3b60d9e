"""`benchmarks/traffic.py` counts the bytes of small programs, whose figures are plain to see."""

import jax
import numpy as np
import pytest
from jax import lax

from benchmarks import traffic

X = jax.ShapeDtypeStruct((10, 1000), np.float32)
ROW = 4000
# Indices and loop counters move a few bytes more.
SCALARS = 400


def count(function, *args, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(function, donate_argnums=0).lower(*args).compile().as_text()
    return sum(kernel.traffic for kernel in traffic.kernels(text, **options))


def double_row(row, x):
    return lax.dynamic_update_slice_in_dim(x, 2 * lax.dynamic_slice_in_dim(x, row, 1), row, 0)


def test_a_fusion_reads_its_input_once():
    assert count(lambda x: x * x + x, X) == 20 * ROW


def test_a_loop_of_slices_and_updates_is_multiplied_out():
    moved = count(lambda x: lax.fori_loop(0, 7, double_row, x), X)
    assert 0 <= moved - 7 * 2 * ROW < SCALARS


def test_a_loop_of_unknown_length_needs_one():
    def run(x, trips):
        return lax.fori_loop(0, trips, double_row, x)

    with pytest.raises(ValueError, match="unknown_trips"):
        count(run, X, 3)
    assert 0 <= count(run, X, 3, unknown_trips=3) - 3 * 2 * ROW < SCALARS


def test_a_conditional_counts_as_its_dearest_branch():
    def run(_, x, flag):
        return lax.cond(flag, lambda: 2 * x[0], lambda: x[1] * x[2] * x[3])

    assert 0 <= count(run, (), X, True) - 4 * ROW < SCALARS
