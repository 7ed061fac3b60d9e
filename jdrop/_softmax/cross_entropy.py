"""The one softmax, its cross-entropy, and their fused gradient."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jdrop import _xla
from jdrop._core import meshes
from jdrop._core.numerics import working_dtype
from jdrop._xla import softmax as workarounds


class Target(NamedTuple):
    """The distribution `t` that each row should match. A row's values keep the class axis."""

    labels: Array
    """`t` itself if floating-point, or else each row's class."""
    peak: Array | float = 1.0
    """What `t` has at the row's class, above `floor`."""
    floor: Array | None = None
    """What `t` has at every class."""
    counted: Array | None = None
    """False for a row with no loss and no gradient, whatever its logits."""
    missing: Array | None = None
    """`1 - sum(t)`, given to make the gradient `probs - t` even where it is not 0."""

    @property
    def is_dense(self) -> bool:
        return jnp.issubdtype(self.labels.dtype, jnp.floating)

    def mass(self, axis: int) -> Array | float:
        """The weight of the log-normalizer in each row's loss."""
        if self.is_dense and self.missing is None:
            return self.labels.sum(axis, keepdims=True)
        return 1.0

    def only_counted(self, values: Array) -> Array:
        return values if self.counted is None else jnp.where(self.counted, values, 0)

    def gradient(self, exps: Array, total: Array | float, weight: Array, axis: int) -> Array:
        """The logits' gradient of `sum(weight * losses)`, where `probs` is `exps / total`."""

        def weigh(excess: Array) -> Array:
            # One division a row, which also keeps the work on `weight` out of the inner loop.
            return self.only_counted(excess * (weight / total))

        if self.is_dense:
            return weigh(exps * self.mass(axis) - self.labels * total)
        excess = exps if self.floor is None else exps - self.floor * total

        def select() -> Array:
            is_label = _is_label(exps, self.labels, axis)
            return weigh(jnp.where(is_label, excess - self.peak * total, excess))

        change = self.only_counted(-self.peak * weight)
        return workarounds.scatter_on_cpu(weigh(excess), self.labels, change, axis, select)


def align(labels: Array, logits: Array, axis: int) -> Array:
    """Labels in the form of `Target.labels`: probabilities if they have the logits' shape."""
    if labels.shape == logits.shape:
        labels = labels.astype(working_dtype(logits.dtype))
    else:
        labels = labels.astype(np.int64 if labels.dtype.itemsize == 8 else np.int32)
        labels = jnp.expand_dims(labels, axis)
    return meshes.reshard(labels, meshes.explicit(logits, labels.shape))


def _is_label(x: Array, labels: Array, axis: int) -> Array:
    sharding = meshes.explicit(x)
    return labels == lax.broadcasted_iota(labels.dtype, x.shape, axis, out_sharding=sharding)


def _pick(x: Array, labels: Array, axis: int) -> Array:
    """Each row's value at its label."""
    labels = jnp.clip(labels, 0, x.shape[axis] - 1)

    def select() -> Array:
        return jnp.where(_is_label(x, labels, axis), x, 0).sum(axis, keepdims=True)

    return workarounds.look_up_on_cpu(x, labels, axis, select)


def _widen(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype))


def softmax(logits: Array, axis: int) -> tuple[Array, Array, Array]:
    """The probabilities, each row's top logit, and its sum of `exp(logits - top)`.

    All are float32 at least. `top + log(total)` would round the second term away
    beside a huge logit, so the two are never added.
    """
    x = _widen(logits)
    top = _xla.reduce("max", lax.stop_gradient(x), axis)
    exps = jnp.exp(x - top)
    total = _xla.reduce("sum", exps, axis)
    return exps / total, top, total


def _possible(weight: Array | float, logs: Array) -> Array:
    """`logs`, with the -inf cleared where it has no weight: 0 log 0 is 0."""
    return jnp.where((weight == 0) & (logs == -np.inf), 0, logs)


def _losses(logits: Array, target: Target, top: Array, total: Array, axis: int) -> Array:
    t, peak, floor = target.labels, target.peak, target.floor
    halves = workarounds.unshared_half_difference(_widen(logits), top)
    if target.is_dense:
        score = 2 * (t * _possible(t, halves)).sum(axis, keepdims=True)
    else:
        score = peak * _possible(peak, _widen(_pick(logits, t, axis)) - top)
        if floor is not None:
            score += 2 * floor * _possible(floor, halves.sum(axis, keepdims=True))
    if target.missing is not None:
        score -= target.missing * top
    losses = target.only_counted(target.mass(axis) * jnp.log(total) - score)
    return workarounds.losses_in_own_kernel(losses)


def _outputs(logits: Array, target: Target | None, axis: int) -> tuple[Any, Any]:
    probs, top, total = softmax(logits, axis)
    losses = None if target is None else _losses(logits, target, top, total, axis)
    return (probs.astype(logits.dtype), losses), (logits, target, top, total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _fused(logits: Array, target: Target | None, axis: int) -> tuple[Array, Any]:
    return _outputs(logits, target, axis)[0]


def _forward(logits: Any, target: Any, axis: int) -> tuple[Any, Any]:
    return _outputs(logits.value, jax.tree.map(lambda leaf: leaf.value, target), axis)


def _backward(axis: int, saved: Any, cotangents: Any) -> tuple[Array | None, Target | None]:
    logits, target, top, total = saved
    of_probs, of_losses = (None if isinstance(c, SymbolicZero) else c for c in cotangents)
    shifted = _widen(logits) - workarounds.unshared_top(top, total)
    exps = jnp.exp(shifted)
    terms, of_target = [], None
    if of_probs is not None:
        probs, of_probs = exps * (1 / total), _widen(of_probs)
        terms.append(probs * (of_probs - _xla.reduce("sum", probs * of_probs, axis)))
    if of_losses is not None:
        terms.append(target.gradient(exps, total, of_losses, axis))
        if target.is_dense:
            of_labels = of_losses * (jnp.log(total) - _possible(target.labels, shifted))
            of_target = Target(of_labels, None)  # type: ignore[arg-type]
    return (sum(terms[1:], terms[0]).astype(logits.dtype) if terms else None), of_target


_fused.defvjp(_forward, _backward, symbolic_zeros=True)


def softmax_and_losses(
    logits: Array, target: Target | None, axis: int, forward_mode: bool
) -> tuple[Array, Any]:
    """The probabilities and, given a target, each row's cross-entropy."""
    if target is not None:
        logits = meshes.vary_like(logits, target)
        target = target._replace(labels=meshes.vary_like(target.labels, logits))
    if not forward_mode:
        return _fused(logits, target, axis)
    probs, losses = _outputs(logits, target, axis)[0]
    if target is not None and target.counted is not None:
        # Autodiff would multiply an uncounted row's NaN by 0, and keep it.
        _, losses = _outputs(target.only_counted(logits), target, axis)[0]
    return probs, losses
