"""Trace plus compile time of a gradient through dense layers with dropout, from cold caches."""

import jax

from benchmarks.core import flaxs, ours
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


def main():
    table("Trace plus compile", "layers", "jdrop ms", "jdrop / Flax")
    for layers in (1, 48):
        t = race({"jdrop": compile_model(ours, layers), "flax": compile_model(flaxs, layers)})
        row(layers, ms(t["jdrop"]), times(t["jdrop"] / t["flax"]))


if __name__ == "__main__":
    main()
