"""A small character-level transformer, with jdrop's dropout, Flax's or none."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jdrop.nnx

# The dropout layer and the attention function are all that a switch to jdrop changes.
KINDS = {
    "jdrop": (jdrop.nnx.Dropout, jdrop.nnx.attention_fn),
    "flax": (nnx.Dropout, nnx.dot_product_attention),
    "none": (nnx.Dropout, nnx.dot_product_attention),
}


class Block(nnx.Module):
    """Causal attention and an MLP, with dropout on the attention weights and on both branches."""

    def __init__(self, width: int, heads: int, dropout: str, rate: float, rngs: nnx.Rngs):
        dropout_layer, attention_fn = KINDS[dropout]
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            heads,
            width,
            attention_fn=attention_fn,
            dropout_rate=rate,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            rngs=rngs,
        )
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.dropout = dropout_layer(rate, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.dropout(self.attention(self.attention_norm(x), is_causal=True))
        return x + self.dropout(self.down(nnx.relu(self.up(self.mlp_norm(x)))))


class Transformer(nnx.Module):
    """Maps `(batch, length)` tokens to logits for the token after each.

    `dropout` is one of `KINDS`. Give `rngs` a `dropout` stream of its own, and
    every kind starts from the same weights.
    """

    def __init__(
        self,
        vocabulary: int,
        *,
        context: int = 64,
        width: int = 128,
        heads: int = 4,
        layers: int = 2,
        dropout: str = "jdrop",
        rate: float = 0.1,
        rngs: nnx.Rngs,
    ):
        if dropout not in KINDS:
            raise ValueError(f"dropout must be one of {', '.join(KINDS)}; got {dropout!r}.")
        rate = 0.0 if dropout == "none" else rate
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.positions = nnx.Embed(context, width, rngs=rngs)
        self.dropout = KINDS[dropout][0](rate, rngs=rngs)
        self.blocks = nnx.List([Block(width, heads, dropout, rate, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.logits = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.dropout(self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[-1])))
        for block in self.blocks:
            x = block(x)
        return self.logits(self.norm(x))

    def loss(self, windows: jax.Array) -> jax.Array:
        """The mean cross-entropy, in nats, of every token in `windows` but the first."""
        logits = self(windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
