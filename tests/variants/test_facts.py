"""What each variant does that the others do not."""

import functools
import itertools
import json
import math
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jdrop
from jdrop._stream.cipher import threefry4x32
from jdrop._variants.block import _seed_ratios
from jdrop._xla import lowest_indices
from tests.support import DATA, KEY, make_mesh, place

RECORDED = json.loads((DATA / "dropout_frameworks.json").read_text())


def ones(*shape):
    return np.ones(shape, np.float32)


def recorded(pattern):
    cases = [case for case in RECORDED["cases"] if re.fullmatch(pattern, case["function"])]
    assert cases
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


def check_recorded(case, function):
    """Looks for calls whose masks agree with the recorded one, element by element."""
    with jax.enable_x64(case["dtype"] == "float64"):
        x, cotangent = (np.array(case[name], case["dtype"]) for name in ("x", "cotangent"))
        options = {"rate": case["params"]["p"], "deterministic": not case["params"]["training"]}

        def run(key):
            y, pull, mask = jax.vjp(lambda x: function(key, x, **options), x, has_aux=True)
            return y, pull(cotangent)[0], jnp.broadcast_to(mask, x.shape)

        y, gradient, masks = jax.device_get(jax.jit(jax.vmap(run))(jax.random.split(KEY, 200)))
    agrees = masks == np.array(case["keep"] or 1, bool)
    assert agrees.any(0).all()
    for actual, name in ((y, "output"), (gradient, "grad")):
        expected = np.broadcast_to(case[name], actual.shape)
        assert_allclose(actual[agrees], expected[agrees], **RECORDED["tolerance"][case["dtype"]])


def element_words(rows, length):
    """The words of docs/stream.md, for `KEY`."""
    row, block = np.indices((rows, -(-length // 4)), np.uint32)
    key = [np.uint32(0), np.uint32(0), *np.asarray(jax.random.key_data(KEY))]
    words = jax.jit(threefry4x32)(key, (block, row, 0 * row, 0 * row))
    return np.stack(words, -1).reshape(rows, -1)[:, :length]


def checksum(array):
    return zlib.crc32(np.asarray(array).astype("<i4").tobytes())


# Channels, paths and time


@pytest.mark.parametrize(
    ("function", "shape", "options", "mask_shape"),
    [
        (jdrop.channel_dropout, (4, 9), {}, (4, 9)),
        (jdrop.channel_dropout, (4, 2, 3, 2, 9), {}, (4, 1, 1, 1, 9)),
        (jdrop.channel_dropout, (4, 2, 9, 3), {"channel_axis": -2}, (4, 1, 9, 1)),
        (jdrop.channel_dropout, (9, 2, 3), {"channel_axis": 0}, (9, 1, 1)),
        (jdrop.drop_path, (9, 2, 3), {}, (9, 1, 1)),
        (jdrop.recurrent_dropout, (4, 5, 9), {}, (4, 1, 9)),
        (jdrop.recurrent_dropout, (5, 4, 9), {"time_axis": 0}, (1, 4, 9)),
        (jdrop.alpha_dropout, (4, 5, 9), {"broadcast_dims": [1]}, (4, 1, 9)),
    ],
)
def test_the_mask_is_the_cores_for_its_shape(function, shape, options, mask_shape):
    _, mask = function(KEY, ones(*shape), 0.5, **options)
    assert_array_equal(mask, jdrop.draw_mask(KEY, mask_shape, 0.5).unpack(), strict=True)


@recorded(r"dropout\dd")
def test_channel_dropout_matches_the_recorded_cases(case):
    axis = case["params"].get("data_format", "NC").index("C")
    check_recorded(case, functools.partial(jdrop.channel_dropout, channel_axis=axis))


def test_drop_path_follows_a_schedule_in_a_scan():
    def layer(_, inputs):
        return None, jdrop.drop_path(inputs[0], ones(20_000, 2), inputs[1])[0]

    rates = np.linspace(0, 0.6, 4, dtype=np.float32)
    _, y = jax.device_get(jax.lax.scan(layer, None, (jax.random.split(KEY, 4), rates)))
    assert_allclose((y == 0).mean((1, 2)), rates, atol=0.015)
    assert_allclose(y.max((1, 2)), 1 / (1 - rates), rtol=1e-6)


# Alpha


@recorded(".*alpha_dropout")
def test_alpha_dropout_matches_the_recorded_cases(case):
    shared = range(2, len(case["shape"])) if "feature" in case["function"] else ()
    check_recorded(case, functools.partial(jdrop.alpha_dropout, broadcast_dims=shared))


@pytest.mark.parametrize("rate", [0.05, 0.3, 0.8])
def test_alpha_dropout_keeps_mean_and_variance(rate):
    x = np.random.default_rng(0).normal(size=500_000).astype(np.float32)
    y = np.asarray(jdrop.alpha_dropout(KEY, x, rate)[0])
    assert abs(y.mean()) < 0.006
    assert abs(y.var() - 1) < 0.015


# Gaussian


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_gaussian_noise_is_normal_and_independent(rate):
    multiplier = np.asarray(jdrop.gaussian_dropout(KEY, ones(400, 501), rate)[1], np.float64)
    noise = (multiplier - 1) / math.sqrt(rate / (1 - rate))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    for shift, axis in [(1, 0), (1, 1), (2, 1), (3, 1), (4, 1)]:
        assert abs((noise * np.roll(noise, shift, axis)).mean()) < 4 / math.sqrt(noise.size)


def gaussian_multipliers(rows, length):
    """What docs/stream.md gives at rate 0.5."""
    odd = (element_words(rows, length).view(np.int32) >> 7) | 1
    return 1 + math.sqrt(2) * special.erfinv(odd / 2**24)


def test_gaussian_stream():
    _, multiplier = jdrop.gaussian_dropout(KEY, ones(2, 3, 5, 7), 0.5, broadcast_dims=[2])
    expected = gaussian_multipliers(6, 7)
    assert_allclose(multiplier, expected.reshape(2, 3, 1, 7), atol=1e-5)
    assert_allclose(multiplier[1, 2, 0, :4], [1.146287, -0.243927, -0.225213, 0.564427], atol=1e-5)
    assert_allclose(jdrop.gaussian_dropout(KEY, 1.0, 0.5), [expected[0, 0]] * 2, atol=1e-5)


def test_gaussian_stream_of_a_larger_array():
    _, multiplier = jdrop.gaussian_dropout(KEY, ones(7, 31, 13), 0.5)
    assert_allclose(multiplier, gaussian_multipliers(7 * 31, 13).reshape(7, 31, 13), atol=1e-5)


# DropBlock


def windows(array, block):
    return sliding_window_view(array, block, tuple(range(len(block))))


def covers(lengths, block):
    """How many whole blocks contain each element of a map."""
    count = np.zeros(lengths)
    corners = [range(length - size + 1) for length, size in zip(lengths, block, strict=True)]
    for corner in itertools.product(*corners):
        count[tuple(slice(i, i + size) for i, size in zip(corner, block, strict=True))] += 1
    return count


@pytest.mark.parametrize(
    ("shape", "block", "channel_axis"),
    [
        ((64, 40, 70), (6,), -1),
        ((64, 14, 9, 70), (5, 5), -1),
        ((64, 70, 8, 13), (2, 4), 1),
        ((512, 7, 7, 70), (7, 7), -1),
        ((4000, 6, 5, 7), (3, 1, 4), 0),
    ],
)
def test_drop_block_drops_whole_blocks_at_the_rate(shape, block, channel_axis):
    spatial = [axis for axis in range(1, len(shape)) if axis != channel_axis % len(shape)]
    inner = tuple(range(-len(block), 0))
    for rate in (0.1, 0.5):
        y, mask = jdrop.drop_block(KEY, ones(*shape), rate, block, channel_axis=channel_axis)
        dropped = np.moveaxis(~np.asarray(mask), spatial, range(len(block)))
        assert dropped.mean() == pytest.approx(rate, rel=0.05)
        assert np.max(y) == pytest.approx(1 / (1 - rate))

        # Growing the corners of all wholly dropped blocks gives back exactly what was dropped.
        dropped = dropped[..., :40]
        corners = windows(dropped, block).all(inner)
        widths = [(size - 1, size - 1) for size in block] + [(0, 0)] * (len(shape) - len(block))
        assert_array_equal(windows(np.pad(corners, widths), block).any(inner), dropped)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 7), st.integers(0, 9)), min_size=1, max_size=3))
def test_the_seed_rate_gives_the_expected_share(axes):
    block, lengths = tuple(size for size, _ in axes), tuple(map(sum, axes))
    rates = np.array([1e-6, 0.01, 0.1, 0.25, 0.5, 0.9, 0.9999])
    seeds = rates * _seed_ratios(lengths, block)[(rates * 1024).astype(int)]
    shares = 1 - ((1 - seeds[:, None]) ** covers(lengths, block).ravel()).mean(1)
    assert_allclose(shares, rates, rtol=1e-3)


def test_drop_block_of_size_one_is_dropout():
    x = ones(2, 3, 4, 40)
    assert_array_equal(jdrop.drop_block(KEY, x, 0.3, 1)[1], jdrop.dropout(KEY, x, 0.3)[1])


def test_drop_block_stream():
    def mask(rate):
        return jdrop.drop_block(KEY, ones(3, 9, 8, 40), rate, (4, 3))[1]

    seed_rate = np.float32(0.3) * _seed_ratios((9, 8), (4, 3))[307]
    seeds = np.asarray(jdrop.draw_mask(KEY, (3, 6, 6, 40), seed_rate).unpack())
    expected = np.ones((3, 9, 8, 40), bool)
    for example, row, column, channel in np.argwhere(~seeds):
        expected[example, row : row + 4, column : column + 3, channel] = False
    assert_array_equal(mask(0.3), expected)
    assert_array_equal(jax.jit(lambda: mask(0.3))(), expected)
    assert (float(seed_rate), checksum(expected)) == (0.061546873301267624, 1080999356)


# Tokens


@pytest.mark.parametrize(
    ("length", "prefix", "rate", "kept"),
    [(197, 1, 0.5, 99), (10, 0, 0.33, 7), (12, 2, 0.01, 12), (5, 2, 1, 2), (3, 3, 0.5, 3)],
)
def test_token_dropout_keeps_the_prefix_and_a_fixed_count(length, prefix, rate, kept):
    x = np.arange(3.0 * length).reshape(3, length)
    y, indices = jdrop.token_dropout(KEY, x, rate, num_prefix_tokens=prefix)
    assert (indices.shape, indices.dtype) == ((3, kept), np.int32)
    assert_array_equal(indices[:, :prefix], [range(prefix)] * 3)
    assert (np.diff(indices) > 0).all()
    assert_array_equal(y, np.take_along_axis(x, np.asarray(indices), 1))


def test_every_set_of_tokens_is_equally_likely():
    _, indices = jdrop.token_dropout(KEY, ones(20_000, 6), 0.5)
    _, counts = np.unique(np.asarray(indices), axis=0, return_counts=True)
    assert len(counts) == math.comb(6, 3)
    assert stats.chisquare(counts).pvalue > 0.01


def test_tied_scores_go_to_the_earliest_token():
    scores = np.array([[5, 5, 5, 5, 5], [9, 5, 5, 5, 1]], np.uint32)
    assert_array_equal(jax.jit(lowest_indices, static_argnums=1)(scores, 3), [[0, 1, 2], [1, 2, 4]])


def test_token_stream():
    _, indices = jdrop.token_dropout(KEY, ones(3, 11, 2), 0.6, num_prefix_tokens=1)
    assert_array_equal(indices[:, 1:], 1 + np.sort(np.argsort(element_words(3, 10))[:, :4]))
    assert indices.tolist() == [[0, 2, 6, 9, 10], [0, 1, 2, 5, 8], [0, 1, 3, 4, 5]]


@pytest.mark.parametrize("name", ["rate", "deterministic"])
def test_token_dropout_refuses_what_would_trace_its_shape(name):
    def run(value):
        return jdrop.token_dropout(KEY, ones(2, 4), **{"rate": 0.5, name: value})

    with pytest.raises(TypeError, match=f"{name} sets the shape .* must be static"):
        jax.jit(run)(0.5 if name == "rate" else False)


# Zoneout


def test_zoneout_routes_values_and_gradients_leaf_by_leaf():
    def tree(value):
        return {"cell": (value * ones(4, 50), value * ones(4, 50)), "clock": np.float32(value)}

    @jax.jit
    def run(key, previous, new):
        state, pull, mask = jax.vjp(
            lambda *states: jdrop.zoneout(key, *states, 0.3), previous, new, has_aux=True
        )
        return state, mask, *pull(tree(3))

    clocks = set()
    for seed in range(8):
        results = run(jax.random.key(seed), tree(np.inf), tree(2))
        assert all(jax.tree.structure(result) == jax.tree.structure(tree(0)) for result in results)
        for state, mask, to_previous, to_new in zip(*map(jax.tree.leaves, results), strict=True):
            assert_array_equal(state, np.where(mask, 2, np.inf))
            assert_array_equal(to_previous, np.where(mask, 0, 3))
            assert_array_equal(to_new, np.where(mask, 3, 0))
        clocks.add(bool(results[1]["clock"]))
    assert clocks == {False, True}


def test_zoneout_stream():
    x = ones(4, 50)
    _, masks = jdrop.zoneout(KEY, [x.astype(np.float16)] * 3, [x] * 3, 0.3)
    keys = [KEY, jax.random.fold_in(KEY, 1), jax.random.fold_in(KEY, 2)]
    assert_array_equal(masks, [jdrop.dropout(key, x, 0.3)[1] for key in keys])
    assert checksum(masks) == 2593427482


def test_zoneout_in_shard_map_treats_each_leaf_by_its_own_sharding():
    mesh, specs = make_mesh(), (P("data"), P())

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs)
    def run(*new):
        return jdrop.zoneout(KEY, (ones(1, 64), ones(64)), new, 0.5)[1]

    split, _ = run(place(ones(4, 64), mesh, "data"), place(ones(64), mesh))
    assert len(np.unique(np.asarray(split), axis=0)) == 4


def test_zoneout_takes_a_replicated_first_state_on_an_explicit_mesh():
    mesh = make_mesh()
    previous, new = place(0 * ones(8, 64), mesh), place(ones(8, 64), mesh, "data", "model")
    state, mask = jdrop.zoneout(KEY, previous, new, 0.5)
    assert state.sharding == new.sharding
    assert_array_equal(state, mask)


# Errors


@pytest.mark.parametrize(
    ("function", "shape", "options", "message"),
    [
        (jdrop.channel_dropout, (4,), {}, "too few axes.* needs 2"),
        (jdrop.channel_dropout, (4, 4), {"channel_axis": 2}, "channel_axis names axis 2"),
        (jdrop.drop_path, (), {}, "too few axes.* needs 1"),
        (jdrop.recurrent_dropout, (4,), {}, "time_axis names axis 1"),
        (jdrop.alpha_dropout, (4,), {"broadcast_dims": [1]}, "broadcast_dims names axis 1"),
        (jdrop.gaussian_dropout, (4,), {"broadcast_dims": [1]}, "broadcast_dims names axis 1"),
        (jdrop.drop_block, (4, 4), {"block_size": 2}, "too few axes.* needs 3"),
        (jdrop.drop_block, (1, 6, 4, 8), {"block_size": 5}, r"larger than the map \(6, 4\)"),
        (jdrop.drop_block, (1, 6, 4, 8), {"block_size": [2]}, "one for each spatial axis"),
        (jdrop.drop_block, (1, 6, 4, 8), {"block_size": 0}, "block_size must be at least 1"),
        (jdrop.token_dropout, (4,), {}, "too few axes.* needs 2"),
        (jdrop.token_dropout, (2, 4), {"num_prefix_tokens": 5}, "is 5, but .* only 4 tokens"),
        (jdrop.token_dropout, (2, 4), {"num_prefix_tokens": -1}, "must be at least 0"),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_errors_name_the_cause(function, shape, options, message, deterministic):
    with pytest.raises(ValueError, match=message):
        function(KEY, ones(*shape), 0.5, deterministic=deterministic, **options)


def test_zoneout_errors_name_the_leaf():
    with pytest.raises(ValueError, match="same structure"):
        jdrop.zoneout(KEY, [ones(2)], (ones(2),), 0.5)
    with pytest.raises(ValueError, match=r"previous\['h'\] has shape \(2,\), but new\['h'\]"):
        jdrop.zoneout(KEY, {"h": ones(2)}, {"h": ones(3)}, 0.5)
