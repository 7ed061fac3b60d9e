"""The loops chosen for a lone CPU give the values of the usual ones, which other tests check."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdrop
from jdrop._core import meshes
from jdrop.compat import ascend, mxnet
from tests.support import KEY, lower_for_accelerators, place


def dropped(x, **options):
    return jdrop.dropout(KEY, x, 0.3, **options)[0]


def through_bytes(x):
    return ascend.do_mask(x, ascend.gen_mask(KEY, x.shape, 0.7), 0.7)


def softmax(x, **options):
    labels = np.arange(x[:, 0].size).reshape(x[:, 0].shape) % (x.shape[1] + 1) - 1
    options |= {"axis": 1, "ignore_label": -1, "reduction": "none"}
    probs, losses = jdrop.softmax_output(x, labels, **options)
    return probs + losses[:, None] / 100


def mxnet_layer(x):
    labels = np.arange(len(x)) % 30 - 5  # Some are out of range at each end.
    return mxnet.softmax_output(x, labels, smooth_alpha=0.1, use_ignore=True, out_grad=True)


CASES = {
    "ragged row": (dropped, (270001,), "float32"),
    "ragged column": (dropped, (270001, 1), "float32"),
    "short half-precision rows": (dropped, (60, 90, 7, 7), "bfloat16"),
    "broadcast": (lambda x: dropped(x, broadcast_dims=[1]), (40, 700, 10), "float32"),
    "gaussian": (lambda x: jdrop.gaussian_dropout(KEY, x, 0.3)[0], (70, 61), "float32"),
    "bytes from short rows": (through_bytes, (700, 49), "float32"),
    "bytes from long rows": (through_bytes, (7, 9, 1001), "float32"),
    "few classes": (softmax, (2, 19, 40, 30), "float32"),
    "last-axis classes": (softmax, (2100, 19), "float32"),
    "smoothed classes": (lambda x: softmax(x, smoothing=0.1), (2100, 19), "float32"),
    "MXNet's classes": (mxnet_layer, (2100, 19), "float32"),
    "many classes": (lambda x: softmax(x, forward_mode=True), (2, 53, 400), "float32"),
}


@pytest.mark.parametrize("name", CASES)
def test_same_values_and_gradients(name, monkeypatch):
    function, shape, dtype = CASES[name]
    x = jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)

    def both_passes(x):
        y, pull_back = jax.vjp(function, x)
        return y, *pull_back(x)

    results = []
    for sharded in (True, False):
        monkeypatch.setattr(meshes, "may_be_sharded", lambda sharded=sharded: sharded)
        jax.clear_caches()
        results.append(np.float32(jax.jit(both_passes)(x)))
    lower_for_accelerators(both_passes, x)
    mesh = jax.make_mesh((1, 1), ("a", "b"), devices=jax.devices("cpu")[:1])
    on_mesh = place(x, mesh, *"ab"[: x.ndim])
    assert jax.eval_shape(both_passes, on_mesh)[1].shape == shape
    jax.clear_caches()
    if "classes" in name or name == "gaussian":  # Their sums and products round in another order.
        np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_array_equal(*results)


def test_gaussian_cipher_has_one_kernel_with_a_loop_of_four(monkeypatch):
    monkeypatch.setattr(meshes, "may_be_sharded", lambda: False)
    x = jax.device_put(np.ones((17, 256), np.float32), jax.devices("cpu")[0])
    text = jax.jit(lambda key, x: jdrop.gaussian_dropout(key, x, 0.1)[0]).lower(KEY, x).compile()
    rotations = re.findall(r"u32\[(\d[\d,]*)\]\S* shift-left\(", text.as_text())
    assert 0 < len(rotations) <= 24
    assert re.search(r"u32\[17,64,4\]\S* fusion\(", text.as_text())
