"""The loss's options: their checks, the target that they make of labels, and the reduction."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jdrop._core import checks, meshes
from jdrop._core.checks import Rate
from jdrop._core.meshes import Axes, AxisName
from jdrop._core.numerics import nan_unless_valid, working_dtype
from jdrop._softmax.classes import Classes
from jdrop._softmax.cross_entropy import Target

Reduction = Literal["mean", "sum", "none"]


def number(value: object, name: str) -> float | Array:
    """One real number. One that is not traced becomes a Python float."""
    kinds = (Array, np.ndarray, np.generic, int, float)
    if not isinstance(value, kinds) or np.ndim(value) or np.iscomplexobj(value):
        raise TypeError(f"{name} must be one real number, got {checks.describe(value)}.")
    return value if isinstance(value, Tracer) else float(value)


def real_array(value: object, name: str) -> Array:
    """An array of any dtype but a complex one."""
    array = checks.array(value, name)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, got dtype {array.dtype}. Use {name}.real.")
    return array


def check_one_a_class(array: Array, name: str, count: int) -> None:
    """A vector with a value for each class."""
    if array.shape != (count,):
        raise ValueError(
            f"{name} must have shape ({count},), got shape {array.shape}. Give one value a class."
        )


def _refuse(reason: str, **given: bool) -> None:
    """Raises for any option that was given and cannot apply."""
    for name, is_given in given.items():
        if is_given:
            raise ValueError(f"{name} cannot apply {reason}. Leave {name} at its default.")


def _nan_where(condition: Array, dtype: np.dtype) -> Array:
    """NaN or 0. The bits of -1 are a NaN, and unlike a constant they do not trip debug_nans."""
    return (-condition.astype(f"int{8 * dtype.itemsize}")).view(dtype)


class Options(NamedTuple):
    """The options that every loss takes, checked as far as they can be without arrays."""

    ignore_label: int | None
    smoothing: Rate
    z_loss: float | Array
    class_weights: Array | None
    reduction: Reduction
    axis_name: AxisName

    @classmethod
    def of(
        cls,
        ignore_label: int | None,
        smoothing: ArrayLike,
        z_loss: ArrayLike,
        class_weights: ArrayLike | None,
        reduction: Reduction,
        axis_name: AxisName,
    ) -> "Options":
        """Checks what a user gave."""
        checks.choice("reduction", reduction, ("mean", "sum", "none"))
        coefficient = number(z_loss, "z_loss")
        if isinstance(coefficient, float) and not 0 <= coefficient < math.inf:
            raise ValueError(f"z_loss must be finite and at least 0, got {z_loss}. Try 1e-4.")
        axes = meshes.axis_names(axis_name)
        if reduction == "none":
            _refuse("with reduction='none'", axis_name=bool(axes))
        return cls(
            None if ignore_label is None else checks.integer(ignore_label, "ignore_label"),
            checks.rate(smoothing, "smoothing"),
            coefficient,
            None if class_weights is None else real_array(class_weights, "class_weights"),
            reduction,
            axes if isinstance(axis_name, list) else axis_name,
        )

    def check_no_loss(self) -> None:
        """Refuses the options that were given, for a call that has no labels."""
        _refuse(
            "without labels",
            ignore_label=self.ignore_label is not None,
            smoothing=not checks.is_static_zero(self.smoothing),
            z_loss=not checks.is_static_zero(self.z_loss),
            class_weights=self.class_weights is not None,
            reduction=self.reduction != "mean",
            axis_name=bool(meshes.axis_names(self.axis_name)),
        )

    def for_labels(
        self, value: ArrayLike, shape: tuple[int, ...], axis: int, advice: str
    ) -> tuple[Array, "Loss"]:
        """Checks the labels and the options against logits of `shape`."""
        labels = real_array(value, "labels")
        rows = shape[:axis] + shape[axis + 1 :]
        if labels.shape not in (rows, shape):
            raise ValueError(
                f"labels must have shape {rows} for class indices, or {shape} for "
                f"probabilities; got shape {labels.shape}. {advice}"
            )
        if labels.shape == shape:
            _refuse("to labels that are probabilities", ignore_label=self.ignore_label is not None)
        elif not jnp.issubdtype(labels.dtype, jnp.integer):
            raise TypeError(
                f"labels of shape {rows} are class indices and must be integers, got dtype "
                f"{labels.dtype}. Use labels.astype(int)."
            )
        if self.class_weights is not None:
            check_one_a_class(self.class_weights, "class_weights", shape[axis])
        return labels, Loss(
            None if checks.is_static_zero(self.smoothing) else self.smoothing,
            None if checks.is_static_zero(self.z_loss) else self.z_loss,
            self.class_weights,
            self.ignore_label,
            self.reduction,
            meshes.bound_axes(self.axis_name),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss, with `None` for what it leaves out. Its methods take labels that are aligned."""

    smoothing: Rate | None
    z_loss: float | Array | None
    class_weights: Array | None
    ignore_label: int | None = dataclasses.field(metadata={"static": True})
    reduction: Reduction = dataclasses.field(metadata={"static": True})
    mapped: Axes = dataclasses.field(metadata={"static": True})

    def counted(self, labels: Array) -> Array | None:
        """Which rows have a loss, or `None` for all."""
        return None if self.ignore_label is None else labels != self.ignore_label

    def _weights(self, ndim: int, classes: Classes, dtype: np.dtype) -> Array | None:
        """The class weights, along the class axis of an array with `ndim` axes."""
        if self.class_weights is None:
            return None
        others = [axis for axis in range(ndim) if axis != classes.axis]
        return jnp.expand_dims(lax.stop_gradient(self.class_weights).astype(dtype), others)

    def _row_weights(self, labels: Array, classes: Classes, dtype: np.dtype) -> Array | None:
        """What each row counts as, which is its label's weight, or `None` for 1."""
        weights = self._weights(labels.ndim, classes, dtype)
        if weights is None or jnp.issubdtype(labels.dtype, jnp.floating):
            return None
        return classes.pick_shared(weights, labels)

    def target(self, labels: Array, logits: Array, classes: Classes) -> Target:
        """What `logits` should match: the labels smoothed, then weighted by class."""
        dtype, count = working_dtype(logits.dtype), classes.count(logits)
        weights = self._weights(logits.ndim, classes, dtype)
        peak = floor = z_loss = None
        if self.smoothing is not None:
            share = lax.stop_gradient(jnp.asarray(self.smoothing, dtype))
            peak, floor = nan_unless_valid(share, 1 - share), share / jnp.asarray(count, dtype)
        if self.z_loss is not None:
            z_loss = lax.stop_gradient(jnp.asarray(self.z_loss, dtype))
        row_weights = self._row_weights(labels, classes, dtype)
        if weights is not None:
            weights = meshes.reshard(weights, meshes.explicit(logits, weights.shape))

        if jnp.issubdtype(labels.dtype, jnp.floating):
            t = labels if peak is None or floor is None else peak * labels + floor
            t = t if weights is None else t * weights
            return Target(t, mass=classes.sum(t), z_loss=z_loss)

        mass = None
        if weights is not None and row_weights is not None:
            peak = row_weights if peak is None else peak * row_weights
            floor = None if floor is None else floor * weights
            mass = peak if floor is None else peak + classes.sum(floor)
            z_loss = None if z_loss is None else z_loss * row_weights
        counted, is_stray = self.counted(labels), (labels < 0) | (labels >= count)
        # A traced label cannot raise, so a stray one makes its row's loss and gradient NaN.
        factor = 1 + _nan_where(is_stray if counted is None else is_stray & counted, dtype)
        return Target(labels, peak, floor, mass, counted, z_loss=z_loss, factor=factor)

    def row_share(self, labels: Array, classes: Classes, dtype: np.dtype) -> Array:
        """What the reduction multiplies each row's loss by. A mean of no rows is 0.

        A sum that was divided afterwards would overflow on losses near `finfo.max`.
        """
        if self.reduction != "mean":
            return jnp.ones((), dtype)
        counted, row_weights = self.counted(labels), self._row_weights(labels, classes, dtype)
        if row_weights is not None:
            count = row_weights.sum(where=counted)
        elif counted is not None:
            count = counted.sum().astype(dtype)
        else:
            rows = labels.shape[: classes.axis] + labels.shape[classes.axis + 1 :]
            count = jnp.asarray(math.prod(rows), dtype)
        count = lax.psum(count, self.mapped)
        return (count != 0).astype(dtype) / jnp.where(count == 0, 1, count)
