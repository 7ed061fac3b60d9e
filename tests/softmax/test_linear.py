"""linear_softmax_loss against a matrix product and the textbook loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jdrop import linear_softmax_loss
from tests.support import allow_promotion, both_modes, lower_for_accelerators, normal
from tests.support.softmax import all_close, close, problem, unfused, with_gradients

INPUTS, KERNEL, LABELS, BIAS = PROBLEM = problem((37,))
WEIGHTS = np.linspace(0, 2, 8, dtype=np.float32)
EVERYTHING = {"smoothing": 0.1, "z_loss": 0.05, "class_weights": WEIGHTS, "soft_cap": 3.0}

mean_and_none = pytest.mark.parametrize("reduction", ["mean", "none"])


@pytest.mark.parametrize("seed", range(18))
def test_random_shapes_and_options(seed, small_chunks):
    rng = np.random.default_rng(seed)
    batch = [(37,), (3, 16), (2, 3, 7), (17,), (5,), (2, 18)][rng.integers(6)]
    dense = seed % 2 == 1
    options = {name: value for name, value in EVERYTHING.items() if rng.uniform() < 0.6}
    options |= {"reduction": ["mean", "sum", "none"][seed % 3]}
    options |= {} if dense else {"ignore_label": -1}
    args = problem(batch, dense=dense, seed=seed)
    actual = with_gradients(linear_softmax_loss, forward_mode=seed >= 12, **options)(*args)
    all_close(actual, with_gradients(unfused, **options)(*args))
    inputs, kernel, labels, bias = args
    all_close(linear_softmax_loss(inputs, kernel, labels, bias=bias, **options), actual[1])


@mean_and_none
def test_chunks_of_the_real_size_with_the_cpus_loops(reduction):
    args = problem((3, 401), classes=100)
    options = {"ignore_label": -1, "smoothing": 0.1, "reduction": reduction}
    all_close(*(with_gradients(f, **options)(*args) for f in (linear_softmax_loss, unfused)))


@pytest.mark.parametrize("width", [48, 53, 64])
@mean_and_none
def test_a_kernel_wider_than_a_chunk_is_tall(width, reduction):
    """Its gradient is added in three slabs, in one because none divides it, and in four."""
    inputs, kernel = normal(19, width), normal(width, 600) / width**0.5
    args = inputs, kernel, np.arange(19) * 31, normal(600)
    all_close(
        *(with_gradients(f, reduction=reduction)(*args) for f in (linear_softmax_loss, unfused))
    )


@pytest.mark.parametrize("wanted", [0, 1])
@mean_and_none
def test_a_frozen_operand_costs_no_product(wanted, reduction):
    def grad(function):
        def loss(inputs, kernel):
            return function(inputs, kernel, LABELS, ignore_label=-1, reduction=reduction).sum()

        return jax.jit(jax.value_and_grad(loss, wanted))

    all_close(grad(linear_softmax_loss)(INPUTS, KERNEL), grad(unfused)(INPUTS, KERNEL))
    products = str(grad(linear_softmax_loss).trace(INPUTS, KERNEL).jaxpr).count("dot_general")
    assert products == {"mean": 2, "none": 3}[reduction]


def test_tied_embeddings(small_chunks):
    def grad(function):
        def loss(embedding):
            return function(embedding[LABELS[::-1]], embedding.T, LABELS, ignore_label=-1)

        return jax.jit(jax.value_and_grad(loss))(KERNEL.T)

    all_close(grad(linear_softmax_loss), grad(unfused))


@mean_and_none
def test_second_derivatives_and_forward_mode(reduction, small_chunks):
    def scalar(function, **options):
        options |= {"ignore_label": -1, "reduction": reduction, **EVERYTHING}
        return lambda args: (function(*args, LABELS, **options) ** 2).sum()

    def along(function):
        return jax.jit(lambda args: jax.jvp(function, [args], [args]))((INPUTS, KERNEL))

    all_close(along(jax.grad(scalar(linear_softmax_loss))), along(jax.grad(scalar(unfused))))
    all_close(along(scalar(linear_softmax_loss, forward_mode=True)), along(scalar(unfused)))


def test_under_vmap_remat_and_scan(small_chunks):
    def run(function):
        def loss(kernels):
            def one(kernel):
                return function(INPUTS, kernel, LABELS, ignore_label=-1)

            return jax.vmap(one)(kernels)[0] + 2 * jax.lax.map(jax.checkpoint(one), kernels)[1]

        return jax.jit(jax.value_and_grad(loss))(np.stack([KERNEL, KERNEL[::-1]]))

    all_close(run(linear_softmax_loss), run(unfused))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@mean_and_none
def test_half_precision_rounds_no_sum_between_chunks(dtype, reduction, small_chunks):
    inputs, kernel, labels, bias = problem((2000,))
    half = inputs.astype(dtype), kernel.astype(dtype), labels, bias.astype(dtype)
    wide = [x if x is labels else x.astype(np.float32) for x in half]
    options = {"ignore_label": -1, "reduction": reduction}
    grads, loss = with_gradients(linear_softmax_loss, **options)(*half)
    expected_grads, expected_loss = with_gradients(unfused, **options)(*wide)
    all_close(loss, expected_loss)
    for actual, expected in zip(grads, expected_grads, strict=True):
        assert actual.dtype == dtype
        bound = 2 * float(jnp.finfo(dtype).eps) * np.abs(expected).max()
        assert_allclose(np.float32(actual), expected, rtol=0, atol=bound)


def test_loss_scaling_saves_float16_gradients_from_underflow():
    def grad(function, dtype):
        def loss(kernel):
            return 2**15 * function(jnp.ones((1024, 1), dtype), kernel, np.zeros(1024, int))

        return jax.jit(jax.grad(loss))(jnp.zeros((1, 2**16), dtype))

    # Unscaled, each logit's gradient is 2 ** -26, which float16 rounds to 0.
    assert_array_equal(grad(linear_softmax_loss, np.float16)[0, 1:], 0.5)


def test_mixed_dtypes_are_promoted_and_each_gradient_has_its_own():
    args = INPUTS.astype(jnp.bfloat16), KERNEL, LABELS, BIAS
    actual, expected = (
        with_gradients(f, ignore_label=-1)(*args) for f in (linear_softmax_loss, unfused)
    )
    all_close((actual[0][1:], actual[1]), (expected[0][1:], expected[1]))
    assert actual[0][0].dtype == jnp.bfloat16


def test_float64(x64):
    args = np.float64(INPUTS), np.float64(KERNEL), np.int64(LABELS), np.float64(BIAS)
    actual, expected = (
        with_gradients(f, ignore_label=-1, z_loss=0.1)(*args)
        for f in (linear_softmax_loss, unfused)
    )
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-11), actual, expected)


@both_modes
@mean_and_none
def test_ignored_rows_may_hold_anything_and_a_bias_may_mask(reduction, forward_mode, small_chunks):
    labels = np.where(LABELS == 7, -1, LABELS)
    inputs = np.where(labels[:, None] == -1, np.float32(np.nan), INPUTS)
    bias = np.where(np.arange(8) == 7, np.float32(-np.inf), BIAS)
    options = {"ignore_label": -1, "reduction": reduction}
    run = with_gradients(linear_softmax_loss, forward_mode=forward_mode, **options)
    (of_inputs, of_kernel, of_bias), loss = run(inputs, KERNEL, labels, bias)
    expected = with_gradients(unfused, **options)(INPUTS, KERNEL[:, :7], labels, BIAS[:7])
    all_close(((of_inputs, of_kernel[:, :7], of_bias[:7]), loss), expected)
    assert_array_equal(of_kernel[:, 7], 0)


@mean_and_none
def test_a_label_out_of_range_gives_nan_in_its_row(reduction, small_chunks):
    labels = np.where(np.arange(37) == 12, 8, LABELS)

    def loss(inputs):
        return linear_softmax_loss(inputs, KERNEL, labels, ignore_label=-1, reduction=reduction)

    value, grad = jax.value_and_grad(lambda x: loss(x).sum())(INPUTS)
    assert np.isnan(value)
    assert_array_equal(np.isnan(grad).any(1), labels == 8)


def test_one_row_and_no_rows():
    close(linear_softmax_loss([1.0], [[0.0, 0.0]], 1), np.log(2))
    grads, loss = with_gradients(linear_softmax_loss)(*problem((0, 3)))
    assert (loss, grads[0].shape) == (0, (0, 3, 6))
    assert_array_equal(grads[1], 0)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, r"\(37, 6\) and \(8, 6\).*embedding.T", {"kernel": KERNEL.T}),
        (ValueError, r"shapes \(..., D\) and \(D, V\)", {"inputs": 1.0}),
        (TypeError, "inputs must be real", {"inputs": LABELS}),
        (ValueError, "logits need a class", {"kernel": KERNEL[:, :0]}),
        (ValueError, r"labels must have shape \(37,\).*\(37, 8\)", {"labels": LABELS[:, None]}),
        (TypeError, "labels.*must be integers", {"labels": LABELS * 1.0}),
        (ValueError, r"bias must have shape \(8,\)", {"bias": BIAS[None]}),
        (ValueError, r"class_weights must have shape \(8,\)", {"class_weights": WEIGHTS[1:]}),
        (ValueError, "soft_cap must be a static, positive", {"soft_cap": 0}),
        (ValueError, "z_loss must be finite and at least 0", {"z_loss": -1}),
        (ValueError, "reduction must be one of", {"reduction": "avg"}),
        (ValueError, "class_axis_name names 'v'", {"class_axis_name": "v"}),
        (ValueError, "ignore_label cannot apply", {"labels": INPUTS @ KERNEL, "ignore_label": 0}),
    ],
)
def test_bad_arguments(error, message, change):
    with pytest.raises(error, match=message):
        linear_softmax_loss(**{"inputs": INPUTS, "kernel": KERNEL, "labels": LABELS} | change)


def test_a_repeated_eager_call_compiles_nothing():
    linear_softmax_loss(INPUTS, KERNEL, LABELS, smoothing=0.1, z_loss=0.1)
    with jax.no_tracing():
        linear_softmax_loss(INPUTS, KERNEL, LABELS, smoothing=0.2, z_loss=0.2)


@mean_and_none
def test_lowers_for_accelerators(reduction):
    options = {"ignore_label": -1, "reduction": reduction, **EVERYTHING}
    lower_for_accelerators(with_gradients(linear_softmax_loss, **options), *PROBLEM)


@allow_promotion()
def optaxs(inputs, kernel, labels):
    return optax.softmax_cross_entropy_with_integer_labels(inputs @ kernel, labels).mean()


def temporaries(loss, rows, width, classes=32_000, dtype="float32", tied=False):
    on_cpu = jax.device_put(0, jax.devices("cpu")[0]).sharding
    weights = (classes, width) if tied else (width, classes)
    shapes = {(rows, width): dtype, weights: dtype, (rows,): "int32"}
    args = [jax.ShapeDtypeStruct(*item, sharding=on_cpu) for item in shapes.items()]

    def total(inputs, weights, labels):
        return loss(inputs, weights.T if tied else weights, labels).sum()

    step = jax.jit(jax.value_and_grad(total, (0, 1)))
    return step.lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("kind", [{"tied": True}, {"dtype": "bfloat16"}], ids=str)
def test_a_tied_or_bfloat16_kernel_also_takes_a_fifth(kind):
    ours, theirs = (temporaries(f, 4096, 768, **kind) for f in (linear_softmax_loss, optaxs))
    assert ours <= theirs / 5


@pytest.mark.parametrize(("width", "chunks"), [(512, 16), (768, 20), (4096, 4)])
def test_a_wide_kernels_gradient_is_rewritten_less_often(width, chunks):
    shapes = {(8192, width): "float32", (width, 32_000): "float32", (8192,): "int32"}
    args = [jax.ShapeDtypeStruct(*item) for item in shapes.items()]
    assert f"length={chunks}\n" in str(jax.make_jaxpr(jax.grad(linear_softmax_loss, 1))(*args))


@mean_and_none
def test_temporaries_are_a_fifth_of_optaxs_and_do_not_grow(reduction):
    loss = functools.partial(linear_softmax_loss, reduction=reduction)
    few, many = (temporaries(loss, rows, 768) for rows in (4096, 32_767))
    assert few <= temporaries(optaxs, 4096, 768) / 5
    assert many <= 1.01 * few
