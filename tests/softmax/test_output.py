"""softmax_output against the textbook formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from jdrop import softmax_output
from tests.support import both_modes, lower_for_accelerators
from tests.support.softmax import LABELS, ROWS, SOFT, W, X, close, reference

WEIGHTED = {"z_loss": 0.1, "class_weights": [2, 0, 1, 0.5, 1]}


def loss_and_grad(x, labels, **options):
    return jax.value_and_grad(lambda x: softmax_output(x, labels, **options)[1])(x)


@both_modes
@pytest.mark.parametrize(
    ("dense", "options"),
    [
        (False, {}),
        (False, {"axis": 1, "ignore_label": 2, "smoothing": 0.2}),
        (False, {"axis": 0, "ignore_label": 0, "reduction": "none"}),
        (False, {"axis": -2, "smoothing": 1.0, "reduction": "sum"}),
        (False, {"axis": 1, "ignore_label": 2, "smoothing": 0.2, "z_loss": 0.1}),
        (False, {"axis": 1, "ignore_label": 2, "smoothing": 0.2, **WEIGHTED}),
        (False, {"axis": 1, "reduction": "none", **WEIGHTED}),
        (True, {"axis": 1, "smoothing": 0.2, **WEIGHTED}),
        (True, {}),
        (True, {"axis": 1, "smoothing": 0.3, "reduction": "none"}),
    ],
)
def test_both_outputs_and_their_derivatives(dense, options, forward_mode):
    labels = SOFT if dense else W.argmax(options.get("axis", -1))

    def run(function):
        def mixed(x, labels):
            probs, loss = function(x, labels)
            return (probs * W).sum() + jnp.sin(loss).sum(), (probs, loss)

        return jax.jit(jax.grad(mixed, (0, 1) if dense else 0, has_aux=True))(X, labels)

    close(
        run(lambda x, labels: softmax_output(x, labels, forward_mode=forward_mode, **options)),
        run(lambda x, labels: reference(x, labels, **options)),
    )


@pytest.mark.parametrize("labels", [None, LABELS, SOFT[0]], ids=["none", "index", "dense"])
def test_hessian(labels):
    def scalar(probs, loss):
        return (probs * W[0]).sum() + (0 if labels is None else loss**2 / 8)

    actual = jax.jit(jax.hessian(lambda x: scalar(*softmax_output(x, labels))))(ROWS)
    known = LABELS if labels is None else labels
    close(actual, jax.jit(jax.hessian(lambda x: scalar(*reference(x, known))))(ROWS))


def test_jvp_needs_forward_mode():
    def jvp(function, **options):
        return jax.jit(lambda: jax.jvp(lambda x: function(x, LABELS, **options), [ROWS], [W[0]]))()

    close(jvp(softmax_output, forward_mode=True), jvp(reference))
    with pytest.raises(TypeError, match="custom_vjp"):
        jvp(softmax_output)


def test_without_labels():
    probs, loss = softmax_output(ROWS, axis=0)
    assert loss is None
    close(probs, np.exp(ROWS) / np.exp(ROWS).sum(0))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    arrays(np.int16, (5, 4), elements=st.integers(-60, 60)),
    st.sampled_from([0, -1e4, 2**23, -(2**23)]),
    st.sampled_from([0.0, 0.25]),
)
def test_an_offset_changes_nothing(steps, offset, smoothing):
    x = steps.astype(np.float32)
    expected = loss_and_grad(x, LABELS, smoothing=smoothing)
    close(loss_and_grad(x + np.float32(offset), LABELS, smoothing=smoothing), expected)


@both_modes
@pytest.mark.parametrize("dense", [False, True])
def test_huge_and_masked_logits(dense, forward_mode):
    x = np.array([[3e38, 3e38, -3e38], [0, -np.inf, 0], [-1e30, -1e30, -np.inf]], np.float32)
    labels = np.array([0, 2, 1])
    one_hot = np.eye(3, dtype=np.float32)[labels]
    labels = one_hot if dense else labels
    loss, grad = loss_and_grad(x, labels, reduction="sum", forward_mode=forward_mode)
    close(loss, 3 * np.log(2))
    assert_array_equal(grad, np.array([[1, 1, 0], [1, 0, 1], [1, 1, 0]]) / 2 - one_hot)


def test_smoothing_may_be_traced():
    x = np.array([[0, 0, -np.inf]], np.float32)
    loss = jax.jit(lambda x, share: softmax_output(x, [0], smoothing=share)[1])
    close(loss(x, 0.0), np.log(2))
    assert loss(x, 0.1) == np.inf
    close(loss(ROWS[:1, :3], 0.1), reference(ROWS[:1, :3], np.array([0]), smoothing=0.1)[1])
    assert np.isnan(loss(ROWS[:1, :3], 1.5))


@both_modes
def test_ignored_rows_may_hold_anything(forward_mode):
    x = np.array([[0, 0], [np.nan, 1], [-np.inf, -np.inf]], np.float32)
    options = {"ignore_label": -1, "forward_mode": forward_mode}
    loss, grad = loss_and_grad(x, np.array([1, -1, -1]), **options)
    close(loss, np.log(2))
    assert_array_equal(grad, [[0.5, -0.5], [0, 0], [0, 0]])
    loss, grad = loss_and_grad(x, np.full(3, -1), **options)
    assert loss == 0
    assert_array_equal(grad, 0)


@both_modes
def test_a_label_out_of_range_gives_nan_in_its_row(forward_mode):
    labels = np.array([0, 4, -1, 9, 3])
    options = {"ignore_label": 9, "forward_mode": forward_mode}
    stray = [False, True, True, False, False]
    losses = softmax_output(ROWS, labels, reduction="none", **options)[1]
    assert_array_equal(np.isnan(losses), stray)
    loss, grad = loss_and_grad(ROWS, labels, **options)
    assert np.isnan(loss)
    assert_array_equal(np.isnan(grad).all(1), stray)


def test_a_mean_over_no_weight_is_zero():
    loss, grad = loss_and_grad(ROWS, LABELS * 0, class_weights=[0, 1, 1, 1], smoothing=0.1)
    assert loss == 0
    assert_array_equal(grad, 0)


def test_narrow_labels_do_not_wrap():
    x = np.zeros((2, 300), np.float32)
    x[:, 255] = 1
    labels = np.array([255, 0], np.uint8)
    expected = reference(x, labels.astype(int))[1]
    close(softmax_output(x, labels, ignore_label=-1)[1], expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_accumulates_in_float32(dtype):
    x = jnp.zeros((2, 70_000), dtype)  # The sum is past float16's range.
    loss, grad = loss_and_grad(x, np.array([0, 1]))
    assert (loss.dtype, grad.dtype, softmax_output(x)[0].dtype) == (np.float32, dtype, dtype)
    close(loss, np.log(70_000))
    assert grad[0, 1] == dtype(0.5 / 70_000)


def test_float64(x64):
    x = ROWS.astype(np.float64)
    actual = loss_and_grad(x, LABELS.astype(np.int64), smoothing=0.1)
    expected = jax.jit(jax.value_and_grad(lambda x: reference(x, LABELS, smoothing=0.1)[1]))(x)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-13), actual, expected)
    assert softmax_output(ROWS, LABELS, smoothing=0.1, ignore_label=0)[1].dtype == np.float32


def test_one_row_and_no_rows():
    close(softmax_output([0.0, 0.0], 1)[1], np.log(2))
    loss, grad = loss_and_grad(np.zeros((0, 4), np.float32), np.zeros(0, int))
    assert (loss, grad.shape) == (0, (0, 4))


@pytest.mark.parametrize(
    ("error", "message", "args", "options"),
    [
        (TypeError, "logits must be real", (LABELS, LABELS), {}),
        (ValueError, r"labels must have shape \(5,\).*\(5, 4\)", (ROWS, LABELS[:, None]), {}),
        (TypeError, "labels.*must be integers", (ROWS, LABELS * 1.0), {}),
        (ValueError, "axis names axis 2", (ROWS,), {"axis": 2}),
        (ValueError, "logits need a class", (ROWS[:, :0],), {}),
        (ValueError, "reduction must be one of", (ROWS, LABELS), {"reduction": "avg"}),
        (ValueError, "smoothing must be from 0 to 1", (ROWS, LABELS), {"smoothing": 10}),
        (TypeError, "ignore_label", (ROWS, LABELS), {"ignore_label": 0.5}),
        (ValueError, "axis_name names 'i'", (ROWS, LABELS), {"axis_name": "i"}),
        (ValueError, "ignore_label cannot apply", (ROWS, SOFT[0]), {"ignore_label": 0}),
        (ValueError, "ignore_label cannot apply", (ROWS,), {"ignore_label": 0}),
        (ValueError, "smoothing cannot apply", (ROWS,), {"smoothing": 0.1}),
        (ValueError, "z_loss cannot apply", (ROWS,), {"z_loss": 0.1}),
        (ValueError, "class_weights cannot apply", (ROWS,), {"class_weights": ROWS[0]}),
        (ValueError, r"class_weights must have shape \(4,\)", (ROWS, LABELS), WEIGHTED),
        (TypeError, "z_loss must be one real number", (ROWS, LABELS), {"z_loss": ROWS}),
        (ValueError, "reduction cannot apply", (ROWS,), {"reduction": "sum"}),
    ],
)
def test_bad_arguments(error, message, args, options):
    with pytest.raises(error, match=message):
        softmax_output(*args, **options)


def test_the_backward_pass_saves_the_logits_and_rows_only():
    x = jnp.zeros((8, 64))
    _, pullback = jax.vjp(lambda x: softmax_output(x, np.arange(8), smoothing=0.1), x)
    assert sum(leaf.size >= x.size for leaf in jax.tree.leaves(pullback)) == 1


@pytest.mark.parametrize("shape", [(64, 4096), (2, 64, 64, 64)])
def test_the_cpu_program_holds_nothing_full_size_but_the_gradient(shape):
    with jax.default_device(jax.devices("cpu")[0]):
        x, labels = jnp.zeros(shape), jnp.zeros(shape[:1] + shape[2:], int)
        compiled = jax.jit(lambda *a: loss_and_grad(*a, axis=1)).lower(x, labels).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 8


def test_a_repeated_eager_call_compiles_nothing():
    softmax_output(ROWS, LABELS, smoothing=0.1)
    with jax.no_tracing():
        softmax_output(W[0], LABELS[::-1], smoothing=0.2)


@pytest.mark.parametrize("labels", [LABELS, SOFT[0]], ids=["index", "dense"])
def test_lowers_for_accelerators(labels):
    def both_passes(x, labels):
        outputs, pullback = jax.vjp(lambda x: softmax_output(x, labels, smoothing=0.1), x)
        return outputs, pullback(outputs)

    lower_for_accelerators(both_passes, ROWS, labels)
