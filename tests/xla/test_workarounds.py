"""Each workaround is still used, changes no value, and keeps out of the way of sharding."""

import collections
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jdrop
from benchmarks.workarounds import WORKAROUNDS, channels, dropout, gaussian, through_bytes
from jdrop import _xla
from jdrop._variants.element_words import element_words
from tests.support import KEY, assert_same, collectives, lower_for_accelerators, make_mesh, place

# What the workarounds are built from.
TOOLS = {"compute_floats_once", "compute_once", "in_own_kernel", "on_lone_cpu"}


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def operations(text):
    """A program's operations and their types, without the names that vary between compiles."""
    return collections.Counter(re.findall(r"= (\w+\[[\d,]*\]\S* [\w-]+\(|\"?stablehlo\.\w+)", text))


def program_and_values(workaround):
    function, args = workaround.both_passes()
    compiled = jax.jit(function).lower(*args).compile()
    if workaround.platform == "cpu":
        return operations(compiled.as_text()), compiled(*args)
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(workaround.platform,))
    return operations(lowered.as_text()), compiled(*args)


@pytest.mark.parametrize("workaround", WORKAROUNDS, ids=lambda workaround: workaround.name)
def test_it_changes_the_program_and_no_value(workaround):
    with workaround.removed():
        plain_program, want = program_and_values(workaround)
    program, got = program_and_values(workaround)
    assert (program != plain_program) == workaround.applies
    if workaround.function in (dropout, channels, through_bytes):
        assert_same(got, want)
    for a, b in zip(got, want, strict=True):  # Sums and products may round in another order.
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=1e-5, atol=1e-5)
    function, args = workaround.both_passes()
    lower_for_accelerators(function, *args)


def test_every_workaround_is_in_the_table():
    # The softmax keeps its own in a module that it imports by name.
    exported = {name for name in _xla.__all__ if name not in TOOLS}
    listed = {workaround.target.rpartition(".")[2] for workaround in WORKAROUNDS}
    assert exported <= listed


@pytest.mark.parametrize("shape", [(), (5,), (3, 2, 7), (5001,), (37, 9, 33), (2100, 1)])
def test_an_accelerators_element_words_are_the_cpus(shape):
    (workaround,) = (each for each in WORKAROUNDS if each.target == "share_blocks_on_cpu")
    key = np.uint32([0, 7])
    with workaround.removed():
        as_on_accelerators = element_words(key, shape, None)
    assert_same(as_on_accelerators, element_words(key, shape, None))


SPECIAL_LOOPS = {
    "lone row": (dropout, (8 * 32 * 1101,), "float32"),
    "ragged row": (dropout, (8 * 270_001,), "float32"),
    "short half-precision rows": (dropout, (512, 96, 7, 7), "bfloat16"),
    "gaussian": (gaussian, (64, 512), "float32"),
    "bytes": (through_bytes, (8 * 700, 49), "float32"),
}


@pytest.mark.parametrize("name", ["lone row", "short half-precision rows", "gaussian"])
def test_only_unsharded_work_gets_the_special_loops(name):
    function, shape, dtype = SPECIAL_LOOPS[name]
    x, rows = np.ones(shape, dtype), NamedSharding(make_mesh(AxisType.Auto), jax.P("data"))
    assert " conditional(" in jax.jit(function).lower(KEY, x).compile().as_text()
    for lowered in (
        jax.jit(function).lower(KEY, jax.device_put(x, rows)),
        jax.jit(function, in_shardings=(None, rows)).lower(KEY, x),
    ):
        compiled = lowered.compile()
        assert " conditional(" not in compiled.as_text()
        assert not collectives(compiled)


@pytest.mark.parametrize("name", SPECIAL_LOOPS)
def test_the_special_loops_work_on_each_shard_and_on_a_mesh_of_one(name):
    function, shape, dtype = SPECIAL_LOOPS[name]
    x, keys = np.ones(shape, dtype), jax.random.split(KEY, 8)
    mesh, each = make_mesh(shape=(8,), names=("data",)), jax.P("data")
    gradient = jax.grad(lambda x, key: function(key, x).sum())
    run = jax.shard_map(lambda x, keys: gradient(x, keys[0]), mesh=mesh, out_specs=each)
    got = np.split(np.asarray(jax.jit(run)(place(x, mesh, "data"), place(keys, mesh, "data"))), 8)
    shard = np.split(x, 8)[3]
    assert_same(got[3], jax.jit(gradient)(shard, keys[3]))

    alone = jax.make_mesh((1,), ("data",), devices=jax.devices("cpu")[:1])
    assert jax.eval_shape(function, KEY, place(shard, alone, "data")).shape == shard.shape


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_no_disguised_division(platform):
    def run(key, x):
        return dropout(key, x), gaussian(key, x), through_bytes(key, x)

    traced = jax.jit(run).trace(KEY, jax.ShapeDtypeStruct((4000, 96), np.float32))
    division = re.compile(r"stablehlo\.divide.*ui32")
    assert division.search(traced.lower(lowering_platforms=("cpu",)).as_text())
    assert not division.search(traced.lower(lowering_platforms=(platform,)).as_text())


def test_a_small_mask_with_short_rows_is_applied_on_one_thread():
    x = np.ones((7, 44, 7), np.float32)
    mask = jdrop.draw_mask(KEY, x.shape, 0.1)
    compiled = jax.jit(lambda mask, x: jdrop.apply_mask(mask, x, 0.1)).lower(mask, x).compile()
    assert not re.search(r'outer_dimension_partitions":\["', compiled.as_text())


def test_the_gaussian_cipher_has_one_kernel_with_a_loop_of_four():
    text = jax.jit(gaussian).lower(KEY, np.ones((17, 256), np.float32)).compile().as_text()
    rotations = re.findall(r"u32\[(\d[\d,]*)\]\S* shift-left\(", text)
    assert 0 < len(rotations) <= 24
    assert re.search(r"f32\[17,64,4\]\S* fusion\(", text)
