"""Fast dropout for JAX, with its mask."""

from jdrop._apply import apply_mask
from jdrop._draw import draw_mask
from jdrop._dropout import dropout
from jdrop._packed import PackedMask

__all__ = [
    "PackedMask",
    "apply_mask",
    "draw_mask",
    "dropout",
]
