"""The one softmax, its cross-entropy, and their gradients. Half precision is widened first."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from jdrop._core import meshes
from jdrop._core.numerics import working_dtype
from jdrop._softmax.classes import Classes
from jdrop._xla import softmax as workarounds

# Logits are scaled by this before they are summed, or those masked with finfo.min would overflow.
_HEADROOM = 2.0**-32


class Target(NamedTuple):
    """The weight `t` that each row gives each class. A row's values keep the class axis.

    A row's loss is `-sum(t * log(probs))`, plus the terms of the last three fields.
    """

    labels: Array
    """`t` itself if floating-point, or else each row's class."""
    peak: Array | float | None = None
    """What `t` has at the row's class, above `floor`. `None` is 1."""
    floor: Array | None = None
    """What `t` has at every class: one number, or one a class."""
    mass: Array | None = None
    """`sum(t) + missing`. `None` is 1."""
    counted: Array | None = None
    """False for a row with no loss and no gradient, whatever its logits."""
    missing: Array | None = None
    """Adds `missing * logsumexp(logits)`, so that the gradient is `probs - t` for any `t`."""
    z_loss: Array | None = None
    """Adds `z_loss * logsumexp(logits) ** 2`."""
    factor: Array | None = None
    """Multiplies the row's loss."""

    @property
    def is_dense(self) -> bool:
        return jnp.issubdtype(self.labels.dtype, jnp.floating)

    def only_counted(self, values: Array) -> Array:
        return values if self.counted is None else jnp.where(self.counted, values, 0)


class Normalizer(NamedTuple):
    """A row's `logsumexp` in two parts. Added, a huge `top` would round the other away."""

    top: Array
    """The largest logit."""
    total: Array
    """The sum of `exp(logits - top)`."""

    def logsumexp(self) -> Array:
        return self.top + jnp.log(self.total)


def as_target_labels(labels: Array, ndim: int, axis: int, dtype: np.dtype) -> Array:
    """Labels in the form of `Target.labels`: probabilities if they have the logits' `ndim`."""
    if labels.ndim == ndim:
        return labels.astype(working_dtype(dtype))
    indices = labels.astype(np.int64 if labels.dtype.itemsize == 8 else np.int32)
    return jnp.expand_dims(indices, axis)


def align(labels: Array, logits: Array, axis: int) -> Array:
    """`as_target_labels`, sharded like the logits."""
    labels = as_target_labels(labels, logits.ndim, axis, logits.dtype)
    return meshes.reshard(labels, meshes.explicit(logits, labels.shape))


def _widen(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype))


def _times(weight: Array | float | None, x: Array) -> Array:
    return x if weight is None else weight * x


def _possible(weight: Array | float | None, logs: Array) -> Array:
    """`logs`, with the -inf cleared where it has no weight: 0 log 0 is 0."""
    if weight is None:
        return logs
    return jnp.where((weight == 0) & (logs < jnp.finfo(logs.dtype).min), 0, logs)


def softmax(logits: Array, classes: Classes) -> tuple[Array, Normalizer]:
    """The probabilities, and what they were divided by."""
    x = _widen(logits)
    top = classes.max(lax.stop_gradient(x))
    exps = jnp.exp(x - top)
    total = classes.sum(exps)
    return exps / total, Normalizer(top, total)


def losses(logits: Array, target: Target, normalizer: Normalizer, classes: Classes) -> Array:
    """Each row's loss."""
    top, total = normalizer

    def add_up(x: Array) -> Array:
        return lax.psum(x.sum(classes.axis, keepdims=True), classes.split)

    def weighted_sum(weights: Array) -> Array:
        logs = workarounds.unshared_difference(_widen(logits), top, _HEADROOM)
        if weights.ndim:
            return add_up(weights * _possible(weights, logs)) / _HEADROOM
        return weights / _HEADROOM * _possible(weights, add_up(logs))

    if target.is_dense:
        score = weighted_sum(target.labels)
    else:
        at_label = _widen(classes.pick(logits, target.labels)) - top
        score = _times(target.peak, _possible(target.peak, at_label))
        if target.floor is not None:
            score += weighted_sum(target.floor)
    if target.missing is not None:
        score -= target.missing * top
    result = _times(target.mass, jnp.log(total)) - score
    if target.z_loss is not None:
        result += target.z_loss * normalizer.logsumexp() * normalizer.logsumexp()
    return workarounds.losses_in_own_kernel(target.only_counted(_times(target.factor, result)))


def shifted(logits: Array, normalizer: Normalizer) -> Array:
    """`logits - top`, for a backward pass."""
    return _widen(logits) - workarounds.unshared_top(*normalizer)


def gradient(
    exps: Array, target: Target, normalizer: Normalizer, weight: Array, classes: Classes
) -> Array:
    """The logits' gradient of `sum(weight * losses)`, where `exps` is `exp(logits - top)`.

    It is `weight * (mass * probs - t)`, with `total` divided out once a row.
    """
    total, weight = normalizer.total, _times(target.factor, weight)
    mass = target.mass
    if target.z_loss is not None:
        mass = (1 if mass is None else mass) + 2 * target.z_loss * normalizer.logsumexp()

    def weigh(excess: Array) -> Array:
        return target.only_counted(excess * (weight / total))

    excess = _times(mass, exps)
    if target.is_dense:
        return weigh(excess - target.labels * total)
    if target.floor is not None:
        excess -= target.floor * total
    positions = classes.local(exps, target.labels)

    def select() -> Array:
        is_label = classes.is_at(exps, positions)
        return weigh(jnp.where(is_label, excess - _times(target.peak, total), excess))

    change = target.only_counted(-_times(target.peak, weight))
    return workarounds.scatter_on_cpu(weigh(excess), positions, change, classes.axis, select)


def target_gradient(logits: Array, target: Target, normalizer: Normalizer, weight: Array) -> Array:
    """A dense `t`'s gradient of `sum(weight * losses)`, through its `mass` too."""
    logs = _possible(target.labels, shifted(logits, normalizer))
    return weight * (jnp.log(normalizer.total) - logs)


_Outputs = tuple[Array, Array | None]
_Saved = tuple[Array, Target | None, Normalizer]


def _outputs(logits: Array, target: Target | None, classes: Classes) -> tuple[_Outputs, _Saved]:
    probs, normalizer = softmax(logits, classes)
    row_losses = None if target is None else losses(logits, target, normalizer, classes)
    return (probs.astype(logits.dtype), row_losses), (logits, target, normalizer)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _fused(logits: Array, target: Target | None, classes: Classes) -> _Outputs:
    return _outputs(logits, target, classes)[0]


def _forward(
    logits: CustomVJPPrimal, target: Target | None, classes: Classes
) -> tuple[_Outputs, _Saved]:
    return _outputs(logits.value, custom_vjp_primal_tree_values(target), classes)


def _backward(
    classes: Classes, saved: _Saved, cotangents: _Outputs
) -> tuple[Array | None, Target | None]:
    logits, target, normalizer = saved
    of_probs, of_losses = (None if isinstance(c, SymbolicZero) else c for c in cotangents)
    exps = jnp.exp(shifted(logits, normalizer))
    terms, of_target = [], None
    if of_probs is not None:
        probs, of_probs = exps * (1 / normalizer.total), _widen(of_probs)
        terms.append(probs * (of_probs - classes.sum(probs * of_probs)))
    if target is not None and of_losses is not None:
        terms.append(gradient(exps, target, normalizer, of_losses, classes))
        if target.is_dense:
            of_target = Target(target_gradient(logits, target, normalizer, of_losses))
    return (sum(terms[1:], terms[0]).astype(logits.dtype) if terms else None), of_target


_fused.defvjp(_forward, _backward, symbolic_zeros=True)


def softmax_and_losses(
    logits: Array, target: Target, classes: Classes, forward_mode: bool
) -> tuple[Array, Array]:
    """The probabilities and each row's loss. The backward pass saves no probabilities."""
    logits = meshes.vary_like(logits, target)
    target = target._replace(labels=meshes.vary_like(target.labels, logits))
    if forward_mode:
        probs, row_losses = _outputs(logits, target, classes)[0]
        if target.counted is not None:
            # Autodiff would multiply an uncounted row's NaN by 0, and keep it.
            _, row_losses = _outputs(target.only_counted(logits), target, classes)[0]
    else:
        probs, row_losses = _fused(logits, target, classes)
    assert row_losses is not None
    return probs, row_losses


def softmax_alone(logits: Array, classes: Classes, forward_mode: bool) -> Array:
    """The probabilities of `softmax_and_losses`."""
    return (_outputs(logits, None, classes)[0] if forward_mode else _fused(logits, None, classes))[
        0
    ]
