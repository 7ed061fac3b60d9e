"""The NNX and Linen modules beside Flax's own linear layers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jdrop.linen
import jdrop.nnx
from tests.support import KEY, allow_promotion, assert_same, make_mesh, place
from tests.support.softmax import all_close, close, problem, reference

INPUTS, _, LABELS, _ = problem((4, 5))
LOSS = {"ignore_label": -1, "smoothing": 0.1, "z_loss": 0.01, "class_weights": [1, 2] * 4}
LINEAR = [{"bias_init": jax.nn.initializers.normal(1)}, {"use_bias": False}]


def capped_loss(logits):
    return reference(2 * jnp.tanh(logits / 2), LABELS, **LOSS)[1]


@pytest.mark.parametrize("linear", LINEAR)
def test_nnx_has_linears_parameters_and_gradients(linear):
    ours = jdrop.nnx.LinearSoftmaxLoss(6, 8, soft_cap=2, rngs=nnx.Rngs(0), **linear, **LOSS)
    flaxs = nnx.Linear(6, 8, rngs=nnx.Rngs(0), **linear)
    assert list(nnx.state(ours, nnx.Param)) == list(nnx.state(flaxs))
    assert_same(nnx.state(ours, nnx.Param), nnx.state(flaxs))
    actual = nnx.jit(nnx.value_and_grad(lambda head: head(INPUTS, LABELS)))(ours)
    all_close(actual, nnx.jit(nnx.value_and_grad(lambda head: capped_loss(head(INPUTS))))(flaxs))
    all_close(ours.logits(INPUTS), 2 * jnp.tanh(flaxs(INPUTS) / 2))


@pytest.mark.parametrize("linear", LINEAR)
def test_linen_has_denses_parameters_and_gradients(linear):
    ours, flaxs = (
        jdrop.linen.LinearSoftmaxLoss(8, soft_cap=2, **linear, **LOSS),
        nn.Dense(8, **linear),
    )
    params = flaxs.init(KEY, INPUTS)
    jax.tree.map(assert_same, ours.init(KEY, INPUTS, LABELS), params)
    actual = jax.jit(jax.value_and_grad(ours.apply))(params, INPUTS, LABELS)
    all_close(
        actual, jax.jit(jax.value_and_grad(lambda p: capped_loss(flaxs.apply(p, INPUTS))))(params)
    )
    logits = ours.apply(params, INPUTS, method="logits")
    all_close(logits, 2 * jnp.tanh(flaxs.apply(params, INPUTS) / 2))


def test_one_linen_head_gives_a_loss_and_logits_in_one_call():
    def both(head):
        return head(INPUTS, abs(LABELS)), head.logits(INPUTS)

    (loss, logits), _ = jdrop.linen.LinearSoftmaxLoss(8).init_with_output(KEY, method=both)
    close(loss, reference(logits, abs(LABELS))[1])


def test_dtype_rounds_the_operands_and_keeps_the_parameters():
    head = jdrop.nnx.LinearSoftmaxLoss(6, 8, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    loss, grads = nnx.value_and_grad(lambda head: head(INPUTS, abs(LABELS)))(head)
    inputs, kernel = (np.float32(x.astype(jnp.bfloat16)) for x in (INPUTS, head.kernel[...]))
    close(loss, reference(inputs @ kernel, abs(LABELS))[1])
    assert grads["kernel"][...].dtype == np.float32


def test_a_sharded_nnx_kernel():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    mesh = make_mesh()
    with jax.set_mesh(mesh), allow_promotion():
        head = jdrop.nnx.LinearSoftmaxLoss(6, 8, kernel_init=init, rngs=nnx.Rngs(0), **LOSS)
        inputs = place(INPUTS, mesh, "data")
        loss, logits = head(inputs, LABELS), head.logits(inputs)
    assert logits.sharding.spec == jax.P("data", None, "model")
    close(loss, reference(np.asarray(logits), LABELS, **LOSS)[1])


def test_softmax_output_passes_z_loss_and_class_weights():
    logits = problem((4, 5), width=8)[0]
    expected = reference(logits, LABELS, **LOSS)
    close(nnx.jit(lambda head: head(logits, LABELS))(jdrop.nnx.SoftmaxOutput(**LOSS)), expected)
    close(jdrop.linen.SoftmaxOutput(**LOSS).apply({}, logits, LABELS), expected)


def test_a_softmax_output_pickled_without_the_newer_options_works():
    head = jdrop.nnx.SoftmaxOutput(ignore_label=-1)
    del vars(head)["z_loss"], vars(head)["class_weights"]
    logits = problem((4, 5), width=8)[0]
    close(
        pickle.loads(pickle.dumps(head))(logits, LABELS), reference(logits, LABELS, ignore_label=-1)
    )


@pytest.mark.parametrize(
    "make",
    [
        jdrop.nnx.SoftmaxOutput,
        jdrop.linen.SoftmaxOutput,
        lambda **options: jdrop.nnx.LinearSoftmaxLoss(6, 8, rngs=nnx.Rngs(0), **options),
        lambda **options: jdrop.linen.LinearSoftmaxLoss(8, **options),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "avg"},
        {"smoothing": 2},
        {"z_loss": -1},
        {"ignore_label": 0.5},
        {"axis_name": "i", "reduction": "none"},
    ],
)
def test_a_bad_option_is_refused_when_the_module_is_made(make, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make(**options)
