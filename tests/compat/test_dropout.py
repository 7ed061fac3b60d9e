"""The MXNet, Paddle and Ascend dropouts, against recordings of the real ones."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jdrop
from jdrop.compat import _engines, ascend, mxnet, paddle
from tests.support import (
    DATA,
    KEY,
    collectives,
    lower_for_accelerators,
    make_mesh,
    mesh_kinds,
    place,
)

RECORDED = json.loads((DATA / "dropout_frameworks.json").read_text())
SEEDED = json.loads((DATA / "paddle_seeded.json").read_text())
PLAIN = [
    case
    for case in RECORDED["cases"]
    if case["function"] in ("dropout", "Dropout", "fused_dropout_add") and not case["quirks"]
]
X = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)


def ascend_dropout(key, x, p, *, axis_name=None, forward_mode=False):
    mask = ascend.gen_mask(key, x.shape, 1 - p, axis_name=axis_name)
    return ascend.do_mask(x, mask, 1 - p, forward_mode=forward_mode), mask


keyed = pytest.mark.parametrize("dropout", [mxnet.dropout, paddle.dropout], ids=["mxnet", "paddle"])
every = pytest.mark.parametrize(
    "dropout", [mxnet.dropout, paddle.dropout, ascend_dropout], ids=["mxnet", "paddle", "ascend"]
)


def both_passes(function, x, cotangent):
    out, pullback, mask = jax.vjp(function, x, has_aux=True)
    return out, pullback(cotangent)[0], mask


def operator_for(case):
    options = dict(case["params"])
    if case["framework"] == "mxnet":
        return lambda x: mxnet.dropout(KEY, x, **options)
    if case["framework"] == "onnx":
        options = {"p": options["ratio"], "training": options["training_mode"]}
    if options.pop("p_is_tensor", False):
        options["p"] = jnp.float32(options["p"])
    return lambda x: paddle.dropout(KEY, x, **options)


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case["id"])
def test_recorded_under_the_recorded_mask(case, monkeypatch):
    def recorded_mask(key, rate, shape, *_):
        return jnp.asarray(np.array(case["keep"], bool)[tuple(map(slice, shape))])

    def matches(actual, name):
        if case[name] is not None:
            expected = np.array(case[name], case["dtype"])
            assert actual.shape == expected.shape
            assert_allclose(actual, expected, **RECORDED["tolerance"][case["dtype"]])

    monkeypatch.setattr("jdrop._dropout.source.draw", recorded_mask)
    x, cotangent = (np.array(case[name] or case["x"], case["dtype"]) for name in ("x", "cotangent"))
    # Without jit, no cache can keep the recorded mask for another test.
    with jax.enable_x64(case["dtype"] == "float64"), jax.disable_jit():
        out, grad, mask = map(np.asarray, both_passes(operator_for(case), x, cotangent))
    assert out.dtype == x.dtype
    assert mask.dtype == (x.dtype if case["framework"] == "mxnet" else np.uint8)
    matches(out + np.array(case["residual"] or 0, x.dtype), "output")
    matches(grad, "grad")
    matches(mask, "mask_output")
    assert_array_equal(np.broadcast_to(mask != 0, x.shape), case["keep"] or True)


@pytest.mark.parametrize(("group", "engine"), [("minstd", "minstd"), ("fix_seed", "mt19937_64")])
def test_seeded_masks(group, engine):
    for case in SEEDED[group]:
        keep = np.array(list(case["keep"])).reshape(case["shape"]) == "1"
        mask = paddle.seeded_mask(case["seed"], case["shape"], case["p"], engine=engine)
        assert_array_equal(mask, keep, strict=True)
        head = np.array(case["uniform_head"], np.float32)
        assert_array_equal(_engines.uniforms(engine, case["seed"], 8), head)


@pytest.mark.parametrize(
    ("engine", "seed", "expected"),
    [
        ("minstd", 1, (399268537 - 1) / 2**31),
        ("mt19937_64", 5489, 9981545732273789042 / 2**64),
    ],
)
def test_the_ten_thousandth_value_that_the_cpp_standard_requires(engine, seed, expected):
    assert _engines.uniforms(engine, seed, 10_000)[-1] == np.float32(expected)


def test_a_seeded_draw_never_reaches_one():
    modulus = 2**31 - 1
    seed = (modulus - 1) * pow(48271, -1, modulus) % modulus  # Its first state is the largest.
    assert not paddle.seeded_mask(seed, (), 1.0, engine="minstd")


def test_paddles_own_test():
    vector = SEEDED["seed_vector"]
    options = {"seed": 3, "engine": "minstd", "mode": "downgrade_in_infer"}
    out, mask = paddle.dropout(None, np.ones((10, 10), np.float32), 0.5, **options)
    assert_array_equal(out.ravel(), vector["output"])
    assert_array_equal(mask, out)


def test_a_seed_with_traced_arguments_and_an_axis():
    @jax.jit
    def run(p, training):
        options = {"axis": 1, "seed": 1, "training": training}
        return both_passes(lambda x: paddle.dropout(None, x, p, **options), X, X)

    case = next(case for case in SEEDED["fix_seed"] if case["seed"] == 1)
    keep = np.array([list(case["keep"])]) == "1"
    for actual, expected in zip(run(0.5, True), [2 * X * keep, 2 * X * keep, keep], strict=True):
        assert_array_equal(actual, expected)
    for actual, expected in zip(run(0.5, False), [X, X, 1], strict=True):
        assert_array_equal(actual, expected)
    assert np.isnan(run(1.5, True)[0]).all()


@every
def test_equals_the_core_static_or_traced(dropout):
    x = np.where(X > 1, 0, X)  # A kept zero keeps its gradient.
    out, grad, keep = both_passes(lambda x: jdrop.dropout(KEY, x, 0.75), x, X)
    traced = jax.jit(lambda p: both_passes(lambda x: dropout(KEY, x, p), x, X))
    masks = {
        mxnet.dropout: np.float32(4) * np.asarray(keep),
        paddle.dropout: keep.astype(np.uint8),
        ascend_dropout: np.packbits(keep, bitorder="little"),
    }
    for actual in (traced(0.75), both_passes(lambda x: dropout(KEY, x, 0.75), x, X)):
        for have, want in zip(actual, (out, grad, masks[dropout]), strict=True):
            assert_array_equal(have, want, strict=True)
    assert all(not np.any(result) for result in traced(1.0))
    assert_array_equal(traced(0.0)[0], x)
    assert np.isnan(traced(-0.5)[0]).all()


@every
def test_dropping_everything_clears_nan_and_needs_no_key(dropout):
    x = np.array([1, np.nan, np.inf], np.float32)
    for result in both_passes(lambda x: dropout(None, x, 1.0), x, x):
        assert_array_equal(result, 0)


@keyed
def test_inference(dropout):
    traced = jax.jit(lambda training: dropout(KEY, X, training=training))
    for out, mask in (dropout(None, X, training=False), traced(False)):
        assert_array_equal(out, X)
        assert_array_equal(mask, np.ones_like(traced(True)[1]), strict=True)
    assert_array_equal(traced(True)[0], dropout(KEY, X, 0.5)[0])


def test_mxnet_mask_in_half_precision():
    x = jnp.ones((8, 64), jnp.bfloat16)
    out, mask = mxnet.dropout(KEY, x, 0.1)
    assert_array_equal(mask, out, strict=True)


@every
def test_forward_mode(dropout):
    out, tangent = jax.jvp(lambda x: dropout(KEY, x, 0.5, forward_mode=True)[0], [X], [X])
    assert_array_equal(tangent, out)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (129,), (3, 32), (7, 19), (2048, 3)])
def test_ascend_format(shape):
    keep = np.asarray(jdrop.draw_mask(KEY, shape, 0.5).unpack())
    bits = np.zeros(-(-keep.size // 128) * 128, bool)
    bits[: keep.size] = keep.ravel()
    assert_array_equal(ascend.gen_mask(KEY, shape, 0.5), np.packbits(bits, bitorder="little"))
    bits[keep.size :] = True
    mask, x = np.packbits(bits, bitorder="little"), np.ones(shape, np.float32)
    out, pullback = jax.vjp(lambda x: ascend.do_mask(x, mask, 0.5), x)
    assert_array_equal(out, 2 * keep)
    assert_array_equal(pullback(x)[0], 2 * keep)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) <= mask.nbytes + 8


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.binary(min_size=16, max_size=16), st.integers(0, 30))
def test_do_mask_reads_any_bytes(raw, halvings):
    mask, x = np.frombuffer(raw, np.uint8), X.ravel()[:100]
    keep = [raw[i // 8] >> (i % 8) & 1 for i in range(100)]
    assert_array_equal(ascend.do_mask(x, mask, 2.0**-halvings), x * keep * 2.0**halvings)


def test_do_mask_at_keep_prob_zero():
    assert_array_equal(ascend.do_mask(X, np.full(64, 255, np.uint8), 0), 0)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "mode must be one of", lambda: mxnet.dropout(KEY, X, mode="train")),
        (ValueError, "axes names axis 2", lambda: mxnet.dropout(KEY, X, axes=[2])),
        (ValueError, "p must be from 0 to 1", lambda: mxnet.dropout(KEY, X, 50)),
        (TypeError, "data must be floating", lambda: mxnet.dropout(KEY, [1, 2])),
        (ValueError, "key is None", lambda: mxnet.dropout(None, X, mode="always", training=False)),
        (ValueError, "mode must be one of", lambda: paddle.dropout(KEY, X, mode="upscale")),
        (ValueError, "axis names axis 2", lambda: paddle.dropout(KEY, X, axis=2)),
        (ValueError, "axis must name", lambda: paddle.dropout(KEY, X, axis=[])),
        (TypeError, "training must be", lambda: paddle.dropout(KEY, X, training="no")),
        (TypeError, "seed=3", lambda: paddle.dropout(3, X)),
        (ValueError, "key cannot apply", lambda: paddle.dropout(KEY, X, seed=3)),
        (ValueError, "axis_name cannot", lambda: paddle.dropout(None, X, seed=3, axis_name="i")),
        (ValueError, "only to a fixed seed", lambda: paddle.dropout(KEY, X, engine="minstd")),
        (ValueError, "engine must be one of", lambda: paddle.seeded_mask(3, 4, 0.5, engine="mt")),
        (ValueError, "global stream", lambda: paddle.dropout(None, X, seed=0)),
        (TypeError, "seed tensor", lambda: jax.jit(lambda s: paddle.dropout(None, X, seed=s))(3)),
        (ValueError, "keep_prob must be from", lambda: ascend.gen_mask(KEY, 4, 90)),
        (ValueError, r"mask must have shape \(64,\)", lambda: ascend.do_mask(X, np.uint8([1]), 1)),
        (TypeError, "mask must be packed uint8", lambda: ascend.do_mask(X, X > 0, 0.5)),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()


@every
def test_compiles_once_and_lowers_for_accelerators(dropout):
    dropout(KEY, X, 0.5)
    with jax.no_tracing():
        dropout(KEY, X, 0.25)
    for x in (X, X[:, :19]):
        lower_for_accelerators(lambda k, x: both_passes(lambda x: dropout(k, x, 0.5), x, x), KEY, x)


def test_a_seed_compiles_once_and_lowers_for_accelerators():
    paddle.dropout(None, X, seed=3)
    with jax.no_tracing():
        paddle.dropout(None, X, seed=4)
    lower_for_accelerators(
        lambda x: both_passes(lambda x: paddle.dropout(None, x, seed=3), x, x), X
    )


@mesh_kinds
@every
def test_one_global_mask_without_traffic(dropout, kind):
    mesh = make_mesh(kind)
    x = place(X, mesh, "data", "model")
    run = jax.jit(lambda key, x: both_passes(lambda x: dropout(key, x, 0.5), x, x)[:2])
    with jax.set_mesh(mesh):
        compiled = run.lower(KEY, x).compile()
        results = compiled(KEY, x)
    assert not collectives(compiled)
    for result in results:
        assert_array_equal(result, jdrop.dropout(KEY, X, 0.5)[0])
        assert result.sharding.is_equivalent_to(x.sharding, 2)


@mesh_kinds
@pytest.mark.parametrize("shape", [(8, 64), (128, 20), (8, 19)])
def test_sharded_ascend_bytes(kind, shape):
    mesh, x = make_mesh(kind), np.ones(shape, np.float32)

    @jax.jit
    def run(key, x):
        mask = ascend.gen_mask(key, shape, 0.5, out_sharding=jax.P("data"))
        return ascend.do_mask(x, mask, 0.5), mask

    with jax.set_mesh(mesh):
        args = KEY, place(x, mesh, "data")
        compiled = run.lower(*args).compile()
        out, mask = compiled(*args)
    assert_array_equal(out, jdrop.dropout(KEY, x, 0.5)[0])
    assert_array_equal(mask, ascend.gen_mask(KEY, shape, 0.5))
    assert mask.addressable_shards[0].data.size == mask.size // 4
    assert x.size % 512 or not collectives(compiled)


def in_shard_map(function):
    mesh, spec = make_mesh(), jax.P("data")
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(mapped)(place(np.tile(X, (4, 1)), mesh, "data"))


def shard_by_shard():
    return np.stack([jdrop.dropout(jax.random.fold_in(KEY, i), X, 0.5)[0] for i in range(4)])


@every
def test_masks_differ_between_shards(dropout):
    options = {"axis_name": "data"} if dropout is ascend_dropout else {}
    out = in_shard_map(lambda x: dropout(KEY, x, 0.5, **options)[0])
    assert_array_equal(np.reshape(np.asarray(out), (4, 8, 64)), shard_by_shard())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: mxnet.dropout(KEY, x, axes=[1]),
        lambda x: paddle.dropout(KEY, x, axis=0),
        lambda x: ascend_dropout(KEY, x, 0.5),
    ],
)
def test_an_ambiguous_shard_map_asks_for_axis_name(call):
    with pytest.raises(ValueError, match="axis_name is needed"):
        in_shard_map(call)


@every
@pytest.mark.parametrize("transform", ["vmap", "pmap"])
def test_mapped_axes(dropout, transform):
    def both(x):
        return dropout(KEY, x, 0.5)[0], dropout(KEY, x, 0.5, axis_name="i")[0]

    if transform == "vmap":
        mapped = jax.jit(jax.vmap(both, axis_name="i"))
    else:
        mapped = jax.pmap(both, "i", devices=jax.devices("cpu")[:4])
    shared, differing = mapped(np.stack([X] * 4))
    assert_array_equal(shared, np.stack([jdrop.dropout(KEY, X, 0.5)[0]] * 4))
    assert_array_equal(differing, shard_by_shard())
