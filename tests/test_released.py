"""What version 0.1.0 saved still opens, and goes on to draw the same masks."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jdrop.nnx
from tests.support import DATA, KEY, assert_close, assert_same, reference, released

pytestmark = pytest.mark.usefixtures("standard_promotion")
SAVED = serialization.msgpack_restore((DATA / "released/checkpoint.msgpack").read_bytes())


def layout(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)


def test_an_nnx_checkpoint_continues():
    model = nnx.eval_shape(lambda: released.nnx_model(seed=2))
    state = nnx.state(model)

    def restore(abstract, saved):
        is_key = jnp.issubdtype(abstract.dtype, jax.dtypes.prng_key)
        value = jax.random.wrap_key_data(saved) if is_key else jnp.asarray(saved)
        assert layout(value) == layout(abstract)
        return value

    nnx.replace_by_pure_dict(state, jax.tree.map(restore, nnx.to_pure_dict(state), SAVED["nnx"]))
    nnx.update(model, state)
    jax.tree.map(assert_close, released.nnx_step(model), SAVED["next"]["nnx"])


def test_a_linen_checkpoint_continues():
    assert layout(jax.eval_shape(released.LinenModel().init, KEY)) == layout(SAVED["linen"])
    jax.tree.map(assert_close, released.linen_step(SAVED["linen"]), SAVED["next"]["linen"])


def test_pickled_masks_and_rates_open():
    objects = pickle.loads((DATA / "released/objects.pickle").read_bytes())
    assert [mask.shape for mask in objects["masks"]] == [(), (2, 40), (1100, 3)]
    for mask in objects["masks"]:
        assert_same(mask.unpack(), reference.mask([0, 7], mask.shape, 0.3))
    assert type(objects["rate"]) is jdrop.nnx.DropoutRate
    _, keep = jdrop.nnx.Dropout(objects["rate"])(np.ones((2, 40), "f"), rngs=KEY, return_mask=True)
    assert_same(keep, objects["masks"][1].unpack())
