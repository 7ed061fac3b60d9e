"""The module of `jdrop.softmax_output`."""

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import layers
from jdrop._core.meshes import AxisName
from jdrop._softmax.output import Reduction


class SoftmaxOutput(nn.Module):
    """An output layer: probabilities and cross-entropy in one pass. It has no variables.

    The fields are the options of `jdrop.softmax_output`.

    Example:
        >>> import jdrop.linen
        >>> layer = jdrop.linen.SoftmaxOutput(ignore_label=-1)
        >>> probs, loss = layer.apply({}, jnp.zeros((2, 4)), jnp.array([3, -1]))
        >>> print(f"{loss:.3f}")
        1.386
    """

    axis: int = -1
    ignore_label: int | None = None
    smoothing: ArrayLike = 0.0
    reduction: Reduction = "mean"
    axis_name: AxisName = None
    forward_mode: bool = False

    def __call__(
        self, logits: ArrayLike, labels: ArrayLike | None = None
    ) -> tuple[Array, Array | None]:
        """Gives `(probs, loss)`. Without labels the loss is `None`, whatever its options."""
        return layers.softmax(self, logits, labels)
