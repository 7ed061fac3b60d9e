"""jdrop's modules for `flax.linen`."""

# ruff: noqa: E402
from jdrop._bindings.imports import require_flax as _require_flax

_require_flax("linen")

from jdrop.linen._attention import attention_fn, dot_product_attention_weights
from jdrop.linen._cells import RecurrentDropoutCell, ZoneoutCell
from jdrop.linen._control import with_dropout, with_masks
from jdrop.linen._convert import convert
from jdrop.linen._dropout import Dropout
from jdrop.linen._monte_carlo import mc_moments, mc_samples
from jdrop.linen._softmax import LinearSoftmaxLoss, SoftmaxOutput
from jdrop.linen._variants import (
    AlphaDropout,
    ChannelDropout,
    DropBlock,
    DropPath,
    GaussianDropout,
    RecurrentDropout,
    TokenDropout,
    Zoneout,
)

__all__ = [
    "AlphaDropout",
    "ChannelDropout",
    "DropBlock",
    "DropPath",
    "Dropout",
    "GaussianDropout",
    "LinearSoftmaxLoss",
    "RecurrentDropout",
    "RecurrentDropoutCell",
    "SoftmaxOutput",
    "TokenDropout",
    "Zoneout",
    "ZoneoutCell",
    "attention_fn",
    "convert",
    "dot_product_attention_weights",
    "mc_moments",
    "mc_samples",
    "with_dropout",
    "with_masks",
]
