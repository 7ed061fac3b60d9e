"""jdrop's modules for `flax.nnx`."""

# ruff: noqa: E402
from jdrop._bindings.imports import require_flax as _require_flax

_require_flax("nnx")

from jdrop.nnx._attention import attention_fn, dot_product_attention_weights
from jdrop.nnx._cells import RecurrentDropoutCell, ZoneoutCell
from jdrop.nnx._control import with_dropout, with_masks
from jdrop.nnx._convert import convert
from jdrop.nnx._dropout import Dropout
from jdrop.nnx._layer import DropoutRate
from jdrop.nnx._monte_carlo import mc_moments, mc_samples
from jdrop.nnx._softmax import LinearSoftmaxLoss, SoftmaxOutput
from jdrop.nnx._variants import (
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
    "DropoutRate",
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
