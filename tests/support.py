"""Helpers that several test files share."""

import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

KEY = jax.random.key(7)

mesh_kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def make_mesh(kind=AxisType.Explicit, shape=(4, 2), names=("data", "model")):
    """A mesh of the eight simulated CPU devices."""
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def place(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, jax.P(*spec)))


def collectives(compiled):
    """The kinds of traffic between devices in a compiled program."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


def lower_for_accelerators(function, *args):
    """Lowers for CUDA and TPU, which raises if either lacks an operation."""
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*args)
    assert exported.platforms == ("cuda", "tpu")
