"""DropConnect over trees of parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdrop
from tests.support import KEY, assert_same, both_modes, make_mesh, mesh_kinds, normal, place

W = normal(32, 64)
PARAMS = {"a": {"kernel": W, "bias": W[0]}, "b": [W], "steps": np.ones((2, 2), "int32")}


def masks_of(*args, **kwargs):
    return jdrop.drop_connect(*args, **kwargs)[1]


def test_matrices_are_dropped_independently_and_the_rest_is_left():
    dropped, masks = jdrop.drop_connect(KEY, PARAMS | {"name": "text"}, 0.75)
    a, b = np.asarray(masks["a"]["kernel"]), np.asarray(masks["b"][0])
    assert_same([dropped["a"]["kernel"], dropped["b"]], [np.where(m, 4 * W, 0) for m in (a, b)])
    assert abs(a.mean() - 1 / 4) < 0.04 and abs((a & b).mean() - 1 / 16) < 0.02
    assert dropped["a"]["bias"] is PARAMS["a"]["bias"] and dropped["steps"] is PARAMS["steps"]
    assert (
        dropped["name"] == "text" and masks["a"]["bias"] is masks["steps"] is masks["name"] is None
    )


def test_a_mask_depends_on_the_key_and_the_path_alone():
    mask = masks_of(KEY, PARAMS, 0.5)["b"][0]
    assert_same(masks_of(KEY, {"b": [W]}, 0.5), mask)
    assert_same(jax.jit(masks_of)(jax.random.key_data(KEY), {"b": [W]}, 0.5), mask)
    assert (masks_of(jax.random.key(8), {"b": [W]}, 0.5)["b"][0] != mask).any()
    assert (masks_of(KEY, {"b/0": W}, 0.5)["b/0"] != mask).any()


def test_select_sees_the_paths_of_floating_point_arrays():
    seen = []
    masks = masks_of(KEY, PARAMS, 0.5, select=lambda path, _: seen.append(path) or "bias" in path)
    assert seen == ["a/bias", "a/kernel", "b/0"]
    assert [mask.shape for mask in jax.tree.leaves(masks)] == [(64,)]


@both_modes
def test_gradient_of_an_nnx_model_follows_the_masks(forward_mode):
    def loss(model):
        model, masks = jdrop.drop_connect(KEY, model, 0.5, forward_mode=forward_mode)
        return model(jnp.ones(8)).sum(), masks.kernel[...]

    gradient, mask = jax.grad(loss, has_aux=True)(nnx.Linear(8, 40, rngs=nnx.Rngs(0)))
    assert_same(gradient.kernel[...], np.where(mask, 2, 0).astype("float32"))
    assert_same(gradient.bias[...], np.ones(40, "float32"))


def test_turned_off():
    traced = jax.jit(lambda off: jdrop.drop_connect(KEY, PARAMS, 0.5, deterministic=off))
    for dropped, masks in (
        jdrop.drop_connect(None, PARAMS, 0.5, deterministic=True),
        jdrop.drop_connect(None, PARAMS, 0),
        traced(True),
    ):
        assert_same([dropped, masks], [PARAMS, np.ones(W.shape, bool), np.ones(W.shape, bool)])


@mesh_kinds
def test_sharding_changes_no_mask(kind):
    with jax.set_mesh(mesh := make_mesh(kind)):
        got = jax.jit(jdrop.drop_connect)(KEY, {"w": place(W, mesh, "data", "model")}, 0.5)
    assert_same(got, jdrop.drop_connect(KEY, {"w": W}, 0.5))


def test_copies_are_dropped_alike_unless_an_axis_is_named():
    def masks(axis_name):
        def one(_):
            return masks_of(KEY, W, 0.5, axis_name=axis_name)

        return jax.vmap(one, axis_name="copy")(np.arange(2))

    assert_same(*masks(None))
    assert np.not_equal(*masks("copy")).any()


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ((None, PARAMS, 0.5), {}, "key is None"),
        ((PARAMS, KEY, 0.5), {}, "key must be a PRNG key"),
        ((KEY, PARAMS, 10), {}, "rate must be from 0 to 1"),
        ((KEY, {"bias": W[0]}, 0.5), {}, "select takes none"),
        ((KEY, PARAMS, 0.5), {"select": "kernel"}, "select must be a function"),
    ],
)
def test_bad_arguments(args, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jdrop.drop_connect(*args, **kwargs)
