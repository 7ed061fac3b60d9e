"""linear_softmax_loss on meshes and under mapped axes."""

import contextlib
import math
import re

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

from jdrop import linear_softmax_loss
from tests.support import both_modes, collectives, make_mesh, mesh_kinds, place
from tests.support.softmax import all_close, problem, unfused, with_gradients

pytestmark = pytest.mark.usefixtures("small_chunks")

# No other size is a multiple of 13, so an array's size shows how many classes it holds.
CLASSES = 8 * 13
PROBLEM = problem((8, 42), classes=CLASSES)
WEIGHTS = np.linspace(0, 2, CLASSES, dtype=np.float32)
PLAIN = {"ignore_label": -1}
EVERYTHING = {"smoothing": 0.1, "z_loss": 0.01, "class_weights": WEIGHTS, "soft_cap": 3.0}
BOTH = ("data", "model")


def specs(batch, classes, dense=False):
    """Where the inputs, the kernel, the labels and the bias lie."""
    return P(batch), P(None, classes), P(batch, None, classes) if dense else P(batch), P(classes)


def placed(args, mesh, specs):
    return [place(arg, mesh, *spec) for arg, spec in zip(args, specs, strict=True)]


def array_sizes(text):
    return {math.prod(map(int, dims.split(","))) for dims in re.findall(r"f32\[([\d,]+)\]", text)}


def assert_nothing_is_gathered(compiled, class_shards):
    assert collectives(compiled) <= {"all-reduce"}
    text, own = compiled.as_text(), CLASSES // class_shards
    reduced = " ".join(re.findall(r"= (.*) all-reduce\(", text))
    assert max(size for size in [0, *array_sizes(reduced)] if size % 13 == 0) <= 6 * own
    assert class_shards == 1 or not re.search(rf"f32\[\d+,{CLASSES}\]", text.replace("f32[1,", ""))


@mesh_kinds
@pytest.mark.parametrize(
    ("batch", "classes", "options", "in_context"),
    [
        ("data", "model", PLAIN | EVERYTHING, True),
        ("data", "model", PLAIN | {"reduction": "none"}, False),
        ("data", "model", PLAIN | {"forward_mode": True}, True),
        ("data", "model", EVERYTHING, False),
        (BOTH, None, PLAIN, False),
        (None, None, PLAIN | EVERYTHING, False),
        (None, None, PLAIN | {"reduction": "none"}, False),
        (None, BOTH, PLAIN | {"reduction": "sum"}, True),
    ],
)
def test_neither_kernel_nor_logits_are_gathered(kind, batch, classes, options, in_context):
    mesh, dense = make_mesh(kind), "ignore_label" not in options
    whole = problem((8, 42), classes=CLASSES, dense=dense)
    args = placed(whole, mesh, specs(batch, classes, dense))
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        compiled = with_gradients(linear_softmax_loss, **options).lower(*args).compile()
        grads, _ = actual = compiled(*args)
    plain = {name: value for name, value in options.items() if name != "forward_mode"}
    all_close(actual, with_gradients(unfused, **plain)(*whole))
    assert_nothing_is_gathered(compiled, {None: 1, "model": 2, BOTH: 8}[classes])
    for grad, arg in zip(grads[:2], args, strict=False):
        assert grad.sharding.is_equivalent_to(arg.sharding, arg.ndim)


def test_shardings_that_only_jit_knows():
    mesh = make_mesh(AxisType.Auto)
    shardings = [NamedSharding(mesh, spec) for spec in specs("data", "model")]
    step = jax.jit(with_gradients(linear_softmax_loss, **PLAIN), in_shardings=shardings)
    compiled = step.lower(*PROBLEM).compile()
    all_close(compiled(*PROBLEM), with_gradients(unfused, **PLAIN)(*PROBLEM))
    assert_nothing_is_gathered(compiled, 2)


@pytest.mark.parametrize(
    ("kinds", "layout"),
    [
        ((AxisType.Explicit,) * 2, (P("data"), P("data", "model"), P(), P())),
        ((AxisType.Explicit,) * 2, (P("data"), P(None, "data"), P("data"), P())),
        ((AxisType.Explicit,) * 2, (P("data", "model"), P(), P("data", "model"), P())),
        ((AxisType.Explicit, AxisType.Auto), specs("data", "model")),
        ((AxisType.Auto,) * 2, (P("data", "model"), P("data"), P("data", "model"), P())),
    ],
    ids=["width", "one axis for both", "sequence", "mixed mesh", "auto width and sequence"],
)
def test_other_layouts(kinds, layout):
    mesh = jax.make_mesh((4, 2), BOTH, kinds, devices=jax.devices("cpu"))
    whole, options = problem((8, 42), width=8), PLAIN | {"reduction": "none"}
    with jax.set_mesh(mesh):
        actual = with_gradients(linear_softmax_loss, **options)(*placed(whole, mesh, layout))
    all_close(actual, with_gradients(unfused, **options)(*whole))


def test_an_eager_call_on_an_explicit_mesh():
    inputs, kernel, labels, _ = PROBLEM
    sharded = place(kernel, make_mesh(), None, "model")
    actual = linear_softmax_loss(inputs, sharded, labels, **PLAIN)
    all_close(actual, unfused(inputs, kernel, labels, **PLAIN))


@both_modes
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_shard_map_over_batch_and_classes(reduction, check_vma, forward_mode):
    mesh, layout = make_mesh(), specs("data", "model")
    options = PLAIN | EVERYTHING | {"reduction": reduction}
    axis_name, out_spec = (None, P("data")) if reduction == "none" else ("data", P())

    @jax.shard_map(
        mesh=mesh, in_specs=(*layout, P("model")), out_specs=out_spec, check_vma=check_vma
    )
    def local(inputs, kernel, labels, bias, weights):
        mapped = {"axis_name": axis_name, "class_axis_name": "model", "class_weights": weights}
        return linear_softmax_loss(
            inputs, kernel, labels, bias=bias, forward_mode=forward_mode, **options | mapped
        )

    weights, args = place(WEIGHTS, mesh, "model"), placed(PROBLEM, mesh, layout)
    step = with_gradients(lambda *args, bias: local(*args, bias, weights))
    with jax.set_mesh(mesh):
        compiled = step.lower(*args).compile()
        actual = compiled(*args)
    all_close(actual, with_gradients(unfused, **options)(*PROBLEM))
    assert_nothing_is_gathered(compiled, 2)


@pytest.mark.parametrize("transform", ["vmap", "pmap"])
def test_gradients_taken_inside_a_map(transform):
    inputs, kernel, labels, _ = PROBLEM

    def local(inputs, labels):
        step = jax.value_and_grad(linear_softmax_loss, 1)
        loss, grad = step(inputs, kernel, labels, axis_name="i", **PLAIN)
        return loss, lax.pmean(grad, "i")

    if transform == "vmap":
        mapped = jax.jit(jax.vmap(local, axis_name="i"))
    else:
        mapped = jax.pmap(local, "i", devices=jax.devices("cpu"))
    actual = jax.tree.map(lambda out: np.asarray(out)[0], mapped(inputs, labels))
    all_close(actual, jax.value_and_grad(unfused, 1)(inputs, kernel, labels, **PLAIN))


@mesh_kinds
def test_a_shard_map_over_the_batch_leaves_the_classes_to_jit(kind):
    mesh = make_mesh(kind)

    @jax.shard_map(in_specs=specs("data", None), out_specs=P(), axis_names={"data"})
    def local(inputs, kernel, labels, bias):
        return linear_softmax_loss(inputs, kernel, labels, bias=bias, axis_name="data", **PLAIN)

    with jax.set_mesh(mesh):
        step = with_gradients(lambda *args, bias: local(*args, bias))
        actual = step(*placed(PROBLEM, mesh, specs("data", "model")))
    all_close(actual, with_gradients(unfused, **PLAIN)(*PROBLEM))


def test_vmap_over_an_explicitly_sharded_batch():
    def each(function):
        def mapped(inputs, kernel, labels, bias):
            return jax.vmap(lambda x, y: function(x, kernel, y, bias=bias, **PLAIN))(inputs, labels)

        return with_gradients(mapped)

    mesh = make_mesh()
    with jax.set_mesh(mesh):
        actual = each(linear_softmax_loss)(*placed(PROBLEM, mesh, specs("data", "model")))
    all_close(actual, each(unfused)(*PROBLEM))


def test_a_kernel_whose_gradient_is_left_unreduced():
    def reduced(inputs, kernel, labels, bias):
        kernel = jax.sharding.reshard(kernel, P(None, "model", reduced={"data"}))
        return linear_softmax_loss(inputs, kernel, labels, bias=bias, **PLAIN)

    mesh = make_mesh()
    with jax.set_mesh(mesh):
        actual = with_gradients(reduced)(*placed(PROBLEM, mesh, specs("data", "model")))
    all_close(actual, with_gradients(unfused, **PLAIN)(*PROBLEM))


def test_vmap_over_the_classes():
    def split(inputs, kernel, labels, bias):
        def local(kernel, bias):
            return linear_softmax_loss(
                inputs, kernel, labels, bias=bias, class_axis_name="v", smoothing=0.1, **PLAIN
            )

        mapped = jax.vmap(local, (1, 0), None, axis_name="v")
        return mapped(kernel.reshape(6, 8, 13), bias.reshape(8, 13))

    expected = with_gradients(unfused, smoothing=0.1, **PLAIN)(*PROBLEM)
    all_close(with_gradients(split)(*PROBLEM), expected)


def test_one_axis_cannot_split_batch_and_classes():
    def loss(inputs, labels):
        return linear_softmax_loss(inputs, PROBLEM[1], labels, axis_name="i", class_axis_name="i")

    with pytest.raises(ValueError, match="share an axis"):
        jax.vmap(loss, axis_name="i")(PROBLEM[0], PROBLEM[2])
