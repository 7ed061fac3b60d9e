"""The dense formula for attention, which shares nothing with jdrop's but the dropout mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jdrop
from tests.support import KEY, allow_promotion, normal

RATE = 0.25
attention = functools.partial(jdrop.dot_product_attention, dropout_key=KEY, dropout_rate=RATE)


def operands(batch=2, queries=70, keys=100, heads=2, key_heads=2, depth=8, value_depth=None):
    return (
        normal(batch, queries, heads, depth, seed=1),
        normal(batch, keys, key_heads, depth, seed=2),
        normal(batch, keys, key_heads, value_depth or depth, seed=3),
    )


@allow_promotion()
def dense(
    query,
    key,
    value,
    bias=0.0,
    mask=True,
    *,
    dropout_key=KEY,
    dropout_rate=RATE,
    broadcast_dropout=False,
    scale=None,
    score_fn=lambda logits, *positions: logits,
    is_causal=False,
    query_offset=0,
    query_seq_lengths=np.inf,
    key_value_seq_lengths=np.inf,
    local_window_size=np.inf,
    segment_ids=None,
    return_residual=False,
):
    (batch, queries, heads, depth), keys = query.shape, key.shape[1]
    key, value = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (key, value))
    b, h, t, s = np.ogrid[:batch, :heads, :queries, :keys]

    def per_example(x):
        return jnp.asarray(x).reshape(-1, 1, 1, 1)

    place = t + per_example(query_offset)
    logits = jnp.einsum("bthd,bshd->bhts", query, key) * (depth**-0.5 if scale is None else scale)
    logits = score_fn(logits + bias, jnp.int32(b), jnp.int32(h), place, jnp.int32(s))
    left, right = jnp.broadcast_to(jnp.asarray(local_window_size, float), (2,))
    seen = mask & (place - s <= left) & (s - place <= right) & ((s <= place) | (not is_causal))
    seen &= (t < per_example(query_seq_lengths)) & (s < per_example(key_value_seq_lengths))
    if segment_ids is not None:
        of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        seen &= of_queries[:, None, :, None] == of_keys[:, None, None, :]
    seen &= logits != -np.inf
    any_seen = seen.any(-1, keepdims=True)
    logits = jnp.where(any_seen, jnp.where(seen, logits, -np.inf), 0)
    weights = jnp.where(any_seen, jax.nn.softmax(logits), 0)
    shape = (1, 1, queries, keys) if broadcast_dropout else weights.shape
    keep = jdrop.draw_mask(dropout_key, shape, dropout_rate).unpack()
    out = jnp.einsum("bhts,bshd->bthd", jnp.where(keep, weights / (1 - dropout_rate), 0), value)
    if not return_residual:
        return out
    return out, jnp.where(any_seen[..., 0], jax.nn.logsumexp(logits, -1), -np.inf).swapaxes(1, 2)


def with_gradients(function, **options):
    """Gives the outputs, then the gradient of each positional argument, in one flat list."""

    def cotangent(y):
        return jnp.zeros_like(y) + normal(*y.shape).astype(y.dtype)

    def run(*args):
        outputs, pull_back = jax.vjp(functools.partial(function, **options), *args)
        return jax.tree.leaves([outputs, pull_back(jax.tree.map(cotangent, outputs))])

    return jax.jit(run)


def assert_all_close(got, want, tolerance=2e-5):
    for have, exact in zip(got, want, strict=True):
        have = np.asarray(have).astype(np.asarray(exact).dtype)
        np.testing.assert_allclose(have, exact, rtol=tolerance, atol=tolerance, equal_nan=False)


def soft_cap(logits, batch, head, query, key):
    return 2 * jnp.tanh(logits / 2)


def alibi(logits, batch, head, query, key):
    slope = jnp.exp2(-(head + 1).astype(logits.dtype))
    return logits - slope * jnp.abs(query - key).astype(logits.dtype)


def prefix_lm(logits, batch, head, query, key):
    return jnp.where((key <= query) | (key < 10 + 20 * batch), logits, -jnp.inf)


def relative_bias(table):
    """T5's kind: a learned number for each head and bucket of distances."""

    def score_fn(logits, batch, head, query, key):
        return logits + table[head, jnp.minimum(jnp.abs(query - key) // 8, table.shape[1] - 1)]

    return score_fn
