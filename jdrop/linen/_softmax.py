"""The modules of `jdrop.softmax_output` and `jdrop.linear_softmax_loss`."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jdrop._bindings import softmax
from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._softmax.linear import check_soft_cap
from jdrop._softmax.loss import Reduction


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
    z_loss: ArrayLike = 0.0
    class_weights: ArrayLike | None = None

    def __post_init__(self) -> None:
        softmax.options_of(self)
        checks.integer(self.axis, "axis")
        super().__post_init__()

    def __call__(
        self, logits: ArrayLike, labels: ArrayLike | None = None
    ) -> tuple[Array, Array | None]:
        """Gives `(probs, loss)`. Without labels the loss is `None`, whatever its options."""
        return softmax.output(self, logits, labels)


class LinearSoftmaxLoss(nn.Module):
    """A linear output layer with its cross-entropy, which never stores all the logits.

    The fields up to `bias_init` are `nn.Dense`'s. So are the parameters, by name and, for a
    module of the same name, by initial value. The other fields are the options of
    `jdrop.linear_softmax_loss`.

    Example:
        >>> import jdrop.linen
        >>> head = jdrop.linen.LinearSoftmaxLoss(4)
        >>> batch = jnp.zeros((2, 8)), jnp.array([3, 0])
        >>> print(f"{head.apply(head.init(jax.random.key(0), *batch), *batch):.3f}")
        1.386
    """

    features: int
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = nn.linear.default_kernel_init
    bias_init: Initializer = nn.initializers.zeros_init()
    soft_cap: float | None = None
    ignore_label: int | None = None
    smoothing: ArrayLike = 0.0
    z_loss: ArrayLike = 0.0
    class_weights: ArrayLike | None = None
    reduction: Reduction = "mean"
    axis_name: AxisName = None
    class_axis_name: AxisName = None
    forward_mode: bool = False

    def __post_init__(self) -> None:
        softmax.options_of(self)
        check_soft_cap(self.soft_cap)
        checks.integer(self.features, "features", least=1)
        super().__post_init__()

    @nn.compact
    def _parameters(self, inputs: ArrayLike) -> tuple[Array, Array | None]:
        shape = (*checks.array(inputs, "inputs").shape[-1:], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", self.bias_init, (self.features,), self.param_dtype)

    def __call__(self, inputs: ArrayLike, labels: ArrayLike) -> Array:
        """Gives the loss."""
        kernel, bias = self._parameters(inputs)
        return softmax.linear_loss(self, inputs, kernel, bias, labels)

    def logits(self, inputs: ArrayLike) -> Array:
        """Gives all the logits, capped and float32 at least, for prediction."""
        kernel, bias = self._parameters(inputs)
        return softmax.logits(self, inputs, kernel, bias)
