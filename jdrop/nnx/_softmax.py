"""The module of `jdrop.softmax_output`."""

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import layers
from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._softmax.output import Reduction


class SoftmaxOutput(nnx.Module):
    """An output layer: probabilities and cross-entropy in one pass. It has no parameters.

    The arguments are the options of `jdrop.softmax_output`.

    Example:
        >>> import jdrop.nnx
        >>> layer = jdrop.nnx.SoftmaxOutput(ignore_label=-1)
        >>> probs, loss = layer(jnp.zeros((2, 4)), jnp.array([3, -1]))
        >>> print(f"{loss:.3f}")
        1.386
    """

    def __init__(
        self,
        *,
        axis: int = -1,
        ignore_label: int | None = None,
        smoothing: ArrayLike = 0.0,
        reduction: Reduction = "mean",
        axis_name: AxisName = None,
        forward_mode: bool = False,
    ) -> None:
        checks.choice("reduction", reduction, ("mean", "sum", "none"))
        if ignore_label is not None:
            ignore_label = checks.integer(ignore_label, "ignore_label")
        self.axis = checks.integer(axis, "axis")
        self.ignore_label = ignore_label
        self.smoothing = checks.rate(smoothing, "smoothing")
        self.reduction = reduction
        self.axis_name = layers.hashable_axes(axis_name)
        self.forward_mode = forward_mode

    def __call__(
        self, logits: ArrayLike, labels: ArrayLike | None = None
    ) -> tuple[Array, Array | None]:
        """Gives `(probs, loss)`. Without labels the loss is `None`, whatever its options."""
        return layers.softmax(self, logits, labels)
