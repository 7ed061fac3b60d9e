"""Trace plus compile time of a gradient through a model with dropout, from cold caches."""

import jax
from flax import nnx

from benchmarks.core import flaxs, ours
from benchmarks.steps import transformer
from benchmarks.timing import KEY, ms, normal, race, row, table, times


def compile_model(dropout, layers):
    x, weights = normal((8, 128, 256)), [normal((256, 256))] * layers

    def loss(weights, key, x):
        for weight, layer_key in zip(weights, jax.random.split(key, layers), strict=True):
            x = dropout(layer_key, jax.nn.relu(x @ weight))
        return x.sum()

    def contender():
        jax.clear_caches()
        jax.jit(jax.grad(loss)).lower(weights, KEY, x).compile()

    return contender


def compile_transformer(kind):
    model, tokens = transformer(kind, nnx.Rngs(0, dropout=1), batch=2, length=1024)

    def contender():
        jax.clear_caches()
        nnx.jit(nnx.grad(lambda model, tokens: model(tokens).sum())).lower(model, tokens).compile()

    return contender


def main():
    table("Trace plus compile", "model", "jdrop ms", "jdrop / Flax")
    models = {
        f"{layers} dense": {
            "jdrop": compile_model(ours, layers),
            "flax": compile_model(flaxs, layers),
        }
        for layers in (1, 48)
    }
    models["transformer"] = {kind: compile_transformer(kind) for kind in ("jdrop", "flax")}
    for name, contenders in models.items():
        t = race(contenders)
        row(name, ms(t["jdrop"]), times(t["jdrop"] / t["flax"]))


if __name__ == "__main__":
    main()
