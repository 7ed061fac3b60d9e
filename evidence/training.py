"""Trains one network on scikit-learn's digits with jdrop's dropout, Flax's and none."""

import math
from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import jdrop.linen

HEADER = ("Dropout", "Validation error, %", "Less Flax's", "Validation loss")
TRAINING_IMAGES, BATCH, STEPS, WIDTH = 500, 50, 3000, 128
LIMIT = 3  # Standard errors.


class Network(nn.Module):
    dropout: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for rate in (0.2, 0.3):
            x = nn.relu(nn.Dense(WIDTH)(self.dropout(rate, deterministic=not train)(x)))
        return nn.Dense(10)(self.dropout(0.3, deterministic=not train)(x))


def _no_dropout(rate: float, deterministic: bool) -> nn.Module:
    return nn.Dropout(0.0, deterministic=deterministic)


def train(network: Network, images: Array, labels: Array, seed: Array) -> tuple[Array, Array]:
    """Gives validation error and loss. The seed fixes the split, the weights and the batches."""
    split_key, init_key, step_key = jax.random.split(jax.random.key(seed), 3)
    seen, unseen = jnp.split(jax.random.permutation(split_key, len(images)), [TRAINING_IMAGES])
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))

    def loss(logits: Array, rows: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

    def step(state: tuple, key: Array) -> tuple[tuple, None]:
        params, moments = state
        batch_key, dropout_key = jax.random.split(key)
        rows = jax.random.choice(batch_key, seen, (BATCH,))
        rngs = {"dropout": dropout_key}
        grads = jax.grad(lambda p: loss(network.apply(p, images[rows], True, rngs=rngs), rows))
        updates, moments = optimizer.update(grads(params), moments)
        return (optax.apply_updates(params, updates), moments), None

    params = network.init(init_key, images[:1], False)
    state = (params, optimizer.init(params))
    (params, _), _ = jax.lax.scan(step, state, jax.random.split(step_key, STEPS))
    logits = network.apply(params, images[unseen], False)
    return 100 * (logits.argmax(-1) != labels[unseen]).mean(), loss(logits, unseen)


def _standard_error(values: np.ndarray) -> float:
    return values.std(ddof=1) / math.sqrt(len(values))


def _summary(values: np.ndarray, digits: int = 2) -> str:
    return f"{values.mean():.{digits}f} ± {_standard_error(values):.{digits}f}"


def rows(seeds: int) -> Iterator[tuple[list, bool]]:
    pixels, labels = load_digits(return_X_y=True)
    data = jnp.asarray(pixels / 16, np.float32), jnp.asarray(labels)
    train_all = jax.jit(jax.vmap(train, (None, None, None, 0)), static_argnums=0)
    dropouts = {"Flax": nn.Dropout, "none": _no_dropout, "jdrop": jdrop.linen.Dropout}
    errors, losses = {}, {}
    for name, dropout in dropouts.items():
        errors[name], losses[name] = np.array(train_all(Network(dropout), *data, jnp.arange(seeds)))

    def excess(name: str, other: str) -> float:
        difference = errors[name] - errors[other]
        return difference.mean() / _standard_error(difference)

    good = {
        "jdrop": abs(excess("jdrop", "Flax")) < LIMIT < excess("none", "jdrop"),
        "Flax": excess("none", "Flax") > LIMIT,
        "none": True,
    }
    for name in good:
        difference = "" if name == "Flax" else _summary(errors[name] - errors["Flax"])
        yield [name, _summary(errors[name]), difference, _summary(losses[name], 3)], good[name]
