"""Fast dropout for JAX, with its mask."""

from jdrop._attention.api import dot_product_attention
from jdrop._dropout.apply import apply_mask
from jdrop._dropout.draw import draw_mask
from jdrop._dropout.dropout import dropout
from jdrop._packed import PackedMask
from jdrop._softmax.linear import linear_softmax_loss
from jdrop._softmax.output import softmax_output
from jdrop._transform.convert import convert
from jdrop._transform.sites import sites
from jdrop._variants.alpha import alpha_dropout
from jdrop._variants.block import drop_block
from jdrop._variants.drop_connect import drop_connect
from jdrop._variants.gaussian import gaussian_dropout
from jdrop._variants.structured import channel_dropout, drop_path, recurrent_dropout
from jdrop._variants.tokens import token_dropout
from jdrop._variants.zoneout import zoneout

__all__ = [
    "PackedMask",
    "alpha_dropout",
    "apply_mask",
    "channel_dropout",
    "convert",
    "dot_product_attention",
    "draw_mask",
    "drop_block",
    "drop_connect",
    "drop_path",
    "dropout",
    "gaussian_dropout",
    "linear_softmax_loss",
    "recurrent_dropout",
    "sites",
    "softmax_output",
    "token_dropout",
    "zoneout",
]
