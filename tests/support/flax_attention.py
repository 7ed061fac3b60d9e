"""The tests that NNX's and Linen's attention functions share. `api` is (Flax's, jdrop's)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdrop
from tests.support import KEY, assert_close, normal
from tests.support.attention import alibi, assert_all_close, with_gradients

X = normal(2, 9, 8)
# Float, as Flax's helpers make it, with one padded query that sees nothing.
PADDING = np.float32(np.outer(np.arange(9) < 8, np.arange(9) < 6))[None, None]


def alibi_bias(heads):
    """`alibi` for X, as the bias that Flax's function takes."""
    head, query, key = np.ogrid[:heads, :9, :9]
    return np.float32(-(0.5 ** (head + 1)) * abs(query - key))


@pytest.mark.usefixtures("standard_promotion")
class AttentionFunctions:
    @pytest.mark.parametrize("shared", [False, True])
    @pytest.mark.parametrize("batch", [(), (2, 3)])
    def test_equals_flax_under_the_drawn_mask(self, api, batch, shared):
        flax_module, ours = api
        query, key = normal(*batch, 5, 2, 4), normal(*batch, 7, 2, 4, seed=1)
        value, bias = normal(*batch, 7, 2, 3), normal(2, 5, 7)
        mask = np.float32(normal(*batch[:1], *[1] * len(batch), 5, 7) > 0)
        options = {"dropout_rng": KEY, "dropout_rate": 0.5, "broadcast_dropout": shared}

        @jax.jit
        def run():
            weights = flax_module.dot_product_attention_weights(query, key, bias, mask)
            keep = jdrop.draw_mask(KEY, (5, 7) if shared else weights.shape, 0.5).unpack()
            return (
                2 * keep * weights,
                ours.dot_product_attention_weights(query, key, bias, mask, **options),
                ours.attention_fn(query, key, value, bias, mask, **options),
            )

        want, weights, out = run()
        assert_close(weights, want)
        sees_any = np.broadcast_to(mask.any(-1, keepdims=True), want.shape)
        assert_close(
            out, np.einsum("...hqk,...khd->...qhd", np.where(sees_any, want, 1 / 7), value)
        )

    @pytest.mark.parametrize(
        ("batch", "dtype", "options"),
        [
            ((2,), np.float32, {"bias": np.arange(7) % 3}),
            ((2,), np.float32, {"bias": np.arange(7) > 3, "mask": np.arange(7) > 1}),
            ((1,), np.float32, {"mask": normal(3, 1, 5, 7) > 0.5}),
            ((), np.float32, {"bias": normal(3, 2, 1, 5, 7)}),
            ((2,), jnp.bfloat16, {"bias": normal(5, 7)}),
            ((2,), jnp.float8_e4m3fn, {}),
        ],
        ids=["integer bias", "bool bias", "larger mask", "larger bias", "bfloat16", "float8"],
    )
    def test_takes_what_flax_takes(self, api, batch, dtype, options):
        args = [normal(*batch, n, 2, 4, seed=i).astype(dtype) for i, n in enumerate((5, 7, 7))]
        options = options | {"dropout_rate": 0.1, "deterministic": True}
        want = api[0].dot_product_attention(*map(np.float32, args), **options)
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            got = api[1].attention_fn(*args, **options)
        assert (got.shape, got.dtype) == (want.shape, dtype)
        assert_all_close([got], [want], max(float(jnp.finfo(dtype).eps), 2e-5))

    def test_an_empty_row_is_the_undropped_mean_with_its_gradient(self, api):
        args = [normal(2, 9, 2, 4, seed=i) for i in range(3)]
        options = {"mask": PADDING, "dropout_rate": 0.5, "dropout_rng": KEY}

        def last_row(function, **more):
            return with_gradients(lambda *args: function(*args, **options, **more)[:, 8])(*args)

        want = last_row(api[0].dot_product_attention, deterministic=True)
        assert_all_close(last_row(api[1].attention_fn, is_causal=True), want)

    def test_score_fn_cannot_apply_to_sown_weights(self, api):
        with pytest.raises(ValueError, match="score_fn cannot apply"):
            api[1].attention_fn(*[normal(2, 5, 2, 4)] * 3, score_fn=alibi, module=object())

    def test_force_fp32_for_softmax_gives_float32(self, api):
        x = normal(2, 5, 2, 4).astype(jnp.bfloat16)
        got = api[1].attention_fn(x, x, x, force_fp32_for_softmax=True)
        assert got.dtype == np.float32
        assert_close(got, api[0].dot_product_attention(*[np.float32(x)] * 3))

    def test_dtype_sets_the_output(self, api):
        x = normal(2, 5, 2, 4)
        assert api[1].attention_fn(x, x, x, dtype=jnp.bfloat16).dtype == jnp.bfloat16

    def test_bad_input(self, api):
        attend = functools.partial(api[1].attention_fn, *[normal(2, 5, 2, 4)] * 3)
        with pytest.raises(ValueError, match="dropout_rng is None"):
            attend(dropout_rate=0.1)
        with pytest.raises(ValueError, match="dropout_rate must be from 0 to 1"):
            attend(dropout_rate=2, dropout_rng=KEY)
        with pytest.raises(TypeError, match="input_positions"):
            attend(input_positions=np.arange(5))
