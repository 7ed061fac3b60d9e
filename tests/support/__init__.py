"""Helpers that several test files share."""

import contextlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
KEY = jax.random.key(7)

both_modes = pytest.mark.parametrize("forward_mode", [False, True], ids=["vjp", "jvp"])
mesh_kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


@contextlib.contextmanager
def allow_promotion():
    """JAX's default promotion, for code that is not jdrop's. It is also a decorator."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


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


def assert_same(got, want):
    """Equal in structure, dtype, shape and value."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(a.astype(np.complex128), b.astype(np.complex128))


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)
