"""Attention on meshes, beyond the shared suite."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.support import KEY, assert_close, collectives, make_mesh, mesh_kinds, place
from tests.support.attention import assert_all_close, attention, dense, operands, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")


def assert_matches_dense(mesh, args, specs, **options):
    with jax.set_mesh(mesh):
        placed = [place(x, mesh, *spec) for x, spec in zip(args, specs, strict=True)]
        compiled = with_gradients(attention, **options).lower(*placed).compile()
        got = compiled(*placed)
    options.pop("forward_mode", None)
    assert_all_close(got, with_gradients(dense, **options)(*args))
    return compiled


@mesh_kinds
def test_a_mask_packed_along_a_sharded_batch_needs_no_collective(kind):
    specs = [("data", None, "model")] * 3
    compiled = assert_matches_dense(make_mesh(kind), operands(64, 12, 12, heads=4), specs)
    assert not collectives(compiled)


@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": (40, 9), "query_offset": [3, -20]},
        {"segment_ids": np.arange(512).reshape(2, 256) // 50, "broadcast_dropout": True},
        {"is_causal": True, "forward_mode": True},
    ],
    ids=["window", "segments", "forward mode"],
)
def test_a_ring_gathers_no_keys(options):
    specs = [(None, ("data", "model"))] * 3
    compiled = assert_matches_dense(make_mesh(), operands(2, 256, 256, heads=4), specs, **options)
    assert "collective-permute" in collectives(compiled)
    assert not re.search(r"= f32\S* all-gather", compiled.as_text())


@pytest.mark.parametrize("key_heads", [1, 2, 6])
def test_more_shards_than_key_heads(key_heads):
    specs = [("model", None, "data"), *[("model",)] * 2]
    assert_matches_dense(make_mesh(), operands(2, 9, 9, heads=12, key_heads=key_heads), specs)


def test_a_mesh_with_both_kinds_of_axis():
    kinds = AxisType.Explicit, AxisType.Auto
    mesh = jax.make_mesh((4, 2), ("data", "model"), kinds, devices=jax.devices("cpu"))
    assert_matches_dense(mesh, operands(2, 64, 64), [(None, "data", "model")] * 3, is_causal=True)


@mesh_kinds
def test_a_sharded_sequence_outside_set_mesh_gives_the_same_values(kind):
    args = operands(queries=64, keys=64)
    assert_close(attention(*(place(x, make_mesh(kind), None, "data") for x in args)), dense(*args))


def test_the_gradient_inside_a_shard_map_over_one_of_two_axes():
    args, spec = operands(batch=4), jax.P("data")

    def shard(*args):
        return with_gradients(attention, is_causal=True, axis_name=())(*args)

    with jax.set_mesh(mesh := make_mesh()):
        run = jax.shard_map(shard, axis_names={"data"}, in_specs=spec, out_specs=spec)
        got = jax.jit(run)(*(place(x, mesh, "data", None, "model") for x in args))
    last = with_gradients(dense, is_causal=True)(*(x[3:] for x in args))
    assert_all_close([np.asarray(x)[3:] for x in got], last)


def test_pmap_over_keys_equals_a_loop():
    args, keys = operands(), jax.random.split(KEY, 2)

    def run(function, key):
        return with_gradients(function, dropout_key=key, is_causal=True)(*args)

    got = jax.pmap(functools.partial(run, attention), devices=jax.devices("cpu")[:2])(keys)
    assert_all_close(got, jax.jit(jax.vmap(functools.partial(run, dense)))(keys))


def test_a_ring_sends_long_blocks_in_pieces():
    args, mesh = operands(1, 512, 512, heads=2, key_heads=1), make_mesh()
    assert_matches_dense(mesh, args, [(None, "model")] * 3, is_causal=True)
