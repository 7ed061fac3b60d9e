"""softmax_output on meshes and under mapped axes."""

import contextlib
import math
import re

import jax
import numpy as np
import pytest
from jax import lax

from jdrop import softmax_output
from jdrop.compat import mxnet
from tests.support import both_modes, collectives, make_mesh, mesh_kinds, place
from tests.support.softmax import close, reference

RNG = np.random.default_rng(1)
X = RNG.normal(size=(8, 64)).astype(np.float32)
SOFT = RNG.dirichlet(np.ones(64), 8).astype(np.float32)
# Shards of two rows count 0, 1, 2 and 2 labels, so a mean of means would be wrong.
LABELS = np.array([-1, -1, 63, -1, 0, 31, 32, 5], np.int32)
OPTIONS = {"ignore_label": -1, "smoothing": 0.1}
WEIGHTED = {"z_loss": 0.01, "class_weights": np.linspace(0, 2, 64, dtype=np.float32)}


def step(function, **options):
    def loss(x, labels):
        probs, loss = function(x, labels, **options)
        return loss + (probs**2).sum(), probs

    return jax.jit(jax.value_and_grad(loss, has_aux=True))


def assert_only_rows_travel(compiled, rows):
    assert collectives(compiled) <= {"all-reduce"}
    for result in re.findall(r"= (.*) all-reduce\(", compiled.as_text()):
        for sizes in re.findall(r"\[([\d,]+)\]", result):
            assert math.prod(map(int, sizes.split(","))) <= rows


@mesh_kinds
@pytest.mark.parametrize(
    ("labels", "options", "spec", "label_spec", "in_context"),
    [
        (LABELS, OPTIONS, ("data", "model"), ("data",), True),
        (LABELS, {**OPTIONS, "forward_mode": True}, ("data", "model"), ("data",), True),
        (LABELS, OPTIONS, (None, ("data", "model")), (), False),
        (LABELS, OPTIONS, ("data", None), (), True),
        (SOFT, {}, ("data", "model"), (), False),
        (LABELS, OPTIONS | WEIGHTED, ("data", "model"), ("data",), False),
        (SOFT, WEIGHTED, ("data", "model"), (), True),
    ],
)
def test_sharded_logits_are_not_gathered(kind, labels, options, spec, label_spec, in_context):
    mesh = make_mesh(kind)
    args = place(X, mesh, *spec), place(labels, mesh, *label_spec)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        compiled = step(softmax_output, **options).lower(*args).compile()
        (loss, probs), grad = compiled(*args)
    plain = {name: value for name, value in options.items() if name != "forward_mode"}
    close(((loss, probs), grad), step(reference, **plain)(X, labels))
    assert_only_rows_travel(compiled, len(X))
    assert all(out.sharding.is_equivalent_to(args[0].sharding, 2) for out in (probs, grad))


@mesh_kinds
def test_a_sharded_middle_class_axis(kind):
    mesh = make_mesh(kind)
    x, labels = X.reshape(4, 32, 2, 2), RNG.integers(32, size=(4, 2, 2))
    args = place(x, mesh, "data", "model"), place(labels, mesh, "data")
    compiled = step(softmax_output, axis=1).lower(*args).compile()
    close(compiled(*args), step(reference, axis=1)(x, labels))
    assert_only_rows_travel(compiled, labels.size)


@mesh_kinds
@pytest.mark.parametrize("layer", [mxnet.softmax_loss, mxnet.softmax_output])
def test_mxnet_with_sharded_classes(kind, layer):
    mesh = make_mesh(kind)
    args = place(X, mesh, "data", "model"), place(LABELS, mesh, "data")
    grad = jax.grad(lambda *a: layer(*a, use_ignore=True, normalization="valid").sum())
    compiled = jax.jit(grad).lower(*args).compile()
    close(compiled(*args), jax.grad(lambda x: reference(x, LABELS, ignore_label=-1)[1])(X))
    assert_only_rows_travel(compiled, len(X))


def model_loss(function, **options):
    return lambda w, x, labels: function(x * w[None], labels, **options)[1]


def expected(**options):
    return jax.jit(jax.value_and_grad(model_loss(reference, **options)))(X[0], X, LABELS)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("transform", ["vmap", "pmap", "untracked"])
def test_gradients_taken_inside_a_map(transform, reduction):
    def local(x, labels):
        loss = model_loss(softmax_output, axis_name="data", reduction=reduction, **OPTIONS)
        value, grad = jax.value_and_grad(loss)(X[0], x, labels)
        return value, lax.pmean(grad, "data")

    if transform == "untracked":
        mesh, spec = make_mesh(), jax.P("data")
        mapped = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=jax.P(), check_vma=False)
        actual = jax.jit(mapped)(place(X, mesh, "data"), place(LABELS, mesh, "data"))
    else:
        if transform == "vmap":
            mapped = jax.jit(jax.vmap(local, axis_name="data"))
        else:
            mapped = jax.pmap(local, "data", devices=jax.devices("cpu")[:4])
        outputs = mapped(X.reshape(4, 2, 64), LABELS.reshape(4, 2))
        actual = jax.tree.map(lambda out: np.asarray(out)[0], outputs)
    close(actual, expected(reduction=reduction, **OPTIONS))


def test_gradient_taken_outside_vmap():
    loss = model_loss(softmax_output, axis_name="i", **OPTIONS)
    mapped = jax.vmap(loss, (None, 0, 0), None, axis_name="i")
    actual = jax.jit(jax.value_and_grad(mapped))(X[0], X[:, None], LABELS[:, None])
    close(actual, expected(**OPTIONS))


@both_modes
@pytest.mark.parametrize("inside", [True, False])
def test_shard_map_over_two_batch_axes(inside, forward_mode):
    mesh, axes = make_mesh(), ("data", "model")
    loss = model_loss(softmax_output, axis_name=axes, forward_mode=forward_mode, **OPTIONS)
    specs = jax.P(), jax.P(axes), jax.P(axes)
    shard = jax.shard_map(mesh=mesh, in_specs=specs, out_specs=jax.P())
    function = shard(jax.value_and_grad(loss)) if inside else jax.value_and_grad(shard(loss))
    actual = jax.jit(function)(place(X[0], mesh), place(X, mesh, axes), place(LABELS, mesh, axes))
    close(actual, expected(**OPTIONS))


@pytest.mark.parametrize("split", [0, 1], ids=["logits", "labels"])
def test_shard_map_with_one_argument_replicated(split):
    mesh, args, specs = make_mesh(), [X[:2], SOFT[:2]], [jax.P(), jax.P()]
    args[split], specs[split] = (X, SOFT)[split], jax.P("data")

    def tiled(*args):
        return reference(*(jax.numpy.tile(a, (8 // len(a), 1)) for a in args))[1]

    @jax.shard_map(mesh=mesh, in_specs=tuple(specs), out_specs=jax.P())
    def loss(x, labels):
        return softmax_output(x, labels, axis_name="data")[1]

    placed = [place(arg, mesh, *spec) for arg, spec in zip(args, specs, strict=True)]
    actual = jax.jit(jax.value_and_grad(loss, (0, 1)))(*placed)
    close(actual, jax.jit(jax.value_and_grad(tiled, (0, 1)))(*args))


def test_axis_name_needs_a_reduction():
    def losses(x, labels):
        return softmax_output(x, labels, reduction="none", axis_name="i")

    with pytest.raises(ValueError, match="axis_name cannot apply"):
        jax.vmap(losses, axis_name="i")(X, LABELS)
