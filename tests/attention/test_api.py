"""`dot_product_attention`'s arguments, edges and errors, whatever the back end."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jdrop
from tests.support import KEY, allow_promotion, assert_close, normal
from tests.support.attention import assert_all_close, attention, dense, operands, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")


def test_agrees_with_jax_nn():
    query, key, value = operands(heads=4)
    options = {
        "is_causal": True,
        "local_window_size": 40,
        "query_seq_lengths": np.int32([70, 50]),
        "key_value_seq_lengths": np.int32([80, 45]),
        "return_residual": True,
    }
    out, residual = jdrop.dot_product_attention(query, key, value, **options)
    unbatched = query[0], key[0], value[0]
    with allow_promotion():
        want = jax.jit(functools.partial(jax.nn.dot_product_attention, **options))(
            query, key, value
        )
        want_unbatched = jax.jit(jax.nn.dot_product_attention)(*unbatched)
    assert_close(out, want[0])
    assert_close(residual[:, :50], want[1][:, :50])
    assert_close(jdrop.dot_product_attention(*unbatched), want_unbatched)


def test_cudnn_is_jax_nns_and_refuses_the_gradient_that_it_lacks(monkeypatch):
    args, original = operands(), jax.nn.dot_product_attention

    @allow_promotion()
    def stand_in(*args, implementation, **options):
        assert implementation == "cudnn"
        return original(*args, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    options = {"dropout_rate": 0.0, "local_window_size": 30, "key_value_seq_lengths": [60, 100]}
    cudnn = functools.partial(attention, implementation="cudnn", return_residual=True, **options)
    got = with_gradients(lambda *args: cudnn(*args)[0])(*args)
    assert_all_close(got, with_gradients(dense, **options)(*args))
    with pytest.raises(ValueError, match="residual has no gradient"):
        with_gradients(cudnn)(*args)


def test_traced_rate_and_flag():
    args = operands()
    run = jax.jit(lambda rate, flag: attention(*args, dropout_rate=rate, deterministic=flag))
    assert_close(run(0.25, False), dense(*args))
    assert_close(run(0.25, True), dense(*args, dropout_rate=0.0))
    assert not run(1.0, False).any()
    assert np.isnan(run(1.5, False)).all()
    assert not any(
        x.any() for x in with_gradients(attention, dropout_key=None, dropout_rate=1)(*args)
    )


def test_a_rate_computed_in_bfloat16_gives_both_passes_one_mask():
    # With equal weights and one-hot values and cotangents, each pass shows its mask.
    zeros, eye = (
        np.zeros((1, 256, 1, 256), np.float32),
        np.eye(256, dtype=np.float32)[None, :, None],
    )

    @jax.jit
    def masks(a, b):
        out, pull_back = jax.vjp(lambda v: attention(zeros, zeros, v, dropout_rate=a * b), eye)
        return out[0, :, 0] > 0, pull_back(eye)[0][0, :, 0].T > 0

    a, b = jnp.bfloat16(0.7), jnp.bfloat16(0.43)
    want = jdrop.draw_mask(KEY, (1, 1, 256, 256), a * b).unpack()[0, 0]
    np.testing.assert_array_equal(masks(a, b), [want, want])


def test_decoding_against_a_cache_equals_one_causal_pass():
    query, key, value = operands(queries=6, keys=6)
    cache = [
        np.pad(x, [(0, 0), (0, 90), (0, 0), (0, 0)], constant_values=np.nan) for x in (key, value)
    ]
    options = {"is_causal": True, "local_window_size": 3, "dropout_rate": 0.0}
    steps = [attention(query[:, t : t + 1], *cache, query_offset=t, **options) for t in range(6)]
    assert_close(np.concatenate(steps, 1), dense(query, key, value, **options))


def test_a_scan_alternates_local_and_global_layers():
    x, *_ = operands()
    windows = np.int32([4, np.iinfo(np.int32).max])

    def layer(function, x, window):
        return function(x, x, x, is_causal=True, local_window_size=window), None

    got, want = (
        jax.lax.scan(functools.partial(layer, f), x, windows)[0] for f in (attention, dense)
    )
    assert_close(got, want)


@pytest.mark.parametrize("window", [2**31 - 1, (10**30, 0), (5, -5), np.array([0, 2])], ids=str)
def test_extreme_windows(window):
    args = operands(queries=130, keys=40)
    as_floats = np.array(window, float)
    assert_close(
        attention(*args, local_window_size=window), dense(*args, local_window_size=as_floats)
    )


def test_merging_two_halves_by_their_residuals_has_the_gradient_of_the_whole():
    options = {"is_causal": True, "dropout_rate": 0.0}

    def merged(query, key, value):
        half = functools.partial(attention, query, return_residual=True, **options)
        first, a = half(key[:, :50], value[:, :50])
        second, b = half(key[:, 50:], value[:, 50:], query_offset=-50)
        return first + jax.nn.sigmoid(b - a)[..., None] * (second - first)

    args = operands()
    assert_all_close(with_gradients(merged)(*args), with_gradients(dense, **options)(*args))


def test_a_sink_is_one_more_key_with_no_value():
    def by_residual(query, key, value, sink):
        out, residual = attention(query, key, value, dropout_rate=0.0, return_residual=True)
        return out * jax.nn.sigmoid(residual - sink[None, None])[..., None]

    def by_extra_key(query, key, value, sink):
        key, value = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (key, value))
        bias = jnp.pad(sink[:, None, None], [(0, 0), (0, 0), (100, 0)])
        return dense(query, key, value, bias, dropout_rate=0.0)

    args = *operands(), np.float32([3, 5])
    assert_all_close(with_gradients(by_residual)(*args), with_gradients(by_extra_key)(*args))


def test_no_infinity_leaves_a_pass_unless_the_residual_is_asked_for():
    attend = functools.partial(attention, is_causal=True, query_offset=-3)
    query, key, value = operands(queries=8, keys=8)
    with jax.debug_infs(), jax.debug_nans():
        assert not jax.grad(lambda q: attend(q, key, value).sum())(query)[:, :3].any()
    assert np.isneginf(attend(query, key, value, return_residual=True)[1][:, :3]).all()


def test_skipping_tiles_works_under_checkify_convert_and_export():
    query, key, value = operands()
    mask = np.tri(70, 100, dtype=bool)

    def loss(query, attend=attention):
        noise = jax.random.bernoulli(KEY, 1.0)
        return (attend(query, key, value, mask=mask) ** 2).sum() * noise.astype(float)

    want = jax.jit(jax.grad(functools.partial(loss, attend=dense)))(query)
    error, got = jax.jit(checkify.checkify(jax.grad(loss), checkify.float_checks))(query)
    error.throw()
    assert_close(got, want)
    with warnings.catch_warnings(action="error"):
        assert_close(jax.jit(jax.grad(jdrop.convert(loss)))(query), want)
    assert [site.shape for site in jdrop.sites(loss, query)] == [(), (2, 2, 70, 100)]
    assert_close(jax.export.export(jax.jit(jax.grad(loss)))(query).call(query), want)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.bfloat16])
def test_low_precision_with_an_integer_bias(dtype):
    args, bias = [x.astype(dtype) for x in operands()], np.arange(100) % 3
    out, residual = attention(*args, bias, return_residual=True)
    want = dense(*map(np.float32, args), bias, return_residual=True)
    assert (out.dtype, residual.dtype) == (dtype, np.float32)
    assert_all_close([out], want[:1], float(jnp.finfo(dtype).eps))
    assert_close(residual, want[1])


@pytest.mark.parametrize("shape", ["b, 70, 2, 8", "b, t, 2, 8"])
def test_evaluation_exports_with_symbolic_sizes(shape):
    def attend(x):
        return jdrop.dot_product_attention(
            x, x, x, mask=x[:, None, None, :, 0, 0] > -1, is_causal=True
        )

    exported = jax.export.export(jax.jit(attend))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    )
    x = operands(batch=3)[0]
    assert_close(exported.call(x), attend(x))


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_axes(empty):
    query, key, value = operands(**{empty: 0})
    np.testing.assert_array_equal(attention(query, key, value), np.zeros_like(query))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": normal(2, 100, 2, 4)}, ValueError, "query and key must agree"),
        ({"value": normal(2, 99, 2, 8)}, ValueError, "key and value must agree"),
        ({"query": normal(2, 70, 3, 8)}, ValueError, "multiple of key's heads"),
        ({"query": normal(70, 8)}, ValueError, r"got query \(70, 8\)"),
        ({"key": KEY}, TypeError, "key must be real floating-point"),
        ({"bias": normal(70, 99)}, ValueError, r"bias has shape \(70, 99\)"),
        ({"mask": normal(70, 100)}, TypeError, "mask must be bool"),
        ({"dropout_rate": 1.5}, ValueError, "dropout_rate must be from 0 to 1, got 1.5"),
        ({"dropout_key": None}, ValueError, "dropout_key is None"),
        ({"dropout_key": 3}, TypeError, "dropout_key must be a PRNG key"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, r"query_seq_lengths must have shape \(2,\)"),
        ({"segment_ids": np.zeros((2, 70), int)}, ValueError, "segment_ids for the keys"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size"),
        ({"local_window_size": (-1, -1)}, ValueError, r"local_window_size=\(-1, -1\) holds no key"),
        ({"local_window_size": (-1, 5), "is_causal": True}, ValueError, "with is_causal holds no"),
        ({"local_window_size": 1.5}, TypeError, "local_window_size takes static integers"),
        ({"query_offset": 1.5}, TypeError, "query_offset must hold integers"),
        ({"query_offset": [1, 2, 3]}, ValueError, r"query_offset must have shape \(\) or \(2,\)"),
        ({"query_offset": 2**40}, ValueError, r"query_offset must be within 2\*\*29"),
        ({"score_fn": normal(70, 100)}, TypeError, "score_fn must be a function"),
        ({"score_fn": lambda x, *_: x.sum()}, ValueError, "score_fn must return the logits' shape"),
        ({"score_fn": lambda x, *_: x > 0}, TypeError, "score_fn must return the logits' dtype"),
        ({"score_fn": lambda x, *_: None}, TypeError, "score_fn must return one array"),
        ({"score_fn": lambda x, *_: x.cumsum(-1)}, ValueError, "score_fn must be elementwise"),
        ({"implementation": "cudnn"}, ValueError, "has no dropout"),
        ({"implementation": "cudnn", "query_offset": 1}, ValueError, "dropout or query_offset"),
        ({"implementation": "flash"}, ValueError, "implementation must be one of"),
        ({"axis_name": "data"}, ValueError, "axis_name names 'data'"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        attention(**dict(zip(("query", "key", "value"), operands(), strict=True)) | change)
