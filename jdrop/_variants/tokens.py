"""Token dropout: keep a fixed number of tokens, so that the sequence gets shorter."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jdrop import _xla
from jdrop._core import checks, meshes
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.claim import claim_key
from jdrop._dropout.source import MaskSource, mask_source
from jdrop._variants.element_words import element_words


def _by_example(x: Array) -> NamedSharding | None:
    """The Explicit sharding of a `(batch, tokens)` array that has each example in one piece."""
    sharding = meshes.explicit(x)
    return sharding and sharding.update(spec=jax.P(sharding.spec[0], None))


@jax.jit(static_argnames="count")
def _leading_indices(x: Array, count: int) -> Array:
    return lax.broadcasted_iota(np.int32, (x.shape[0], count), 1, out_sharding=_by_example(x))


@jax.jit(static_argnames=("prefix", "count"))
def _token_dropout(source: MaskSource, x: Array, prefix: int, count: int) -> tuple[Array, Array]:
    indices = _leading_indices(x, prefix)
    if count and source.key is not None:
        shape = (len(x), x.shape[1] - prefix)
        scores = element_words(claim_key(source.key, source.rate, shape), shape, _by_example(x))
        indices = jnp.concatenate([indices, prefix + _xla.lowest_indices(scores, count)], 1)
    whole_examples = x
    if sharding := meshes.explicit(x):
        spec = jax.P(sharding.spec[0], None, *sharding.spec[2:])
        whole_examples = meshes.reshard(x, sharding.update(spec=spec))

    def take(tokens: Array, indices: Array) -> Array:
        return tokens.at[indices].get(
            mode="promise_in_bounds",
            indices_are_sorted=True,
            unique_indices=True,
            wrap_negative_indices=False,
            out_sharding=meshes.explicit(tokens),
        )

    return meshes.reduced_like(jax.vmap(take)(whole_examples, indices), x), indices


def token_dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: float,
    *,
    num_prefix_tokens: int = 0,
    deterministic: bool = False,
    axis_name: AxisName = None,
) -> tuple[Array, Array]:
    """Patch dropout: removes a random set of tokens from each example.

    Of the `n` tokens after the prefix, `round(n * (1 - rate))` stay, in their order and
    unscaled. Add position embeddings first. `jax.jvp` works as it is.

    Args:
        key: As in `dropout`.
        x: Data of shape `(batch, tokens, ...)`.
        rate: The share of tokens to remove. It sets a shape, so it must be static.
        num_prefix_tokens: How many leading tokens, such as a class token, always stay.
        deterministic: Keep every token, as in evaluation. It must be static too.
        axis_name: As in `dropout` with `broadcast_dims`.

    Returns:
        `(y, indices)`. The indices are int32 of shape `(batch, kept)`, ascending and with
        the prefix included: `y[b, i]` is `x[b, indices[b, i]]`.

    Example:
        >>> x = jnp.ones((2, 197, 8))
        >>> y, indices = jdrop.token_dropout(jax.random.key(0), x, 0.5, num_prefix_tokens=1)
        >>> y.shape, indices[:, 0].tolist()
        ((2, 99, 8), [0, 0])

    Reference:
        Liu et al., "PatchDropout: economizing vision transformers using patch dropout", 2022.
    """
    key, x = checks.key(key), checks.data(x)
    checks.rank(x, 2, "(batch, tokens, ...)")
    prefix, length = checks.integer(num_prefix_tokens, "num_prefix_tokens", least=0), x.shape[1]
    if prefix > length:
        raise ValueError(
            f"num_prefix_tokens is {prefix}, but x with shape {x.shape} has only {length} "
            "tokens. Lower it, and check that the tokens are on axis 1."
        )
    switch = Switch.of(rate, deterministic)
    for name, value in switch._asdict().items():
        if isinstance(value, Array):
            raise TypeError(
                f"{name} sets the shape of token_dropout's output, so it must be static; got a "
                "traced value. Pass a Python value, through static_argnames under jax.jit."
            )
    source = mask_source(key, x, switch, axis_name, shared=True)
    if source is None:
        return x, _leading_indices(x, length)
    return _token_dropout(source, x, prefix, round((length - prefix) * (1 - source.rate)))
