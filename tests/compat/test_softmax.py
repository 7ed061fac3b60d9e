"""MXNet's SoftmaxOutput against recordings of the real one."""

import itertools
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jdrop.compat import mxnet
from tests.support import DATA, lower_for_accelerators, make_mesh, place
from tests.support.softmax import LABELS, ROWS, W, X, close

RECORDED = json.loads((DATA / "softmax_output_mxnet.json").read_text())


def cases(*quirks):
    chosen = [case for case in RECORDED["cases"] if case["quirks"] == list(quirks)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def load(case, *names):
    return [np.array(case[name], case["dtype"]) for name in names]


def matches(actual, case, name):
    assert actual.dtype == case["dtype"]
    assert_allclose(actual, load(case, name)[0], **RECORDED["tolerance"][case["dtype"]])


def both_passes(data, label, cotangent, **options):
    probs, pullback = jax.vjp(lambda x: mxnet.softmax_output(x, label, **options), data)
    return probs, pullback(cotangent)[0]


@cases()
def test_recorded(case):
    options = dict(case["params"])
    with jax.enable_x64(case["dtype"] == "float64"):
        if not case["is_train"]:
            matches(mxnet.softmax_output(*load(case, "data", "label"), **options), case, "output")
            return
        out_grad = options.pop("out_grad")

        @jax.jit
        def run(data, label, cotangent):
            of_loss = jax.grad(mxnet.softmax_loss)(data, label, **options)
            layer = both_passes(data, label, cotangent, out_grad=out_grad, **options)
            return *layer, of_loss * cotangent if out_grad else of_loss

        outputs = run(*load(case, "data", "label", "cotangent"))
        for actual, name in zip(outputs, ["output", "grad", "grad"], strict=True):
            matches(actual, case, name)


@cases("out_grad_uses_output")
def test_out_grad_uses_the_cotangent(case):
    data, label, output, cotangent, grad = load(
        case, "data", "label", "output", "cotangent", "grad"
    )
    close(both_passes(data, label, cotangent, **case["params"])[1], grad / output * cotangent)


@cases("surplus_labels")
def test_surplus_labels_have_no_gradient(case):
    data, label = load(case, "data", "label")
    with pytest.raises(ValueError, match=r"label has shape.*preserve_shape=True"):
        both_passes(data.astype(np.float32), label, data.astype(np.float32), **case["params"])


@cases("mkldnn_last_axis")
def test_preserve_shape_gives_the_mkldnn_softmax(case):
    matches(mxnet.softmax_output(*load(case, "data"), preserve_shape=True), case, "output")


def test_flattened_data_takes_one_label_a_row():
    flat = X.reshape(3, 20)
    probs = np.exp(flat) / np.exp(flat).sum(1, keepdims=True)
    grad = both_passes(X, np.array([19, 0, 7]), W)[1]
    close(grad.reshape(3, 20), probs - np.eye(20)[[19, 0, 7]])


@pytest.mark.parametrize("multi_output", [False, True])
def test_option_combinations_against_a_loop(multi_output):
    axis, alpha = (1, 0) if multi_output else (2, 0.3)
    x = np.moveaxis(X, axis, -1).astype(np.float64)
    classes = x.shape[-1]
    label = np.resize([0, 2, 7, 2, 1, -1, 3], x.shape[:-1])
    t = np.full(x.shape, alpha / (classes - 1))
    for row in np.ndindex(label.shape):
        if 0 <= label[row] < classes:
            t[row][label[row]] = 1 - alpha
    totals = np.exp(x).sum(-1)
    divisors = {"null": 4 if multi_output else 1, "batch": label.size, "valid": (label != 2).sum()}
    for use_ignore, normalization in itertools.product([False, True], divisors):
        weight = 1.5 * ((label != 2) | (not use_ignore)) / divisors[normalization]
        grad = np.moveaxis((np.exp(x) / totals[..., None] - t) * weight[..., None], -1, axis)
        options = {
            "grad_scale": 1.5,
            "ignore_label": 2,
            "use_ignore": use_ignore,
            "multi_output": multi_output,
            "preserve_shape": True,
            "normalization": normalization,
            "smooth_alpha": 0.3,
        }
        close(both_passes(X, label, W, **options)[1], grad)
        loss = (weight * (np.log(totals) - (t * x).sum(-1))).sum()
        close(mxnet.softmax_loss(X, label, **options), loss)


def test_only_the_loss_obeys_a_weight():
    def grad(layer, weight):
        return jax.grad(lambda x: weight * layer(x, LABELS).sum())(ROWS)

    close(grad(mxnet.softmax_output, 3.0), grad(mxnet.softmax_loss, 1.0))
    close(grad(mxnet.softmax_loss, 3.0), 3 * grad(mxnet.softmax_loss, 1.0))


def test_an_output_that_is_only_logged_adds_no_gradient():
    grad, _ = jax.grad(lambda x: (x.sum(), mxnet.softmax_output(x, LABELS)), has_aux=True)(ROWS)
    assert_array_equal(grad, 1)


@pytest.mark.parametrize("layer", [mxnet.softmax_loss, mxnet.softmax_output])
def test_labels_get_no_gradient(layer):
    assert_array_equal(jax.grad(lambda label: layer(ROWS, label).sum())(W[0]), 0)


def test_a_nan_label_matches_no_class():
    probs, grad = both_passes(ROWS, np.full(5, np.nan, np.float32), W[0])
    close(grad, probs)


def test_one_class_with_smoothing():
    grad = both_passes(ROWS[:, :1], np.zeros(5), ROWS[:, :1], smooth_alpha=0.25)[1]
    assert_array_equal(grad, 0.25)


def test_half_precision_subtracts_the_label_before_rounding():
    x = jax.numpy.array([[8, 0]], jax.numpy.bfloat16)
    probs, grad = both_passes(x, [0], x)
    assert probs[0, 0] == 1
    assert_array_equal(grad, (np.array([[-1, 1]]) / (1 + np.exp(8))).astype(x.dtype))


def test_forward_mode():
    grad = both_passes(ROWS, LABELS, W[0])[1]

    def tangent(layer, **options):
        return jax.jvp(lambda x: layer(x, LABELS, forward_mode=True, **options), [ROWS], [W[0]])[1]

    close(tangent(mxnet.softmax_output, out_grad=True), grad * W[0])
    close(tangent(mxnet.softmax_loss), (grad * W[0]).sum())


@pytest.mark.parametrize("transform", ["vmap", "pmap", "shard_map"])
def test_each_mapped_batch_is_normalized_alone(transform):
    def grad(x, label, scale):
        return both_passes(x, label, x, grad_scale=scale, normalization="valid")[1]

    args = X[:2], np.array([LABELS, LABELS - 1]), np.array([1, 2], np.float32)
    expected = np.stack([grad(*one) for one in zip(*args, strict=True)])
    if transform == "vmap":
        mapped = jax.vmap(grad)
    elif transform == "pmap":
        mapped = jax.pmap(grad, devices=jax.devices("cpu")[:2])
    else:
        mesh, spec = make_mesh(), jax.P("model")
        mapped = jax.jit(jax.shard_map(jax.vmap(grad), mesh=mesh, in_specs=spec, out_specs=spec))
        args = [place(arg, mesh, "model") for arg in args]
    close(mapped(*args), expected)


@pytest.mark.parametrize(
    ("error", "message", "args", "options"),
    [
        (ValueError, r"label must have shape \(5,\)", (ROWS, LABELS[:4]), {}),
        (ValueError, r"\(3, 4\) or \(3, 1, 4\)", (X, X[:, :, 0]), {"multi_output": True}),
        (ValueError, "data needs at least 2 axes", (ROWS[0],), {"multi_output": True}),
        (ValueError, "normalization must be one of", (ROWS,), {"normalization": "mean"}),
        (ValueError, "smooth_alpha must be from", (ROWS,), {"smooth_alpha": 2}),
        (ValueError, "ignore_label must be", (ROWS,), {"ignore_label": np.nan}),
        (TypeError, "grad_scale must be one", (ROWS,), {"grad_scale": LABELS}),
        (TypeError, "use_ignore must be", (ROWS,), {"use_ignore": "False"}),
        (TypeError, "data must be real", (LABELS,), {}),
        (ValueError, "needs out_grad=True", (ROWS, LABELS), {"forward_mode": True}),
    ],
)
def test_bad_arguments(error, message, args, options):
    with pytest.raises(error, match=message):
        mxnet.softmax_output(*args, **options)


def test_the_gradient_needs_a_label():
    with pytest.raises(ValueError, match="label is None"):
        both_passes(ROWS, None, ROWS)


@pytest.mark.parametrize("layer", [mxnet.softmax_loss, mxnet.softmax_output])
def test_compiles_once_and_lowers_for_accelerators(layer):
    layer(ROWS, LABELS, grad_scale=2)
    with jax.no_tracing():
        layer(W[0], LABELS, grad_scale=3)
    lower_for_accelerators(jax.value_and_grad(lambda x: layer(x, LABELS).sum()), ROWS)
