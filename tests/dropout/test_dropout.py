"""`dropout`, `apply_mask` and `PackedMask` on one device: values, gradients and transforms."""

import functools
import math
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jdrop
from tests.support import KEY, assert_same, both_modes, lower_for_accelerators, reference
from tests.support.dropout import both_passes, expected

SHAPE = (4, 70)
X, COTANGENT = np.random.default_rng(0).normal(size=(2, *SHAPE)).astype(np.float32)
KEEP = reference.mask([0, 7], SHAPE, 0.3)


@both_modes
@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
)
def test_both_passes_match_the_reference(dtype, forward_mode):
    pair = (X + 1j * COTANGENT, COTANGENT - 1j * X) if "complex" in dtype else (X, COTANGENT)
    x, cotangent = (array.astype(jnp.dtype(dtype)) for array in pair)
    with jax.enable_x64(dtype in ("float64", "complex128")):
        got = jax.jit(functools.partial(both_passes, forward_mode=forward_mode))(x, cotangent)
    assert_same(got, expected(KEEP, x, cotangent, 0.3))


@pytest.mark.parametrize("rate", [0.0, 1e-9, 0.3, 1.0])
def test_eager_static_and_traced_rates_agree(rate):
    want = expected(reference.mask([0, 7], SHAPE, rate), X, COTANGENT, rate)
    assert_same(both_passes(X, COTANGENT, rate), want)
    assert_same(jax.jit(both_passes)(X, COTANGENT, rate), want)
    assert_array_equal(jdrop.draw_mask(KEY, SHAPE, rate).unpack(), want[1])


def test_x64_changes_nothing_for_float32(x64):
    want = expected(KEEP, X, COTANGENT, 0.3)
    assert_same(jax.jit(both_passes)(X, COTANGENT, np.float64(0.3)), want)


@pytest.mark.parametrize("rate", [np.float32(0.3), np.array(0.3), jnp.array(0.3)])
def test_array_rates(rate):
    assert_same(jdrop.dropout(KEY, X, rate), expected(KEEP, X, X, 0.3)[:2])


@pytest.mark.parametrize("dims", [(0, 2), [2, 0], range(0, 3, 2), (-1, -3), np.array([0, 2, 2])])
def test_broadcast_dims(dims):
    x = X.reshape(2, 70, 2)
    keep = reference.mask([0, 7], (1, 70, 1), 0.3)
    assert_same(both_passes(x, x, broadcast_dims=dims), expected(keep, x, x, 0.3))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 40)])
def test_scalars_and_empty_arrays(shape):
    x, keep = np.ones(shape, np.float32), reference.mask([0, 7], shape, 0.3)
    assert_same(jax.jit(both_passes)(x, x), expected(keep, x, x, 0.3))
    assert_same(jdrop.PackedMask.pack(keep).unpack(), keep)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("scaling", "deterministic", "factor"),
    [("train", False, 4), ("train", True, 1), ("inference", False, 1), ("inference", True, 0.25)],
)
def test_scaling_and_deterministic(scaling, deterministic, factor, traced):
    drawn = reference.mask([0, 7], SHAPE, 0.75)
    keep = drawn | deterministic

    def run(flag):
        options = {"deterministic": flag, "scaling": scaling}
        masks = (drawn, jdrop.PackedMask.pack(drawn))
        applied = [jdrop.apply_mask(mask, X, 0.75, **options) for mask in masks]
        return both_passes(X, COTANGENT, 0.75, **options), applied

    y, gradient = X * keep * factor, COTANGENT * keep * factor
    assert_same((jax.jit(run) if traced else run)(deterministic), (y, keep, gradient, y, y))


@pytest.mark.parametrize(("rate", "deterministic"), [(0, False), (0.3, True), (1, False)])
def test_certain_outcomes_need_no_key_and_no_random_work(rate, deterministic):
    def run(key):
        return jdrop.dropout(key, X, rate, deterministic=deterministic, broadcast_dims=[0])

    assert_same(run(None), (X * (rate < 1), np.full((1, 70), rate < 1)))
    assert "xor" not in jax.jit(run).lower(KEY).as_text()
    assert_same(jdrop.draw_mask(None, 5, int(rate)).unpack(), np.full(5, rate < 1))


def test_a_traced_flag_overrides_a_static_rate_of_one():
    run = jax.jit(lambda flag: jdrop.dropout(None, X, 1.0, deterministic=flag))
    for flag in (False, True):
        assert_same(run(flag), (X * flag, np.full(SHAPE, flag)))


@both_modes
@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_the_mask_alone_decides(value, forward_mode):
    x = np.full(SHAPE, value, np.float32)
    y, _, gradient = both_passes(x, COTANGENT, forward_mode=forward_mode)
    assert_array_equal(y, np.where(KEEP, value, 0))
    assert_array_equal(gradient, reference.apply(KEEP, COTANGENT, 0.3))
    assert_array_equal(both_passes(X, x, forward_mode=forward_mode)[2], np.where(KEEP, value, 0))


def test_a_complex_infinity_stays_clear_of_nan():
    x = np.array([np.inf, np.inf], np.complex64)
    assert_array_equal(jdrop.apply_mask([True, False], x, 0.5), [np.inf, 0])


@both_modes
def test_the_rate_gets_no_gradient(forward_mode):
    def total(rate):
        return jdrop.dropout(KEY, X, rate, forward_mode=forward_mode)[0].sum()

    assert_array_equal(jax.jit(jax.vmap(jax.grad(total)))(jnp.array([0, 0.3, 1])), 0)


@both_modes
def test_higher_derivatives(forward_mode):
    keep = reference.mask([0, 7], (12,), 0.5)

    def derivatives(drop):
        def loss(x):
            return jnp.sin(drop(x**2).sum())

        twice = jax.grad(lambda x: jax.grad(loss)(x) @ x)
        return jax.jit(lambda x: (jax.hessian(loss)(x), twice(x)))(X[0, :12] / 4)

    got = derivatives(lambda x: jdrop.dropout(KEY, x, 0.5, forward_mode=forward_mode)[0])
    for a, b in zip(got, derivatives(lambda x: jnp.where(keep, 2 * x, 0)), strict=True):
        assert_allclose(a, b, rtol=1e-5)


def test_jvp_needs_forward_mode():
    def tangent(**options):
        return jax.jvp(lambda x: jdrop.dropout(KEY, x, 0.3, **options)[0], [X], [COTANGENT])[1]

    assert_same(tangent(forward_mode=True), reference.apply(KEEP, COTANGENT, 0.3))
    with pytest.raises(TypeError, match="custom_vjp"):
        tangent()


@both_modes
@pytest.mark.parametrize("shape", [(8, 128, 768), (512, 197), (100_000, 1), (64, 96, 7, 7)])
def test_the_backward_pass_saves_about_one_bit_an_element(shape, forward_mode):
    def residuals(x):
        return jax.vjp(lambda x: jdrop.dropout(KEY, x, 0.1, forward_mode=forward_mode)[0], x)[1]

    saved = jax.tree.leaves(jax.eval_shape(residuals, jax.ShapeDtypeStruct(shape, np.float32)))
    assert 1 <= sum(8 * leaf.size * leaf.dtype.itemsize for leaf in saved) / math.prod(shape) < 1.2


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_vmap_and_scan_equal_a_loop(impl):
    keys = jax.random.split(jax.random.key(1, impl=impl), 3)
    xs, rates = np.stack([X, -X, COTANGENT]), np.float32([0.1, 0.6, 1])

    def one(key, x, rate):
        return both_passes(x, x, rate, key=key)

    mapped = jax.jit(jax.vmap(one))(keys, xs, rates)
    scanned = jax.lax.map(lambda args: one(*args), (keys, xs, rates))
    for i, data in enumerate(jax.random.key_data(keys)):
        want = expected(reference.mask(data, SHAPE, rates[i]), xs[i], xs[i], rates[i])
        assert_same([[array[i] for array in got] for got in (mapped, scanned)], [want, want])


@pytest.mark.parametrize("shape", [(), (40,), (1100, 3)])
def test_packed_masks_stack(shape):
    keys = jax.random.split(KEY, 2)
    stacked = jax.vmap(lambda key: jdrop.draw_mask(key, shape, 0.5))(keys)
    want = np.stack([reference.mask(data, shape, 0.5) for data in jax.random.key_data(keys)])
    assert stacked.shape == (2, *shape)
    assert_same(stacked.unpack(), want)
    assert_array_equal(jdrop.apply_mask(stacked, jnp.ones((2, *shape)), 0.5), 2 * want)


@pytest.mark.parametrize("keep", [KEEP, KEEP[0], KEEP[:, :1], KEEP[0, 0]], ids=np.shape)
def test_apply_mask_broadcasts(keep):
    for mask in (keep, jdrop.PackedMask.pack(keep)):
        assert_same(jdrop.apply_mask(mask, X, 0.3), reference.apply(keep, X, 0.3))


def test_a_packed_mask_prints_its_shape_and_kept_share():
    mask = jdrop.PackedMask.pack(np.arange(40).reshape(2, 20) < 10)
    assert repr(mask) == "PackedMask(shape=(2, 20), kept=25.0%)"
    assert repr(jdrop.PackedMask.pack(np.ones(0, bool))) == "PackedMask(shape=(0,))"
    assert repr(jax.tree.map(np.shape, mask)) == "PackedMask(words=(2, 1))"


def test_strict_promotion():
    x = X.astype(jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.jit(both_passes)(x, x, 0.3, False)
        row = jdrop.apply_mask(jdrop.PackedMask.pack(KEEP[0]), x, 0.3)
    assert_same((got, row), (expected(KEEP, x, x, 0.3), reference.apply(KEEP[0], x, 0.3)))


def test_a_new_static_rate_or_key_compiles_nothing():
    x, key = jnp.asarray(X), jax.random.key(1)
    jdrop.dropout(KEY, x, 0.3)
    with jax.no_tracing():
        jdrop.dropout(key, x, 0.4)


@pytest.mark.parametrize("shape", [(16, 64, 768), (512, 197), (4096, 3), (64, 96, 7, 7)])
def test_the_cipher_runs_once_a_word_on_cpu(shape):
    def step(key, x):
        def loss(x):
            return (x + jdrop.dropout(key, jnp.tanh(x), 0.1)[0]).sum()

        return jax.value_and_grad(loss)(x)

    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(step).lower(np.uint32([0, 7]), jax.ShapeDtypeStruct(shape, np.float32))
    kernels = lowered.compile().as_text().split("\n\n")
    # Only the cipher rotates, and so only it shifts whole arrays right.
    ciphers = [text for text in kernels if re.search(r"\d\]\S* shift-right-logical\(", text)]
    assert len(ciphers) == 1
    sizes = re.findall(r"= \w+\[([\d,]+)\]", ciphers[0])
    assert max(math.prod(map(int, size.split(","))) for size in sizes) < math.prod(shape) / 24


@both_modes
@pytest.mark.parametrize("shape", [(8, 197), (4096, 3), (2**33,), (2**17, 2**17)])
def test_lowers_for_gpu_and_tpu_at_any_size(shape, forward_mode):
    def run(key, x, rate, flag):
        y, mask, gradient = both_passes(x, x, rate, flag, key, forward_mode=forward_mode)
        masks = jdrop.PackedMask.pack(mask), jdrop.draw_mask(key, shape, rate)
        return gradient, [jdrop.apply_mask(mask, y, rate) for mask in masks]

    lower_for_accelerators(run, KEY, jax.ShapeDtypeStruct(shape, jnp.bfloat16), 0.1, False)


def test_evaluation_exports_with_a_symbolic_batch():
    run = jax.jit(lambda x: jdrop.dropout(None, x, 0.3, deterministic=True))
    exported = jax.export.export(run)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 70"), "f"))
    assert_same(exported.call(X), (X, np.ones(SHAPE, bool)))


def test_importing_jdrop_loads_no_flax_and_starts_no_backend():
    # Setting the device count raises once a back end is running.
    code = "import sys, jax, jdrop; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'flax' not in sys.modules"], check=True)
