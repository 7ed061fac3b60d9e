"""Splitting a pass on an Auto mesh. XLA's back end stands in for the kernels, as a black box."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jdrop._attention import mosaic_gpu, xla
from jdrop._attention.mosaic_gpu import partitioning
from tests.support import KEY, collectives, make_mesh, normal, place
from tests.support.attention import (
    alibi,
    assert_all_close,
    attention,
    dense,
    operands,
    with_gradients,
)

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="The kernels need more.")
split = functools.partial(attention, implementation="mosaic_gpu")


@pytest.fixture(autouse=True)
def shapes(monkeypatch):
    """The shape of each call that the stand-in is given."""
    seen = []

    def noted(run):
        return lambda call, *others: (seen.append(call.shape), run(call, *others))[1]

    stand_in = xla.BACK_END._replace(
        forward=functools.partial(partitioning.forward, noted(xla.BACK_END.forward)),
        backward=functools.partial(partitioning.backward, noted(xla.BACK_END.backward)),
    )
    monkeypatch.setattr(mosaic_gpu, "BACK_END", stand_in)
    jax.clear_caches()
    yield seen
    jax.clear_caches()


def check(args, specs, using=lambda attend: attend, **options):
    """Compares both passes with the dense formula, and gives the program's collectives."""
    mesh = make_mesh(AxisType.Auto)
    placed = [place(x, mesh, *spec) for x, spec in zip(args, specs, strict=True)]
    compiled = with_gradients(using(split), **options).lower(*placed).compile()
    assert_all_close(compiled(*placed), with_gradients(using(dense), **options)(*args))
    return collectives(compiled)


def test_examples_and_grouped_heads_need_no_collective(shapes):
    args = operands(batch=4, heads=4, queries=9, keys=11)
    options = {"score_fn": alibi, "key_value_seq_lengths": [11, 3, 7, 9]}
    assert not check(args, [("data", None, "model")] * 3, **options)
    assert shapes[-2:] == [(1, 2, 9, 11)] * 2


def test_gradients_of_what_shards_share_are_summed(shapes):
    args = [*operands(batch=4, key_heads=1, queries=9, keys=11), normal(2, 9, 11)]
    specs = [("data", None, "model"), ("data",), ("data",), ()]
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        assert "all-reduce" in check(args, specs)
    assert shapes[-1] == (1, 1, 9, 11)


def test_a_split_sequence_and_too_few_key_heads_are_gathered():
    args = operands(heads=4, queries=8, keys=12)
    check(args, [(None, "model", "data"), (None, "model"), (None, "model")], is_causal=True)


def test_a_mapped_axis_may_be_split(shapes):
    def using(attend):
        mapped = jax.vmap(lambda key, *args: attend(*args, dropout_key=key))
        return functools.partial(mapped, jax.random.split(KEY, 4))

    args = [np.stack([x, -x, x / 2, x + 1]) for x in operands(batch=1, queries=9, keys=11)]
    assert not check(args, [("data", None, None, "model")] * 3, using)
    assert shapes[-1] == (1, 1, 9, 11)
