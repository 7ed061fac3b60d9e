"""What the recipes' own assertions leave out: the memory that their text promises."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from tests.support import ROOT, allow_promotion, assert_close, normal

MIB = 2**20


@pytest.fixture(scope="module")
def lora():
    """The recipe's layer, and the same without `nnx.remat`."""
    text = (ROOT / "docs/recipes.md").read_text()
    imports, recipe, *_ = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)

    def layer(source):
        namespace = {"__name__": "__main__"}
        with allow_promotion():
            exec(imports + source, namespace)
        return namespace["LoRALinear"]

    return layer(recipe), layer(recipe.replace("@nnx.remat", ""))


def three_adapters(kind, x):
    """Their outputs, and the function that takes gradients back to their weights."""
    rngs, width = nnx.Rngs(0), x.shape[-1]
    layers = [kind(nnx.Linear(width, width, rngs=rngs), 4, 0.1, rngs) for _ in range(3)]
    graphdef, weights, rest = nnx.split(nnx.List(layers), nnx.LoRAParam, ...)

    def forward(weights):
        return [layer(x) for layer in nnx.merge(graphdef, weights, rest, copy=True)]

    # A new adapter's second matrix is zero, which would hide the first one's gradient.
    return jax.vjp(forward, jax.tree.map(lambda weight: weight + 0.1, weights))


def test_lora_saves_no_copy_of_its_input(lora):
    def saved(kind):
        x = jax.ShapeDtypeStruct((2048, 1024), jnp.float32)
        _, backward = jax.eval_shape(lambda x: three_adapters(kind, x), x)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(backward)) / MIB

    recipe, plain = map(saved, lora)
    assert 8 < recipe < 8.1
    assert plain > 24


def test_lora_draws_the_same_mask_in_both_passes(lora):
    def gradients(kind):
        def run(x):
            outputs, backward = three_adapters(kind, x)
            return outputs, backward(outputs)

        return jax.jit(run)(normal(4, 8))

    jax.tree.map(assert_close, *map(gradients, lora))
