"""The textbook softmax and cross-entropy, and data for them."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 3, 5, 4)).astype(np.float32)
SOFT = RNG.uniform(size=X.shape).astype(np.float32)  # Not normalized: the gradient must cope.
ROWS = X[0]
LABELS = np.array([0, 3, 1, 2, 3], np.int32)


def close(actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), actual, expected)


def reference(x, labels, axis=-1, ignore_label=None, smoothing=0.0, reduction="mean"):
    logs, classes = jax.nn.log_softmax(x, axis), x.shape[axis]
    t = labels if labels.shape == x.shape else jax.nn.one_hot(labels, classes, axis=axis)
    losses = -(((1 - smoothing) * t + smoothing / classes) * logs).sum(axis)
    counted = jnp.ones(losses.shape) if ignore_label is None else labels != ignore_label
    losses = losses * counted
    reduced = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}
    return jnp.exp(logs), reduced[reduction]
