import functools

import numpy as np
import pytest
from flax import nnx
from flax.nnx.nn import attention as flax_attention

import jdrop.nnx
from tests.support import assert_close
from tests.support.attention import alibi
from tests.support.flax_attention import PADDING, AttentionFunctions, X, alibi_bias

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture
def api():
    return flax_attention, jdrop.nnx


class TestFunctions(AttentionFunctions):
    pass


def layer(attention_fn=jdrop.nnx.attention_fn, **options):
    options = {"dropout_rate": 0.5, "deterministic": True, "decode": False} | options
    return nnx.MultiHeadAttention(
        4, 8, num_kv_heads=2, attention_fn=attention_fn, rngs=nnx.Rngs(0), **options
    )


def test_evaluation_and_sown_weights_equal_flax():
    ours, theirs = layer(), layer(nnx.dot_product_attention)
    options = {"mask": PADDING, "is_causal": True, "sow_weights": True}
    assert_close(ours(X, **options), theirs(X, **options))
    assert_close(ours.attention_weights[0], theirs.attention_weights[0])


@pytest.mark.parametrize("shared", [False, True])
def test_training_draws_anew_and_honours_broadcast_dropout(shared):
    model, twins = layer(deterministic=False, broadcast_dropout=shared), X[[0, 0]]
    first, second = model(twins), model(twins)
    assert not np.allclose(first, second)
    assert np.allclose(first[0], first[1], atol=1e-6) == shared


@pytest.mark.parametrize("score_fn", [None, alibi], ids=["plain", "alibi"])
def test_decoding_equals_the_causal_pass(score_fn):
    model = layer(functools.partial(jdrop.nnx.attention_fn, score_fn=score_fn), decode=True)
    model.init_cache(X.shape)
    steps = [model(X[:, i : i + 1], is_causal=True) for i in range(X.shape[1])]
    biased = functools.partial(nnx.dot_product_attention, bias=alibi_bias(4) * bool(score_fn))
    assert_close(np.concatenate(steps, 1), layer(biased)(X, is_causal=True))


def test_a_bound_score_fn_trains_a_parameter_of_the_model():
    class Model(nnx.Module):
        def __init__(self):
            self.attention, self.slope = layer(), nnx.Param(np.float32(0.5))

    def ours(model):
        def score_fn(logits, *at):
            return logits + model.slope[...] * alibi(0 * logits, *at)

        model.attention.attention_fn = functools.partial(jdrop.nnx.attention_fn, score_fn=score_fn)
        return (model.attention(X) ** 2).sum()

    def flaxs(model):
        bias = model.slope[...] * alibi_bias(4)
        model.attention.attention_fn = functools.partial(nnx.dot_product_attention, bias=bias)
        return (model.attention(X) ** 2).sum()

    got, want = (nnx.grad(loss)(Model())["slope"][...] for loss in (ours, flaxs))
    assert want != 0
    assert_close(got, want)
