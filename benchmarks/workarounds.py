"""Times a program with and without each workaround in jdrop/_xla, forward plus backward.

A workaround that gains nothing on any supported JAX should be deleted. tests/xla reads
the same table, to check that each is still used and changes no value.
"""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdrop
from benchmarks.timing import KEY, ON_CPU, RATE, dims, ms, normal, race, row, table, times
from jdrop.compat import ascend


class Workaround(NamedTuple):
    target: str
    """The name under `jdrop._xla` by which its callers reach it."""
    plain: Callable
    """What would stand in its place."""
    function: Callable
    """A function of a key and an array that it should speed up."""
    shape: tuple[int, ...]
    dtype: str = "float32"
    platform: str = "cpu"
    applies: bool = True
    """Whether this version of JAX gets it."""

    @property
    def name(self):
        return f"{self.target}, {dims(self.shape)} {self.dtype}"

    @contextlib.contextmanager
    def removed(self):
        jax.clear_caches()
        try:
            with mock.patch(f"jdrop._xla.{self.target}", self.plain):
                yield
        finally:
            jax.clear_caches()

    def both_passes(self):
        """A function that `jit` has not seen, and its arguments."""

        def run(key, x, cotangent):
            y, pull_back = jax.vjp(lambda x: self.function(key, x), x)
            return y, *pull_back(cotangent)

        x = normal(self.shape, self.dtype)
        y = jax.eval_shape(self.function, KEY, x)
        return run, (KEY, x, normal(y.shape, y.dtype, seed=1))


def output_of(function, **options):
    return lambda key, x: function(key, x, RATE, **options)[0]


dropout = output_of(jdrop.dropout)
channels = output_of(jdrop.channel_dropout)
gaussian = output_of(jdrop.gaussian_dropout)


def many_layers(key, x):
    for layer_key in jax.random.split(key, 16):
        x = dropout(layer_key, jnp.tanh(x))
    return x


def through_bytes(key, x):
    return ascend.do_mask(x, ascend.gen_mask(key, x.shape, 1 - RATE), 1 - RATE)


def softmax_loss(_, x):
    labels = np.arange(x[:, 0].size).reshape(x[:, 0].shape) % x.shape[1]
    return jdrop.softmax_output(x, labels, axis=1)[1]


def smoothed_loss(_, x):
    return jdrop.softmax_output(x, np.arange(len(x)), smoothing=0.1)[1]


def linear_loss(_, kernel):
    inputs = normal((832, len(kernel)), seed=1) / len(kernel)
    return jdrop.linear_softmax_loss(inputs, kernel, np.arange(832))


def add_product(total, left, right, contract):
    return total + jdrop._xla.softmax.transpose_first(left, right, contract)


def attention(key, x):
    return jdrop.dot_product_attention(x, x / 2, x / 4, dropout_key=key, dropout_rate=RATE)


def einsum(left, right, layouts, key_heads, precision, dtype):
    formula = "{},{}->{}".format(*layouts).replace("k", "h")
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=dtype)


def masked_attention(key, x):
    return jdrop.dot_product_attention(x, x, x, mask=x[0, :, 0, :1] < x[0, None, :, 0, 1])


def same(x):
    return x


def usual(*args):
    return args[-1]()


def unpack(mask, x):
    return mask.unpack()


def select(keep, x, other):
    return jnp.where(keep, x.astype(other.dtype), other)


def argsort(scores, count):
    return jnp.sort(jnp.argsort(scores)[:, :count]).astype(np.int32)


def reduce(kind, x, axis):
    return getattr(jnp, kind)(x, axis, keepdims=True)


def untransposed(words, axis):
    return jdrop._xla.compute_once(words)


WORKAROUNDS = [
    Workaround("words_in_own_kernel", lambda words, grid, _: words(grid), dropout, (8, 64, 768)),
    Workaround("barriers.divide_by_one", lax.optimization_barrier, dropout, (8, 64, 768)),
    # It saves compiling, not running.
    Workaround("key_in_own_kernel", same, many_layers, (64, 768)),
    Workaround("words.compute_along_longest", untransposed, dropout, (4000, 96)),
    Workaround("words.lengthen_lone_row", usual, dropout, (640_032,)),
    Workaround("unpack_beside", unpack, dropout, (900_001, 1)),
    Workaround("unpack_beside", unpack, dropout, (60, 90, 7, 7), "bfloat16"),
    Workaround("unpacking.shift_in_steps", jdrop.PackedMask.unpack, channels, (40, 700, 16)),
    Workaround("select", select, dropout, (6, 256, 1024)),
    Workaround("share_blocks_on_cpu", usual, gaussian, (256, 768)),
    Workaround("redraw_on_accelerators", lambda f, x: f(x), gaussian, (256, 768), platform="cuda"),
    Workaround(
        "index_in_each_thread", lambda index, _: index, gaussian, (256, 768), platform="cuda"
    ),
    Workaround("contract", einsum, attention, (1, 1024, 2, 32)),
    Workaround("any_in_own_step", jnp.any, masked_attention, (1, 2048, 1, 16)),
    Workaround("lowest_indices", argsort, output_of(jdrop.token_dropout), (64, 197, 8)),
    Workaround("join_rows_on_cpu", usual, through_bytes, (7, 40, 1001)),
    Workaround("words_from_bytes_once", same, through_bytes, (7, 140, 1001)),
    Workaround(
        "reduce", reduce, softmax_loss, (8, 21, 128, 128), applies=jax.__version_info__ < (0, 11)
    ),
    # It saves memory, not time.
    Workaround("softmax.add_product_in_slabs", add_product, linear_loss, (768, 4096)),
    Workaround(
        "softmax.transpose_first",
        lambda left, right, contract: contract(left, right, 0, 0),
        linear_loss,
        (128, 4096),
        applies=jax.__version_info__ < (0, 11),
    ),
    Workaround("softmax.look_up_labels", usual, softmax_loss, (256, 1000)),
    Workaround("softmax.scatter_on_cpu", usual, softmax_loss, (256, 1000)),
    Workaround("softmax.losses_in_own_kernel", same, softmax_loss, (4, 19, 64, 64)),
    Workaround(
        "softmax.unshared_difference", lambda x, top, by: (x - top) * by, smoothed_loss, (256, 1000)
    ),
    Workaround(
        "softmax.unshared_top", lambda top, _: top, softmax_loss, (256, 1000), platform="cuda"
    ),
]


def contender(workaround):
    """The case, compiled so that it outlives JAX's caches, and the seconds that took."""
    function, args = workaround.both_passes()
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    return functools.partial(compiled, *args), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the workarounds' names")
    only = parser.parse_args().only
    columns = "ms", "without / with", "the same, compiling", "temporary MB, without / with"
    table("Workarounds", "workaround and case", *columns)
    for workaround in WORKAROUNDS:
        runs_here = workaround.applies and (workaround.platform == "cpu") == ON_CPU
        if runs_here and only in workaround.name:
            with workaround.removed():
                without, compiling_without = contender(workaround)
            with_it, compiling = contender(workaround)
            t = race({"with": with_it, "without": without})
            ratios = t["without"] / t["with"], compiling_without / compiling
            sizes = (each.func.memory_analysis().temp_size_in_bytes for each in (without, with_it))
            memory = " / ".join(f"{size / 1e6:.3g}" for size in sizes)
            row(workaround.name, ms(t["with"]), *map(times, ratios), memory)


if __name__ == "__main__":
    main()
