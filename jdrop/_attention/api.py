"""`dot_product_attention`."""

from typing import Any

from jax import lax
from jax.typing import ArrayLike

from jdrop._attention import arguments, cudnn
from jdrop._attention.arguments import Segments, Window
from jdrop._attention.attend import (
    Implementation,
    Settings,
    attend,
    check_implementation,
    weights_source,
)
from jdrop._attention.score_fn import ScoreFn
from jdrop._attention.spec import Spec
from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    dropout_key: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    broadcast_dropout: bool = False,
    deterministic: ArrayLike = False,
    scale: ArrayLike | None = None,
    score_fn: ScoreFn | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike = 0,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    segment_ids: Segments = None,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` with dropout on the weights, in linear memory.

    Both passes work one tile at a time, skip the tiles that are hidden, and accumulate in float32
    at least. The dropout mask is `draw_mask(dropout_key, (B, H, T, S), dropout_rate)`. A row that
    sees no key gives 0, with a residual of -inf and no gradient.

    Args:
        query: `(B, T, H, D)`. Query, key and value may all leave out `B`.
        key: `(B, S, K, D)`, where `K` divides `H`.
        value: `(B, S, K, E)`.
        bias: Added to the logits. It broadcasts to `(B, H, T, S)` and gets a gradient.
        mask: Bool, True where a query sees a key. It broadcasts to `(B, H, T, S)`.
        dropout_key: One PRNG key, needed when dropout is active.
        dropout_rate: The probability of dropping each weight. It may be traced.
        broadcast_dropout: Share one mask, of shape `(1, 1, T, S)`, among examples and heads.
        deterministic: Keep every weight, as in evaluation. It may be traced.
        scale: The factor for the logits, by default `1 / sqrt(D)`.
        score_fn: An elementwise `(logits, batch, head, query, key) -> logits`, applied after
            scale and bias and before masks. The last four are int32 positions that broadcast
            against the logits. -inf hides a key. Arrays that it closes over get gradients.
        is_causal: The query at position `t` sees keys up to `t`.
        query_offset: The first query's position among the keys: an integer or `(B,)` of them,
            which may be traced. It moves `is_causal`, the window and `score_fn`'s `query`.
        query_seq_lengths: `(B,)` integers. Later queries see no key.
        key_value_seq_lengths: `(B,)` integers. Later keys are hidden.
        local_window_size: The query at position `t` sees keys from `t - left` to `t + right`,
            given as `(left, right)` or as one size for both. It may be traced.
        segment_ids: `(B, T)` integers, or a tuple of those and the keys' `(B, S)`. A query
            sees only keys with its own id.
        precision: For the matrix products.
        implementation: `"xla"` runs anywhere, and is what `None` picks. `"mosaic_gpu"` is a fused
            kernel for Hopper GPUs. `"cudnn"` hands the call to `jax.nn`, which has no dropout.
            A named one that cannot run the call raises.
        return_residual: Also return each row's log-sum-exp before dropout, `(B, T, H)`, in
            float32 at least. It is differentiable.
        axis_name: As in `dropout`. A broadcast mask is by default the same on all shards.
        forward_mode: As in `dropout`. `jax.grad` then stores the weights.

    Returns:
        The output, `(B, T, H, E)`, or `(output, residual)`.

    Example:
        >>> x = jnp.ones((2, 100, 4, 16))
        >>> jdrop.dot_product_attention(
        ...     x, x, x, dropout_key=jax.random.key(0), dropout_rate=0.1, is_causal=True
        ... ).shape
        (2, 100, 4, 16)
    """
    check_implementation(implementation)
    given = arguments.operands(query, key, value)
    visibility = arguments.visibility(
        given,
        mask,
        is_causal=is_causal,
        query_offset=query_offset,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        segment_ids=segment_ids,
    )
    spec = Spec(visibility, arguments.scoring(given, bias, scale, score_fn))
    switch = Switch.of(dropout_rate, deterministic, "dropout_rate")
    return_residual = checks.static_flag(return_residual, "return_residual")
    settings = Settings(implementation, broadcast_dropout, precision, forward_mode, return_residual)
    if implementation == "cudnn":
        out, residual = cudnn.attend(
            given,
            spec,
            switch.is_on,
            settings,
            is_causal=is_causal,
            scale=scale,
            local_window_size=local_window_size,
        )
    else:
        source = weights_source(
            dropout_key, "dropout_key", switch, (given, spec), axis_name, broadcast_dropout
        )
        out, residual = attend(given, spec, source, settings)
    return (out, residual) if return_residual else out
