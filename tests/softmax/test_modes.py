"""Every loss under JAX's debugging and checking modes, and exported with a symbolic batch."""

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jdrop
from jdrop.compat import mxnet
from tests.support.softmax import all_close, problem

OPTIONS = {"smoothing": 0.1, "z_loss": 0.01, "class_weights": np.arange(8)}
MXNET = {"smooth_alpha": 0.1, "use_ignore": True, "normalization": "batch"}
KERNEL = np.eye(8, dtype=np.float32)


def output(x, labels, **options):
    probs, loss = jdrop.softmax_output(x, labels, **options)
    return loss.sum() + (probs**2).sum()


def linear(x, labels, **options):
    return jdrop.linear_softmax_loss(x, KERNEL, labels, ignore_label=-1, **options).sum()


LOSSES = {
    "output": lambda x, labels: output(x, labels, ignore_label=-1, **OPTIONS),
    "output, no option": lambda x, labels: output(x, abs(labels)),
    "output, forward": lambda x, labels: output(x, labels, ignore_label=-1, forward_mode=True),
    "output, dense": lambda x, labels: output(x, jax.nn.one_hot(labels, 8), **OPTIONS),
    "output, axis 0": lambda x, labels: output(x.T, labels, axis=0, ignore_label=-1),
    "linear": lambda x, labels: linear(x, labels, soft_cap=3, **OPTIONS),
    "linear, rows": lambda x, labels: linear(x, labels, reduction="none"),
    "mxnet loss": lambda x, labels: mxnet.softmax_loss(x, labels.astype("float32"), **MXNET),
    "mxnet layer": lambda x, labels: mxnet.softmax_output(x, labels, **MXNET).sum(),
}
every_loss = pytest.mark.parametrize(
    "step", [jax.value_and_grad(loss) for loss in LOSSES.values()], ids=list(LOSSES)
)


def batch(rows):
    inputs, _, labels, _ = problem((rows,), width=8)
    return inputs, labels


@every_loss
def test_no_false_nan_or_infinity(step):
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        actual = step(*batch(5))
    all_close(actual, jax.jit(step)(*batch(5)))


@pytest.mark.parametrize("name", LOSSES)
def test_checkify_finds_nothing(name):
    step, args = jax.value_and_grad(LOSSES[name]), batch(4200)  # Enough for the CPU's own loops.
    # JAX's index checks crash on the ordinary gradient of take_along_axis, as Optax's loss shows.
    kinds = checkify.float_checks if name == "output, forward" else checkify.all_checks
    error, actual = jax.jit(checkify.checkify(step, kinds))(*args)
    assert error.get() is None
    all_close(actual, jax.jit(step)(*args))


@every_loss
def test_exports_with_a_symbolic_batch(step, small_chunks):
    shapes = jax.export.symbolic_args_specs(batch(5), ("b, _", "b"))
    exported = jax.export.export(jax.jit(step))(*shapes)
    for rows in (5, 37):
        all_close(exported.call(*batch(rows)), jax.jit(step)(*batch(rows)))


def test_exports_with_a_symbolic_batch_and_image():
    def losses(x, labels):
        ours = jdrop.softmax_output(x, labels, axis=1, smoothing=0.1)
        return ours, mxnet.softmax_loss(x, labels, multi_output=True)

    x, _, labels, _ = problem((2, 8), width=8)
    shapes = jax.export.symbolic_args_specs((x, labels), ("b, _, w", "b, w"))
    exported = jax.export.export(jax.jit(losses))(*shapes)
    all_close(exported.call(x, abs(labels)), losses(x, abs(labels)))


@pytest.mark.parametrize("loss", [output, linear])
def test_a_stray_label_is_still_reported(loss):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        loss(KERNEL, np.arange(8) + 1)
