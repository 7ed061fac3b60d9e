"""The textbook softmax and cross-entropy, and data for them."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from tests.support import allow_promotion

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 3, 5, 4)).astype(np.float32)
SOFT = RNG.uniform(size=X.shape).astype(np.float32)  # Not normalized: the gradient must cope.
ROWS = X[0]
LABELS = np.array([0, 3, 1, 2, 3], np.int32)


def close(actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), actual, expected)


@allow_promotion()
def reference(
    x,
    labels,
    axis=-1,
    ignore_label=None,
    smoothing=0.0,
    z_loss=0.0,
    class_weights=None,
    reduction="mean",
):
    dense = labels.shape == x.shape
    logs, classes = jnp.moveaxis(jax.nn.log_softmax(x, axis), axis, -1), x.shape[axis]
    t = jnp.moveaxis(labels, axis, -1) if dense else jax.nn.one_hot(labels, classes)
    weights = jnp.ones(classes) if class_weights is None else jnp.asarray(class_weights)
    row_weights = jnp.ones(t.shape[:-1]) if dense else t @ weights
    losses = -(weights * ((1 - smoothing) * t + smoothing / classes) * logs).sum(-1)
    losses += z_loss * row_weights * jax.nn.logsumexp(x, axis) ** 2
    counted = True if ignore_label is None else labels != ignore_label
    losses, count = losses * counted, (row_weights * counted).sum()
    reduced = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}
    return jax.nn.softmax(x, axis), reduced[reduction]


@allow_promotion()
def unfused(inputs, kernel, labels, bias=None, soft_cap=None, **options):
    """What `linear_softmax_loss` should give."""
    logits = inputs @ kernel + (0 if bias is None else bias)
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    return reference(logits, labels, **options)[1]


def problem(batch, width=6, classes=8, dense=False, seed=0):
    """Inputs, a kernel, labels and a bias. A third of the class indices are -1."""
    rng = np.random.default_rng(seed)
    inputs, kernel, bias = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(*batch, width), (width, classes), classes]
    )
    if dense:
        return inputs, kernel, rng.uniform(size=(*batch, classes)).astype(np.float32), bias
    labels = np.where(rng.uniform(size=batch) < 1 / 3, -1, rng.integers(classes, size=batch))
    return inputs, kernel, labels.astype(np.int32), bias


def with_gradients(function, **options):
    """A linear loss with all its gradients, under a cotangent that differs between rows."""

    def run(inputs, kernel, labels, bias):
        def scalar(inputs, kernel, labels, bias):
            loss = function(inputs, kernel, labels, bias=bias, **options)
            return jnp.sqrt(1 + loss**2).sum(), loss

        floats = (0, 1, 2, 3) if labels.ndim == inputs.ndim else (0, 1, 3)
        return jax.grad(scalar, floats, has_aux=True)(inputs, kernel, labels, bias)

    return jax.jit(run)


def all_close(actual, expected):
    """`close` for sums of many terms, whose error follows the largest of them."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max(initial=0))
