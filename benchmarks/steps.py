"""Whole training steps with jdrop, with Flax's dropout and with none: XLA fuses anew in a model."""

import functools
import itertools

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.timing import FAST_KEY, RATE, jitted, ms, normal, race, row, table, times
from examples.transformer import KINDS, Transformer


def dropout(kind, rngs):
    return KINDS[kind][0](0.0 if kind == "none" else RATE, rngs=rngs)


def stack(layer, widths, kind, rngs):
    parts = [
        part
        for before, after in itertools.pairwise(widths)
        for part in (layer(before, after, rngs=rngs), nnx.relu, dropout(kind, rngs))
    ]
    return nnx.Sequential(*parts, nnx.Linear(widths[-1], 10, rngs=rngs))


def mlp(kind, rngs):
    return stack(nnx.Linear, [784, 512, 512, 512], kind, rngs), normal((1024, 784))


def convolutional(kind, rngs):
    layer = functools.partial(nnx.Conv, kernel_size=(3, 3))
    return stack(layer, [3, 32, 32, 64], kind, rngs), normal((32, 32, 32, 3))


def transformer(kind, rngs, batch, length):
    model = Transformer(256, context=length, width=256, dropout=kind, rate=RATE, rngs=rngs)
    return model, jax.device_put(np.random.default_rng(0).integers(256, size=(batch, length)))


MODELS = {
    "MLP, 1024 examples, width 512": mlp,
    "convolutional, 32 images of 32x32": convolutional,
    "transformer, 16x128 tokens": functools.partial(transformer, batch=16, length=128),
    "transformer, 2x1024 tokens": functools.partial(transformer, batch=2, length=1024),
}


def training_step(model, inputs):
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optax.adamw(1e-3)

    def loss(parameters, rest, inputs):
        model = nnx.merge(graph, parameters, rest, copy=True)
        mean_surprise = -jax.nn.log_softmax(model(inputs))[..., 0].mean()
        return mean_surprise, nnx.state(model, nnx.Not(nnx.Param))

    def step(parameters, rest, moments, inputs):
        gradients, rest = jax.grad(loss, has_aux=True)(parameters, rest, inputs)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return optax.apply_updates(parameters, updates), rest, moments

    return jitted(step, parameters, rest, optimizer.init(parameters), inputs)


def main():
    table(
        "A training step",
        "model",
        "jdrop ms",
        "Flax / jdrop",
        "fastest key / jdrop",
        "jdrop / Flax with no dropout",
    )
    for name, build in MODELS.items():
        steps = {kind: training_step(*build(kind, nnx.Rngs(0, dropout=1))) for kind in KINDS}
        t = race(steps | {"fast key": training_step(*build("flax", nnx.Rngs(0, dropout=FAST_KEY)))})
        ratios = t["flax"] / t["jdrop"], min(t["flax"], t["fast key"]) / t["jdrop"]
        row(name, ms(t["jdrop"]), *map(times, ratios), times(t["jdrop"] / t["none"]))


if __name__ == "__main__":
    main()
