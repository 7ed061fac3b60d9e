"""jdrop's modules for flax.nnx."""

from jdrop._layers import require_flax as _require_flax

_require_flax("nnx")

from jdrop.nnx._dropout import Dropout  # noqa: E402

__all__ = ["Dropout"]
