"""The tests that NNX's and Linen's attention functions share. `api` is (Flax's, jdrop's)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdrop
from tests.support import KEY, assert_close, normal

X = normal(2, 9, 8)
# Float, as Flax's helpers make it, with one padded query that sees nothing.
PADDING = np.float32(np.outer(np.arange(9) < 8, np.arange(9) < 6))[None, None]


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
        assert_close(out, np.einsum("...hqk,...khd->...qhd", want, value))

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
