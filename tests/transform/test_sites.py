"""`sites`: what it lists, where it says each is, and how it prints."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.random import bernoulli

import jdrop
import jdrop.nnx
from jdrop._dropout.claim import mark_site
from tests.support import KEY, make_mesh, normal

X = normal(4, 32)


def facts(*args, **kwargs):
    return [site[1:] for site in jdrop.sites(*args, **kwargs)]


def paths(*args, **kwargs):
    return [site.where.partition(" (")[0] for site in jdrop.sites(*args, **kwargs)]


def test_jax_still_shows_its_draws():
    """If this fails on a new JAX, `convert` and `sites` no longer recognise a draw."""
    assert facts(bernoulli, KEY, 0.9, (4, 32)) == [((4, 32), 0.1, "jax.random")]
    assert facts(jdrop.convert(bernoulli), KEY, 0.9, (4, 32)) == [((4, 32), 0.1, "jdrop")]


def test_each_site_has_its_own_line():
    @jax.jit
    def shared(key, x):
        return jdrop.dropout(key, x, 0.5)[0]

    def fn(key, x):
        jdrop.dropout(key, x, 0.1)
        jdrop.dropout(key, x, 0.1)
        bernoulli(key, 0.5)
        shared(key, x)

    first = fn.__code__.co_firstlineno
    lines = [re.fullmatch(r".*test_sites\.py:(\d+)", s.where)[1] for s in jdrop.sites(fn, KEY, X)]
    assert list(map(int, lines)) == [first + 1, first + 2, first + 3, first - 2]


@pytest.mark.parametrize(
    "operation, shape",
    [
        (jdrop.dropout, (2, 8, 8, 4)),
        (jdrop.channel_dropout, (2, 1, 1, 4)),
        (jdrop.drop_path, (2, 1, 1, 1)),
        (jdrop.alpha_dropout, (2, 8, 8, 4)),
    ],
)
def test_jdrops_own(operation, shape):
    x = jax.ShapeDtypeStruct((2, 8, 8, 4), "float32")
    assert facts(operation, KEY, x, 0.3) == [(shape, 0.3, "jdrop")]
    assert facts(operation, KEY, x, jnp.float32(0.3)) == [(shape, None, "jdrop")]
    assert facts(operation, KEY, x, 0.3, deterministic=True) == []


def test_attention_is_one_site():
    query = jax.ShapeDtypeStruct((2, 2048, 4, 16), "float32")

    def attend(query, **options):
        return jdrop.dot_product_attention(query, query, query, dropout_key=KEY, **options)

    assert facts(attend, query, dropout_rate=0.1) == [((2, 4, 2048, 2048), 0.1, "jdrop")]


def drop(key, x, p):
    return jnp.where(bernoulli(key, p, x.shape), x, 0)


def scanned(key, x, p):
    return lax.scan(lambda x, key: (drop(key, x, p), None), x, jax.random.split(key, 3))[0]


WRAPPED = {
    "jit": jax.jit(drop),
    "remat": jax.checkpoint(drop),
    "scan": scanned,
    "grad of scan": lambda key, x, p: jax.grad(lambda x: scanned(key, x, p).sum())(x),
    "while": lambda key, x, p: lax.while_loop(jnp.all, lambda x: drop(key, x, p), x),
    "cond": lambda key, x, p: lax.cond(x.any(), drop, lambda key, x, p: x, key, x, p),
    "vmap": lambda key, x, p: jax.vmap(drop, (0, None, None))(jax.random.split(key, 3), x, p),
    "shard_map": jax.shard_map(drop, mesh=make_mesh(), in_specs=jax.P(), out_specs=jax.P()),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_constant_rate_is_followed_through_transforms(name):
    def constant(key, x):
        return WRAPPED[name](key, x, 1 - lax.stop_gradient(jnp.float32(0.25)))

    assert facts(constant, KEY, X) == [(X.shape, 0.25, "jax.random")]
    assert facts(jdrop.convert(constant), KEY, X) == [(X.shape, 0.25, "jdrop")]
    assert facts(WRAPPED[name], KEY, X, jnp.float32(0.75)) == [(X.shape, None, "jax.random")]


def test_a_rate_that_a_loop_changes_is_traced():
    def fn(key):
        return lax.scan(lambda p, _: (p / 2, bernoulli(key, p)), 0.5, length=3)

    assert facts(fn, KEY) == [((), None, "jax.random")]


def test_a_converted_tiny_probability():
    assert facts(jdrop.convert(bernoulli), KEY, 1e-9) == [((), 1 - 1e-9, "jdrop")]


def test_nothing_runs():
    def fn(key, x):
        jax.debug.callback(pytest.fail, "it ran")
        return drop(key, x, 0.5)

    huge = jax.ShapeDtypeStruct((2**20, 2**20), "float32")
    assert facts(fn, KEY, huge) == [(huge.shape, 0.5, "jax.random")]


def test_the_mark_lowers_to_nothing():
    marked = jax.jit(functools.partial(mark_site, shape=(3,)))
    assert "stablehlo." not in marked.lower(jax.random.key_data(KEY), 0.5).as_text()


def test_linen_paths():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.1, deterministic=False)(nn.Dropout(0.1, name="first")(x, False))

    model = nn.Sequential([Block(), Block()])
    assert paths(model.apply, {}, X, rngs={"dropout": KEY}) == [
        f"Sequential/layers_{block}/{name}" for block in range(2) for name in ("first", "Dropout_0")
    ]


def test_nnx_paths_and_the_model_is_unchanged():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.theirs = nnx.Dropout(0.1, rngs=rngs)
            self.ours = jdrop.nnx.Dropout(0.2, rngs=rngs)

        def __call__(self, x):
            return self.ours(self.theirs(x))

    model = nnx.Sequential(Block(nnx.Rngs(0)), Block(nnx.Rngs(1)))
    want = [f"Sequential/layers/{i}/{name}" for i in range(2) for name in ("theirs", "ours")]
    assert paths(model, X) == paths(lambda model: model(X), model) == want
    assert facts(model, X) == [(X.shape, 0.1, "jax.random"), (X.shape, 0.2, "jdrop")] * 2
    assert model.layers[0].theirs.rngs.count[...] == 0


def test_table():
    def fn(key, rate):
        with jax.named_scope("<b>"):
            return bernoulli(key, 0.9, (4, 32)), jdrop.draw_mask(key, 8, rate)

    found = jdrop.sites(fn, KEY, jnp.float32(0.5))
    head, *rows = str(found).splitlines()
    assert head.split() == ["where", "shape", "rate", "drawn_by"]
    assert [row[head.index("rate") :].split() for row in rows] == [
        ["0.1", "jax.random"],
        ["traced", "jdrop"],
    ]
    page = found._repr_html_()
    assert page.count("<tr>") == 3 and "&lt;b&gt;" in page and "<b>" not in page
    assert repr(jdrop.sites(jnp.sin, X)) == "No dropout sites."
