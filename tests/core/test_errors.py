"""Bad input to the core: each error names the argument, the value and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdrop
from tests.support import KEY, make_mesh

X = np.ones((2, 40), np.float32)
GOOD = {
    jdrop.dropout: {"key": KEY, "x": X, "rate": 0.1},
    jdrop.draw_mask: {"key": KEY, "shape": (2, 40), "rate": 0.1},
    jdrop.apply_mask: {"mask": X > 0, "x": X, "rate": 0.1},
}
OPTIONS = {
    jdrop.dropout: ("broadcast_dims", "deterministic", "scaling", "axis_name"),
    jdrop.draw_mask: ("axis_name", "out_sharding"),
    jdrop.apply_mask: ("deterministic", "scaling"),
}
BAD = [
    ("rate", 10, ValueError, r"rate must be from 0 to 1, got 10.*pass 0\.1"),
    ("rate", -0.1, ValueError, "rate .* got -0.1"),
    ("rate", float("nan"), ValueError, "rate .* got nan"),
    ("rate", np.float32(1.5), ValueError, "rate .* got 1.5"),
    ("rate", jnp.array(1.5), ValueError, "rate .* got 1.5"),
    ("rate", X, ValueError, r"rate must be a scalar.*\(2, 40\).*vmap"),
    ("rate", "0.1", TypeError, "rate must be a number.*'0.1'"),
    ("rate", None, TypeError, "rate must be a number.*None"),
    ("rate", True, TypeError, "rate must be a number.*True"),
    ("rate", 0.1j, TypeError, "rate must be a number.*0.1j"),
    ("rate", KEY, TypeError, "rate must be a number"),
    ("key", None, ValueError, "key is None.*jax.random.key"),
    ("key", 42, TypeError, "key must be a PRNG key, got 42.*jax.random.key"),
    ("key", X, TypeError, "key must be a PRNG key.*float32.*order of the arguments"),
    ("key", np.zeros(3, np.uint32), TypeError, r"key must be a PRNG key.*\(3,\)"),
    ("key", jax.random.split(KEY), ValueError, r"key must be one key.*\(2,\).*vmap"),
    ("key", np.zeros((5, 2), np.uint32), ValueError, r"key must be one key.*\(5,\).*vmap"),
    ("x", np.arange(3, dtype=np.int32), TypeError, "x must be floating.*int32.*astype"),
    ("x", X > 0, TypeError, "x must be floating.*bool"),
    ("x", KEY, TypeError, "x must be floating.*order of the arguments"),
    ("x", None, TypeError, "x must be an array, got None"),
    ("x", {"a": 1.0}, TypeError, "x must be an array"),
    ("shape", (2, -1), ValueError, "shape must be at least 0, got -1"),
    ("shape", (2.0, 3), TypeError, "shape takes static integers, got 2.0"),
    ("shape", X, TypeError, "shape takes static integers"),
    ("shape", jnp.array([2.0, 3.0]), TypeError, "shape takes static integers"),
    ("mask", X, TypeError, "mask must be bool.*float32.*order of the arguments"),
    ("mask", np.ones(3, bool), ValueError, r"mask has shape \(3,\).*\(2, 40\)"),
    ("mask", np.ones((1, 2, 40), bool), ValueError, r"mask has shape \(1, 2, 40\)"),
    ("broadcast_dims", [2], ValueError, "broadcast_dims names axis 2.*from -2 to 1"),
    ("broadcast_dims", [-3], ValueError, "broadcast_dims names axis -3"),
    ("broadcast_dims", [True], TypeError, "broadcast_dims takes static integers, got True"),
    ("broadcast_dims", None, TypeError, "broadcast_dims takes static integers, got None"),
    ("deterministic", None, TypeError, "deterministic must be True or False, got None"),
    ("deterministic", "no", TypeError, "deterministic must be True or False, got 'no'"),
    ("deterministic", KEY, TypeError, "deterministic must be True or False"),
    ("deterministic", X > 0, ValueError, "deterministic must be a scalar"),
    ("scaling", "test", ValueError, "scaling must be one of 'train', 'inference'; got 'test'"),
    ("axis_name", "batch", ValueError, "axis_name names 'batch', which no enclosing"),
    ("out_sharding", "data", TypeError, "out_sharding must be a NamedSharding.*'data'"),
    ("out_sharding", jax.P("data"), ValueError, "out_sharding=.* needs a mesh.*set_mesh"),
]


@pytest.mark.parametrize(("name", "value", "error", "message"), BAD, ids=[case[0] for case in BAD])
def test_bad_argument(name, value, error, message):
    functions = [f for f in GOOD if name in (*GOOD[f], *OPTIONS[f])]
    assert functions
    for function in functions:
        with pytest.raises(error, match=message):
            function(**{**GOOD[function], name: value})


def test_a_bad_rate_raises_in_evaluation_too():
    with pytest.raises(ValueError, match="rate must be from 0 to 1"):
        jdrop.dropout(None, X, 10, deterministic=True)


def test_a_traced_shape_is_refused():
    with pytest.raises(TypeError, match="shape takes static integers"):
        jax.jit(lambda n: jdrop.draw_mask(KEY, (n,), 0.1))(3)


def test_a_bad_traced_rate_gives_nan():
    @jax.jit
    @jax.vmap
    def run(rate):
        mask = jdrop.draw_mask(KEY, X.shape, rate)
        return [
            jdrop.dropout(KEY, X, rate)[0],
            jdrop.dropout(KEY, X, rate, scaling="inference")[0],
            jdrop.dropout(KEY, X, rate, scaling="inference", deterministic=True)[0],
            jdrop.apply_mask(mask, X, rate),
            jax.grad(lambda x: jdrop.dropout(KEY, x, rate)[0].sum())(X),
        ]

    assert np.isnan(run(jnp.array([-0.1, 1.5, np.nan, np.inf]))).all()


def test_words_cut_along_the_packed_axis_are_refused():
    mask = jax.tree.map(lambda words: words[:, :1], jdrop.PackedMask.pack(X > 0))
    with pytest.raises(ValueError, match=r"cannot hold 40 elements.*Unpack"):
        mask.unpack()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (jax.P("data"), r"out_sharding .* splits axis 0 of shape \(2, 40\) into 4"),
        (jax.P(None, None, "model"), r"out_sharding .* more axes than shape \(2, 40\)"),
    ],
)
def test_an_out_sharding_that_does_not_fit(spec, message):
    with jax.set_mesh(make_mesh()), pytest.raises(ValueError, match=message):
        jdrop.draw_mask(KEY, (2, 40), 0.1, out_sharding=spec)
