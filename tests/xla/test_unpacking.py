"""Short rows that many elements share."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jdrop
from jdrop._xla.unpacking import shift_in_steps
from tests.support import KEY, assert_same, collectives, make_mesh, normal, place


@pytest.mark.parametrize("length", range(9, 24))
def test_the_steps_reach_every_bit(length):
    keep = np.eye(length, dtype=bool)
    assert_same(shift_in_steps(jdrop.PackedMask.pack(keep)), keep)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [("data",), ("data", None, "model")])
def test_sharded_channels_get_the_same_mask(kind, spec):
    x, keep = normal(8, 40, 16), np.asarray(jdrop.draw_mask(KEY, (8, 1, 16), 0.5).unpack())
    sharded = place(x, make_mesh(kind), *spec)
    compiled = jax.jit(lambda x: jdrop.channel_dropout(KEY, x, 0.5)).lower(sharded).compile()
    assert not collectives(compiled)
    assert_same(compiled(sharded), (np.where(keep, x, 0) * 2, keep))
