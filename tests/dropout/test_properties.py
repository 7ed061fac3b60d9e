"""Properties of the core over random shapes, dtypes, axes, rates and stacks of transforms."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import jdrop
from tests.support import assert_same, reference
from tests.support.dropout import both_passes, expected

seeds = st.integers(0, 2**32 - 1)
rates = st.floats(0, 1)
short = st.lists(st.integers(1, 9), max_size=2)
# One axis is long enough to be packed wherever it stands.
shapes = st.tuples(short, st.integers(1, 70) | st.integers(1025, 1100), short).map(
    lambda parts: (*parts[0][:1], parts[1], *parts[2])
)


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@quick(15)
@given(shapes, st.sampled_from(["float16", "bfloat16", "float32"]), rates, seeds, st.data())
def test_dropout_matches_the_reference(shape, dtype, rate, seed, data):
    dims = data.draw(st.lists(st.integers(-len(shape), len(shape) - 1), max_size=2))
    x, cotangent = np.random.default_rng(seed).uniform(-1, 1, (2, *shape)).astype(jnp.dtype(dtype))
    key = np.uint32([1, seed])
    sizes = [1 if {axis, axis - len(shape)} & {*dims} else n for axis, n in enumerate(shape)]
    keep = reference.mask(key, sizes, rate)

    @jax.jit
    def run(key, x, cotangent):
        applied = jdrop.apply_mask(jdrop.PackedMask.pack(keep), x, rate)
        return both_passes(x, cotangent, rate, key=key, broadcast_dims=dims), applied

    want = expected(keep, x, cotangent, rate)
    assert_same(run(key, x, cotangent), (want, want[0]))


@quick(50)
@given(seeds, rates)
def test_any_key_and_rate_match_the_reference(seed, rate):
    key = np.uint32([seed // 3, seed])
    words = jdrop.draw_mask(key, (4, 70), rate).words
    assert_same(words, reference.pack(reference.mask(key, (4, 70), rate)))


def mapped(position):
    """Maps one argument over two copies of itself, and keeps the second result."""

    def transform(f):
        def run(*args):
            def vary(value):
                return f(*args[:position], value, *args[position + 1 :])

            return jax.vmap(vary)(jnp.stack([args[position]] * 2))[1]

        return run

    return transform


TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap keys": mapped(0),
    "vmap data": mapped(1),
    "vmap rates": mapped(2),
    "scan": lambda f: lambda k, x, r: jax.lax.scan(lambda x, _: (f(k, x, r), ()), x, length=1)[0],
    "cond": lambda f: lambda k, x, r: jax.lax.cond(r < 2, f, lambda k, x, r: x, k, x, r),
    # Dropout is linear and symmetric, so pulling x back through it applies it to x.
    "vjp": lambda f: lambda k, x, r: jax.vjp(lambda x: f(k, x, r), jnp.zeros_like(x))[1](x)[0],
}


@quick(25)
@given(st.lists(st.sampled_from(list(TRANSFORMS)), min_size=2, max_size=4), st.booleans(), rates)
def test_transforms_compose(names, forward_mode, rate):
    def drop(key, x, rate):
        return jdrop.dropout(key, x, rate, forward_mode=forward_mode)[0]

    for name in names:
        drop = TRANSFORMS[name](drop)

    @jax.jit
    def run(key, x, rate):
        y, pull_back = jax.vjp(lambda x: drop(key, x, rate), x)
        return y, pull_back(-x)

    x = np.linspace(-1, 1, 80, dtype=np.float32).reshape(2, 40)
    want = reference.apply(reference.mask([0, 7], x.shape, rate), x, rate)
    assert_same(run(jax.random.key(7), x, rate), (want, -want))
