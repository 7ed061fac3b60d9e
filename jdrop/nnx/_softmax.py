"""The modules of `jdrop.softmax_output` and `jdrop.linear_softmax_loss`."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jdrop._bindings import softmax
from jdrop._core import checks, meshes
from jdrop._core.meshes import AxisName
from jdrop._softmax.linear import check_soft_cap
from jdrop._softmax.loss import Options, Reduction

_LINEAR_KERNEL_INIT = nnx.initializers.lecun_normal()


class _LossLayer(nnx.Module):
    """A module that holds the options of a loss."""

    # A module that was pickled without these options reads them from here.
    z_loss: ArrayLike = 0.0
    class_weights: ArrayLike | None = None

    def __init__(self, options: Options, forward_mode: bool) -> None:
        self.ignore_label = options.ignore_label
        self.smoothing: ArrayLike = options.smoothing
        self.z_loss = options.z_loss
        self.class_weights = options.class_weights
        self.reduction = options.reduction
        self.axis_name = options.axis_name
        self.forward_mode = forward_mode


class SoftmaxOutput(_LossLayer):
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
        z_loss: ArrayLike = 0.0,
        class_weights: ArrayLike | None = None,
        reduction: Reduction = "mean",
        axis_name: AxisName = None,
        forward_mode: bool = False,
    ) -> None:
        options = Options.of(ignore_label, smoothing, z_loss, class_weights, reduction, axis_name)
        super().__init__(options, forward_mode)
        self.axis = checks.integer(axis, "axis")

    def __call__(
        self, logits: ArrayLike, labels: ArrayLike | None = None
    ) -> tuple[Array, Array | None]:
        """Gives `(probs, loss)`. Without labels the loss is `None`, whatever its options."""
        return softmax.output(self, logits, labels)


class LinearSoftmaxLoss(_LossLayer):
    """A linear output layer with its cross-entropy, which never stores all the logits.

    The arguments up to `bias_init`, and `rngs`, are `nnx.Linear`'s. So are the parameters, by
    name and by initial value. The others are the options of `jdrop.linear_softmax_loss`.

    Example:
        >>> from flax import nnx
        >>> import jdrop.nnx
        >>> head = jdrop.nnx.LinearSoftmaxLoss(8, 4, rngs=nnx.Rngs(0))
        >>> print(f"{head(jnp.zeros((2, 8)), jnp.array([3, 0])):.3f}")
        1.386
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = _LINEAR_KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        soft_cap: float | None = None,
        ignore_label: int | None = None,
        smoothing: ArrayLike = 0.0,
        z_loss: ArrayLike = 0.0,
        class_weights: ArrayLike | None = None,
        reduction: Reduction = "mean",
        axis_name: AxisName = None,
        class_axis_name: AxisName = None,
        forward_mode: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        options = Options.of(ignore_label, smoothing, z_loss, class_weights, reduction, axis_name)
        super().__init__(options, forward_mode)
        self.in_features = checks.integer(in_features, "in_features", least=0)
        self.out_features = checks.integer(out_features, "out_features", least=1)
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.soft_cap = check_soft_cap(soft_cap)
        self.class_axis_name: AxisName = meshes.axis_names(class_axis_name)
        linear = nnx.Linear(
            self.in_features,
            self.out_features,
            use_bias=use_bias,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        self.kernel = linear.kernel
        self.bias = nnx.data(linear.bias)

    def _parameters(self) -> tuple[Array, Array | None]:
        return self.kernel[...], None if self.bias is None else self.bias[...]

    def __call__(self, inputs: ArrayLike, labels: ArrayLike) -> Array:
        """Gives the loss."""
        kernel, bias = self._parameters()
        return softmax.linear_loss(self, inputs, kernel, bias, labels)

    def logits(self, inputs: ArrayLike) -> Array:
        """Gives all the logits, capped and float32 at least, for prediction."""
        kernel, bias = self._parameters()
        return softmax.logits(self, inputs, kernel, bias)
