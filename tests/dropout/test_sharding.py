"""The core on eight devices: one global mask under jit, and per-shard masks when mapped."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_array_equal

import jdrop
from tests.support import (
    KEY,
    assert_same,
    collectives,
    lower_for_accelerators,
    make_mesh,
    mesh_kinds,
    place,
    reference,
)
from tests.support.dropout import both_passes, expected

BOTH = ("data", "model")
KEY_DATA = np.uint32([0, 7])


def data(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def compile_sharded(mesh, shape, spec, dims=(), **options):
    """Checks both passes against the reference, and gives the compiled program."""
    x = data(shape)
    sharded = place(x, mesh, *spec)
    run = jax.jit(lambda key, x: both_passes(x, -x, key=key, broadcast_dims=dims, **options))
    compiled = run.lower(KEY_DATA, sharded).compile()
    y, mask, gradient = compiled(KEY_DATA, sharded)
    sizes = [1 if axis in dims else size for axis, size in enumerate(shape)]
    assert_same((y, mask, gradient), expected(reference.mask(KEY_DATA, sizes, 0.3), x, -x, 0.3))
    for result in (y, gradient):
        assert result.sharding.is_equivalent_to(sharded.sharding, x.ndim)
    return compiled


def words_drawn(compiled):
    """The most words that a device enciphers at once."""
    shapes = re.findall(r"u32\[([\d,]+)\]\S* shift-right-logical", compiled.as_text())
    return max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes)


@mesh_kinds
@pytest.mark.parametrize(
    ("shape", "spec", "dims", "words"),
    [
        ((8, 4, 70), [BOTH], (), 1 * 4 * 3),
        ((8, 4, 70), ["data", "model"], (), 2 * 2 * 3),
        ((2, 8, 128), [None, "data", "model"], (), 2 * 2 * 2),
        ((8, 4, 64), ["data", None, "model"], (0,), 1 * 4 * 1),
        ((8, 4, 64), ["data", None, "model"], (2,), 2 * 4 * 1),
        ((1280, 3), [BOTH], (), 5 * 3),
    ],
    ids=["batch", "batch and sequence", "features", "shared batch", "shared features", "narrow"],
)
def test_each_device_draws_only_its_own_words(kind, shape, spec, dims, words):
    compiled = compile_sharded(make_mesh(kind), shape, spec, dims)
    assert not collectives(compiled)
    assert words_drawn(compiled) == words


@mesh_kinds
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((8, 200), ["data", "model"]),
        ((8, 160), ["model", "data"]),
        ((2000, 10), [BOTH]),
        ((200, 6, 5), ["data"]),
        ((40,), [BOTH]),
    ],
    ids=str,
)
def test_cut_words_need_no_traffic_with_a_mesh_in_context(kind, shape, spec):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        assert not collectives(compile_sharded(mesh, shape, spec))


@mesh_kinds
def test_cut_words_without_a_mesh_in_context(kind):
    compiled = compile_sharded(make_mesh(kind), (2000, 10), [BOTH], forward_mode=True)
    assert collectives(compiled) <= ({"collective-permute"} if kind == AxisType.Auto else set())


@pytest.mark.parametrize("spec", [BOTH, BOTH[::-1]])
def test_a_mesh_with_both_kinds_of_axis(spec):
    kinds = (AxisType.Explicit, AxisType.Auto)
    mesh = jax.make_mesh((4, 2), BOTH, kinds, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        assert not collectives(compile_sharded(mesh, (8, 200), spec))


@mesh_kinds
@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_eager_calls_keep_the_sharding(kind, rate):
    mesh, x = make_mesh(kind), data((8, 200))
    keep, sharded = reference.mask(KEY_DATA, x.shape, rate), place(x, mesh, *BOTH)
    with jax.set_mesh(mesh):
        y, mask = jdrop.dropout(KEY_DATA, sharded, rate)
        again = jdrop.apply_mask(jdrop.PackedMask.pack(mask), sharded, rate)
    want = reference.apply(keep, x, rate)
    assert_same((y, mask, again), (want, keep, want))
    assert y.sharding.is_equivalent_to(sharded.sharding, 2)


@mesh_kinds
def test_memory_on_each_device_falls_with_their_number(kind):
    def memory(count):
        mesh = jax.make_mesh((count,), ("data",), (kind,), devices=jax.devices("cpu")[:count])
        x = jax.ShapeDtypeStruct((4096, 1024), "f", sharding=NamedSharding(mesh, P("data")))
        run = jax.jit(lambda key, x: both_passes(x, -x, key=key)[::2])
        sizes = run.lower(KEY_DATA, x).compile().memory_analysis()
        return np.array([sizes.temp_size_in_bytes, sizes.output_size_in_bytes])

    assert (memory(8) < memory(2) / 3.9).all()


@mesh_kinds
@pytest.mark.parametrize(("width", "words_spec"), [(128, P(*BOTH)), (200, P("data"))])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_draw_mask_out_sharding(kind, width, words_spec, rate):
    mesh = make_mesh(kind)
    draw = functools.partial(jdrop.draw_mask, shape=(8, width), rate=rate, out_sharding=P(*BOTH))
    with jax.set_mesh(mesh):
        compiled = jax.jit(draw).lower(KEY_DATA).compile()
        mask = compiled(KEY_DATA)
    assert not collectives(compiled)
    assert mask.words.sharding.is_equivalent_to(NamedSharding(mesh, words_spec), 2)
    assert_same(mask.words, reference.pack(reference.mask(KEY_DATA, (8, width), rate)))


@mesh_kinds
def test_a_named_out_sharding_needs_no_mesh_in_context_when_eager(kind):
    sharding = NamedSharding(make_mesh(kind), P(*BOTH))
    words = jdrop.draw_mask(KEY, (8, 128), 0.3, out_sharding=sharding).words
    assert words.sharding.is_equivalent_to(sharding, 2)
    assert_same(words, reference.pack(reference.mask(KEY_DATA, (8, 128), 0.3)))


@mesh_kinds
def test_sharded_programs_lower_for_gpu_and_tpu(kind):
    mesh = make_mesh(kind)
    x = place(data((8, 200)), mesh, *BOTH)
    with jax.set_mesh(mesh):
        lower_for_accelerators(lambda key, x: both_passes(x, x, key=key), KEY_DATA, x)


def shard_masks(indices, shape=(2, 40)):
    """The masks of the key folded with each index, or not folded where that is `None`."""
    keys = [KEY if index is None else jax.random.fold_in(KEY, index) for index in indices]
    return np.stack([reference.mask(jax.random.key_data(key), shape, 0.3) for key in keys])


def on_shards(function, x_spec, kind=AxisType.Explicit, **options):
    """Stacks each device's `function(key, x)`, where x is ones, with (2, 40) to a shard."""
    mesh = make_mesh(kind)
    shards = np.prod([mesh.shape[name] for name in x_spec], dtype=int)
    x = place(np.ones((2 * shards, 40), np.float32), mesh, x_spec)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(x_spec)), out_specs=P(BOTH), **options)
    def run(key, x):
        return jax.tree.map(lambda result: result[None], function(key, x))

    return run(KEY_DATA, x)


BY_DATA, BY_MODEL, BY_BOTH, SAME = [0, 0, 1, 1, 2, 2, 3, 3], [0, 1] * 4, range(8), [None] * 8


@pytest.mark.parametrize(
    ("x_spec", "axis_name", "indices"),
    [
        (BOTH, None, BY_BOTH),
        (("data",), None, BY_DATA),
        (("model",), None, BY_MODEL),
        ((), None, SAME),
        (BOTH, "data", BY_DATA),
        (BOTH, (), SAME),
        (BOTH, ["model", "data"], [0, 4, 1, 5, 2, 6, 3, 7]),
    ],
)
def test_shard_map_masks_differ_where_the_data_does(x_spec, axis_name, indices):
    got = on_shards(lambda key, x: both_passes(x, x, key=key, axis_name=axis_name), x_spec)
    ones = np.ones((8, 2, 40), np.float32)
    assert_same(got, expected(shard_masks(indices), ones, ones, 0.3))


def test_a_key_that_varies_is_folded_only_along_the_other_axes():
    def drop(key, x):
        return jdrop.dropout(jax.random.fold_in(key, jax.lax.axis_index("data")), x, 0.3)[1]

    keys = [jax.random.fold_in(jax.random.fold_in(KEY_DATA, i // 2), i % 2) for i in range(8)]
    want = [reference.mask(key, (2, 40), 0.3) for key in keys]
    assert_array_equal(on_shards(drop, BOTH, AxisType.Auto), want)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_replicated_data_under_varying_masks_sums_its_gradient(forward_mode):
    def gradient(key, x):
        def loss(x):
            y, _ = jdrop.dropout(key, x, 0.3, axis_name="model", forward_mode=forward_mode)
            return jax.lax.psum(y.sum(), "model")

        return jax.grad(loss)(x)

    want = reference.apply(shard_masks([0, 1]), np.float32(1), 0.3).sum(0)
    assert_array_equal(on_shards(gradient, ()), [want] * 8)


def test_gathered_data_still_varies():
    def drop(key, x):
        x = jax.lax.all_gather(x, "model", axis=1, tiled=True)
        return jdrop.dropout(key, x, 0.3)[1], jdrop.dropout(key, x, 0.3, axis_name="data")[1]

    assert_same(on_shards(drop, BOTH), [shard_masks(i, (2, 80)) for i in (BY_BOTH, BY_DATA)])


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, x, **name: jdrop.dropout(key, x, 0.3, broadcast_dims=[0], **name)[1],
        lambda key, x, **name: jdrop.draw_mask(key, (1, 40), 0.3, **name).unpack(),
    ],
    ids=["broadcast_dims", "draw_mask"],
)
def test_shard_map_asks_for_axis_name_where_it_would_have_to_guess(draw):
    with pytest.raises(ValueError, match=r"axis_name is needed.*'data'"):
        on_shards(draw, ("data",))
    with pytest.raises(ValueError, match="axis_name names 'batch'"):
        on_shards(functools.partial(draw, axis_name="batch"), ("data",))

    def answered(key, x):
        varying = jax.random.fold_in(key, jax.lax.axis_index(BOTH))
        return draw(key, x, axis_name="data"), draw(key, x, axis_name=()), draw(varying, x)

    want = [shard_masks(indices, (1, 40)) for indices in (BY_DATA, SAME, BY_BOTH)]
    assert_same(on_shards(answered, ("data",)), want)


def test_shard_map_over_some_axes_leaves_the_rest_to_jit():
    mesh, x = make_mesh(AxisType.Auto), data((8, 40))
    drop = jax.shard_map(
        lambda x: both_passes(x, x, key=KEY_DATA),
        in_specs=P("data"),
        out_specs=P("data"),
        axis_names={"data"},
    )
    with jax.set_mesh(mesh):
        got = jax.jit(drop)(place(x, mesh, *BOTH))
    assert_same(got, expected(shard_masks(range(4)).reshape(8, 40), x, x, 0.3))


@pytest.mark.parametrize("transform", ["vmap", "pmap", "check_vma=False"])
def test_where_jax_tracks_nothing_the_key_decides(transform):
    def masks(key, x):
        own_key = jax.random.fold_in(key, jax.lax.axis_index("data"))
        return [
            jdrop.dropout(key, x, 0.3)[1],
            jdrop.dropout(key, x, 0.3, broadcast_dims=[0])[1],
            jdrop.draw_mask(key, x.shape, 0.3).unpack(),
            jdrop.dropout(own_key, x, 0.3)[1],
            jdrop.dropout(key, x, 0.3, axis_name="data")[1],
        ]

    if transform == "check_vma=False":
        got, indices = on_shards(masks, ("data",), check_vma=False), BY_DATA
    else:
        pmap = functools.partial(jax.pmap, devices=jax.devices("cpu"))
        run = (pmap if transform == "pmap" else jax.vmap)(
            masks, in_axes=(None, 0), axis_name="data"
        )
        got, indices = run(KEY_DATA, np.ones((8, 2, 40), np.float32)), BY_BOTH
    same, different = shard_masks(SAME), shard_masks(indices)
    assert_same(got, [same, shard_masks(SAME, (1, 40)), same, different, different])


def test_pmap_over_keys_equals_a_loop():
    keys = np.stack([jax.random.fold_in(KEY_DATA, i) for i in range(8)])
    x = data((8, 2, 40))
    run = jax.pmap(lambda key, x: both_passes(x, -x, key=key), devices=jax.devices("cpu"))
    assert_same(run(keys, x), expected(shard_masks(BY_BOTH), x, -x, 0.3))


@mesh_kinds
def test_vmap_over_a_sharded_axis(kind):
    mesh, x = make_mesh(kind), data((8, 2, 40))
    run = jax.vmap(lambda x: both_passes(x, -x, key=KEY_DATA, axis_name="i"), axis_name="i")
    want = expected(shard_masks(BY_BOTH), x, -x, 0.3)
    with jax.set_mesh(mesh):
        assert_same(jax.jit(run)(place(x, mesh, "data", None, "model")), want)
