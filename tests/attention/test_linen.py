import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdrop.linen
from tests.support import KEY, assert_close
from tests.support.attention import alibi
from tests.support.flax_attention import PADDING, AttentionFunctions, X, alibi_bias

layer = functools.partial(
    nn.MultiHeadAttention, 2, dropout_rate=0.5, attention_fn=jdrop.linen.attention_fn
)
flax_layer = functools.partial(layer, attention_fn=nn.dot_product_attention, deterministic=True)

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture
def api():
    return nn, jdrop.linen


@pytest.fixture(scope="module")
def variables():
    return jax.jit(flax_layer().init)(KEY, X)


class TestFunctions(AttentionFunctions):
    pass


def test_evaluation_and_sown_weights_equal_flax(variables):
    options = {"mask": PADDING, "sow_weights": True, "mutable": "intermediates"}
    got = layer(deterministic=True).apply(variables, X, **options)
    jax.tree.map(assert_close, got, flax_layer().apply(variables, X, **options))


@pytest.mark.parametrize("shared", [False, True])
def test_training_honours_broadcast_dropout(variables, shared):
    model = layer(deterministic=False, broadcast_dropout=shared)
    out = model.apply(variables, X[[0, 0]], rngs={"dropout": KEY})
    assert not np.allclose(out, flax_layer().apply(variables, X[[0, 0]]))
    assert np.allclose(out[0], out[1], atol=1e-6) == shared


def test_custom_einsums_are_used_under_the_same_mask(variables):
    causal = functools.partial(jdrop.linen.attention_fn, is_causal=True)
    model = layer(deterministic=False, attention_fn=causal)
    doubling = model.clone(
        qk_attn_weights_einsum_cls=lambda: jnp.einsum,
        attn_weights_value_einsum_cls=lambda: lambda *args: 2 * jnp.einsum(*args),
    )
    plain, doubled = (m.apply(variables, X, dropout_rng=KEY) for m in (model, doubling))
    assert_close(doubled, 2 * plain)


def test_einsum_dot_general_is_used():
    def doubling(*args, **kwargs):
        return 2 * jax.lax.dot_general(*args, **kwargs)

    args = [X.reshape(2, 9, 2, 4)] * 3
    want = nn.dot_product_attention(*args, einsum_dot_general=doubling)
    assert_close(jdrop.linen.attention_fn(*args, einsum_dot_general=doubling), want)


@pytest.mark.parametrize(
    "bound", [{}, {"is_causal": True}, {"score_fn": alibi}], ids=["plain", "causal", "alibi"]
)
def test_decoding_equals_the_causal_pass(variables, bound):
    attention_fn = functools.partial(jdrop.linen.attention_fn, **bound)
    model = layer(deterministic=True, decode=True, attention_fn=attention_fn)
    cache, steps = {"cache": jax.jit(model.init)(KEY, X)["cache"]}, []
    step = jax.jit(functools.partial(model.apply, mutable="cache"))
    for i in range(X.shape[1]):
        out, cache = step(variables | cache, X[:, i : i + 1])
        steps.append(out)
    biased = functools.partial(nn.dot_product_attention, bias=alibi_bias(2) * ("score_fn" in bound))
    want = flax_layer(attention_fn=biased).apply(variables, X, mask=nn.make_causal_mask(X[..., 0]))
    assert_close(np.concatenate(steps, 1), want)
