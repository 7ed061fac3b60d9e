"""What a converted function takes and gives, what it keeps between calls, and what it refuses."""

import dataclasses
import functools
import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.random import bernoulli

import jdrop
from tests.support import KEY, ROOT, assert_same, normal

pytestmark = pytest.mark.filterwarnings("error:jdrop")
X = normal(4, 32)
KEEP = jdrop.draw_mask(KEY, X.shape, 0.25).unpack()


def drop(key, x, rate=0.25):
    return jnp.where(bernoulli(key, 1 - rate, x.shape), x, 0)


@dataclasses.dataclass(eq=False)
class Settings:
    rate: float = 0.25
    key: object = None

    def apply(self, key, x):
        return drop(key, x, self.rate)


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_what_is_not_an_array_passes_through():
    others = ["text", None, 3, np.bool_(True), {1, 2}, Settings(), np.array(["a"]), jax.nn.relu]

    def fn(x, others, *, fn):
        assert isinstance(others[2], int) and others[3]
        return {"y": fn(KEY, x), "others": others, "constant": np.ones(2, "float32")}

    result = jdrop.convert(fn)(X, others, fn=drop)
    assert all(a is b for a, b in zip(result["others"], others, strict=True))
    assert_same([result["y"], result["constant"]], [np.where(KEEP, X, 0), np.ones(2, "float32")])


def test_the_signature_is_kept():
    y = jax.jit(jdrop.convert(drop), static_argnames="rate")(KEY, X, 0.25)
    assert_same(y, np.where(KEEP, X, 0))


@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit], ids=["bare", "jit"])
def test_a_repeated_call_compiles_nothing(outer, compilations):
    def fn(x, key, activation=jax.nn.relu):
        return lax.scan(lambda _, x: (None, activation(drop(key, x))), None, x)[1].sum()

    run = outer(jdrop.convert(functools.partial(fn, activation=jax.nn.relu)))
    other_key = jax.random.key(1)
    run(X, KEY)
    assert compilations
    compilations.clear()
    run(X + 1, other_key)
    assert not compilations


def test_no_trace_is_stale():
    settings = Settings()
    by_argument = jdrop.convert(lambda settings: settings.apply(KEY, X))
    by_method = jdrop.convert(settings.apply)
    by_partial = jdrop.convert(functools.partial(Settings.apply, settings))
    for settings.rate in (0.25, 0.5):
        want = np.where(jdrop.draw_mask(KEY, X.shape, settings.rate).unpack(), X, 0)
        assert_same([by_argument(settings), by_method(KEY, X), by_partial(KEY, X)], [want] * 3)

    echo = jdrop.convert(lambda value: (repr(value), bernoulli(KEY)))
    values = (1, True, 1.0, 0.0, -0.0)
    assert [echo(value)[0] for value in values] == list(map(repr, values))


def test_closed_over_tracers_get_gradients():
    gradient = jax.jit(jax.grad(lambda x: jdrop.convert(lambda: drop(KEY, x).sum())()))(X)
    assert_same(gradient, KEEP.astype("float32"))


def test_nothing_outlives_the_converted_function():
    big = jnp.ones((4, 32))
    alive = weakref.ref(big)
    jdrop.convert(jax.jit(functools.partial(drop, x=big)))(KEY)
    del big
    gc.collect()
    assert alive() is None


def advance(state):
    state["key"], key = jax.random.split(state["key"])
    return bernoulli(key)


def advance_attribute(settings):
    return advance(vars(settings))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: jdrop.convert(lambda model: model(X))(model),
        lambda model: jdrop.convert(model)(X),
        lambda model: jdrop.convert(model.__call__)(X),
        lambda model: jdrop.convert(lambda: model(X))(),
        lambda model: jdrop.convert(nnx.jit(lambda model: model(X)))(model),
        lambda model: nnx.jit(jdrop.convert(lambda model: model(X)))(model),
        lambda model: jdrop.convert(lambda *, rngs: model(X, rngs=rngs))(rngs=nnx.Rngs(0)),
        lambda _: jdrop.convert(advance)({"key": KEY}),
        lambda _: jdrop.convert(lambda keys: bernoulli(keys.pop()))([KEY, KEY]),
    ],
)
def test_a_changed_argument_raises(call):
    with pytest.raises(ValueError, match=r"must be pure.*jdrop\.nnx\.convert"):
        call(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))


def test_a_changed_object_raises_and_is_left_as_it_was():
    settings = Settings(key=KEY)
    for fn, args in ((advance_attribute, [settings]), (lambda: advance_attribute(settings), [])):
        with pytest.raises(ValueError, match="changes an array in a Settings"):
            jdrop.convert(fn)(*args)
        assert len(jdrop.sites(fn, *args)) == 1
        assert settings.key is KEY


def test_an_nnx_model_whose_state_is_returned():
    def step(graph, state, x):
        model = nnx.merge(graph, state, copy=True)
        return model(x), nnx.state(model)

    graph, state = nnx.split(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    first, state = jdrop.convert(step)(graph, state, X)
    second, _ = jdrop.convert(step)(graph, state, X)
    assert ((first == 0) != (second == 0)).any()


def test_bad_functions():
    with pytest.raises(TypeError, match="fn must be callable, got 3"):
        jdrop.convert(3)
    with pytest.raises(TypeError, match="inside a Settings, which is not a pytree"):
        jdrop.convert(lambda key: Settings(key=bernoulli(key)))(KEY)


def test_flax_is_not_needed():
    program = (
        "import sys, jax, jdrop; key = jax.ShapeDtypeStruct((2,), 'uint32');"
        "assert len(jdrop.sites(jdrop.convert(jax.random.bernoulli), key)) == 1;"
        "assert 'flax' not in sys.modules;"
        "jax.config.update('jax_num_cpu_devices', 2)"  # It raises once a back end has started.
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
