"""jdrop's modules for flax.linen."""

from jdrop._layers import require_flax as _require_flax

_require_flax("linen")

from jdrop.linen._dropout import Dropout  # noqa: E402

__all__ = ["Dropout"]
