"""Attention in Flax's conventions, for NNX and Linen alike."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop._attention import arguments, cudnn
from jdrop._attention.arguments import Operands
from jdrop._attention.attend import (
    Implementation,
    Settings,
    attend,
    check_implementation,
    mask_shape,
    weights_source,
)
from jdrop._attention.score_fn import ScoreFn
from jdrop._attention.spec import Spec
from jdrop._core import checks, meshes
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.draw import draw
from jdrop._dropout.dropout import draw_and_apply
from jdrop._dropout.source import MaskSource
from jdrop._packed import PackedMask


class WeightsDropout(NamedTuple):
    """The arguments of Flax's attention functions that describe dropout, and jdrop's two."""

    rng: Array | None
    rate: ArrayLike
    deterministic: ArrayLike
    broadcast: bool
    axis_name: AxisName
    forward_mode: bool

    @property
    def switch(self) -> Switch:
        """Whether it is on."""
        return Switch.of(self.rate, self.deterministic, "dropout_rate")

    def source(self, data: object) -> MaskSource | None:
        """The source of the mask for this shard of `data`."""
        return weights_source(
            self.rng, "dropout_rng", self.switch, data, self.axis_name, self.broadcast
        )

    def apply(self, weights: Array) -> Array:
        """Drops stored weights, under the mask that `attention` uses."""
        if (source := self.source(weights)) is None:
            return weights
        shared = tuple(range(weights.ndim - 2)) if self.broadcast else ()
        return draw_and_apply(source, weights, shared, "train", self.forward_mode)[0]


def _first_position(query: Array, mask: Array | None, query_offset: ArrayLike | None) -> ArrayLike:
    """The first query's position among the keys, which Flax's layers do not pass.

    When they decode, they pass one query, the whole cache, and a mask that ends at that query.
    """
    if query_offset is not None:
        return query_offset
    if mask is None or query.shape[-3] != 1:
        return 0
    mask = mask.reshape((1,) * (query.ndim - mask.ndim) + mask.shape)
    positions = lax.broadcasted_iota(
        np.int32, mask.shape, mask.ndim - 1, out_sharding=meshes.explicit(mask)
    )
    last = jnp.where(mask, positions, 0).max((-3, -2, -1))
    return last.reshape(()) if last.size == 1 else last


def dense_mask(
    query: Array,
    key: Array,
    mask: Array | None,
    is_causal: bool,
    score_fn: ScoreFn | None,
    query_offset: ArrayLike | None,
) -> Array | None:
    """The mask under which Flax's own function stores the weights that `attention` uses."""
    if score_fn is not None:
        raise ValueError(
            "score_fn cannot apply where Flax computes the weights: with sow_weights, custom "
            "einsums or einsum_dot_general. Leave those out, or pass the scores as bias."
        )
    if not is_causal:
        return mask
    mask = None if mask is None else jnp.asarray(mask, bool)
    first = jnp.asarray(_first_position(query, mask, query_offset))[..., None, None, None]
    ahead = jnp.arange(key.shape[-3])[None] - jnp.arange(query.shape[-3])[:, None]
    causal = jnp.less_equal(*jnp.broadcast_arrays(ahead, first.astype(ahead.dtype)))
    return causal if mask is None else jnp.logical_and(*jnp.broadcast_arrays(mask, causal))


def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    dropout: WeightsDropout,
    *,
    precision: lax.PrecisionLike,
    is_causal: bool,
    force_fp32_for_softmax: bool,
    score_fn: ScoreFn | None,
    query_offset: ArrayLike | None,
    implementation: Implementation,
) -> Array:
    """`dot_product_attention` for all that Flax's takes, and with Flax's rule for an empty row."""
    check_implementation(implementation)
    batch, given, bias, mask = _with_one_batch_axis(query, key, value, bias, mask)
    uses_positions = is_causal or score_fn is not None
    offset = _first_position(given.query, mask if uses_positions else None, query_offset)
    offset = jnp.ravel(offset) if np.ndim(offset) > 1 else offset
    visibility = arguments.visibility(given, mask, is_causal=is_causal, query_offset=offset)
    spec = Spec(visibility, arguments.scoring(given, bias, None, score_fn))
    settings = Settings(
        implementation,
        dropout.broadcast,
        precision,
        dropout.forward_mode,
        may_round_logits=not force_fp32_for_softmax,
        empty_rows="mean",
        dtype=spec.scoring.scale.dtype if force_fp32_for_softmax else None,
    )
    if implementation == "cudnn":
        out, _ = cudnn.attend(given, spec, dropout.switch.is_on, settings, is_causal=is_causal)
    else:
        out, _ = attend(given, spec, dropout.source((given, spec)), settings)
    return out.reshape(batch + out.shape[-3:])


def dropout_mask(
    query: Array,
    key: Array,
    value: Array,
    mask: ArrayLike | None,
    rng: Array | None,
    rate: ArrayLike,
    deterministic: ArrayLike,
    *,
    broadcast_dropout: bool,
    axis_name: AxisName,
) -> PackedMask | None:
    """The dropout mask that `attention` uses for these arguments, or `None` if dropout is off."""
    _, given, _, mask = _with_one_batch_axis(query, key, value, None, mask)
    dropout = WeightsDropout(rng, rate, deterministic, broadcast_dropout, axis_name, False)
    if (source := dropout.source((given, mask))) is None:
        return None
    shape = mask_shape(given, broadcast_dropout)
    if source.key is None:
        return PackedMask.pack(jnp.full(shape, source.active_rate == 0))
    sharding = meshes.explicit(given.query.swapaxes(-3, -2), shape)
    return draw(jax.random.clone(source.key), source.active_rate, shape, sharding)


def _with_one_batch_axis(
    query: Array, key: Array, value: Array, bias: ArrayLike | None, mask: ArrayLike | None
) -> tuple[tuple[int, ...], Operands, Array | None, Array | None]:
    """The output's batch axes, and the arrays as `dot_product_attention` takes them."""
    mask = None if mask is None else checks.array(mask, "mask").astype(bool)
    if bias is not None:
        bias = checks.array(bias, "bias")
        bias = bias.astype(np.int32) if bias.dtype == bool else bias
    batch = _batch_shape(query, bias=bias, mask=mask)
    given = arguments.operands(*[_merge_batch(x, batch, always=True) for x in (query, key, value)])
    bias, mask = (None if x is None else _merge_batch(x, batch) for x in (bias, mask))
    return batch, given, bias, mask


def _batch_shape(query: Array, **others: Array | None) -> tuple[int, ...]:
    """The output's batch axes, which a bias or a mask may enlarge."""
    batch = query.shape[:-3]
    for name, x in others.items():
        try:
            batch = batch if x is None else jnp.broadcast_shapes(batch, x.shape[:-3])
        except ValueError:
            raise ValueError(
                f"{name} has shape {jnp.shape(x)}, whose batch axes do not broadcast against "  # type: ignore[arg-type]
                f"{batch}. Give each axis that size, or size 1."
            ) from None
    return batch


def _merge_batch(x: Array, batch: tuple[int, ...], always: bool = False) -> Array:
    """`x` with its batch axes merged. Unless `always`, a batch of one stays so, to broadcast."""
    if x.ndim < 3 or x.shape[:-3] == batch == x.shape[:1]:
        return x
    if always or math.prod(x.shape[:-3]) != 1:
        x = jnp.broadcast_to(x, batch + x.shape[-3:])
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])
