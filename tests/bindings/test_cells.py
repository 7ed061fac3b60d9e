"""The RNN cell wrappers of NNX and Linen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jdrop.linen
import jdrop.nnx
from jdrop._bindings.cells import CellCarry
from tests.support import (
    KEY,
    allow_promotion,
    assert_close,
    collectives,
    lower_for_accelerators,
    make_mesh,
    mesh_kinds,
    normal,
    place,
)
from tests.support.flax_suite import SEQUENCES, distinct

HIDDEN = 8
WRAPPERS = ["ZoneoutCell", "RecurrentDropoutCell"]
each_wrapper = pytest.mark.parametrize("name", WRAPPERS)
# Step t's input is t + 1 everywhere, so a state that copies it shows when it was last taken.
COUNTING = np.arange(1, 4, dtype=np.float32)[None, :, None] * np.ones((2, 3, 8), np.float32)


def random_like(shapes):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda s: random.uniform(-0.5, 0.5, s.shape).astype(s.dtype), shapes)


def digits(tree):
    return ["".join(str(int(value)) for value in np.ravel(leaf)) for leaf in jax.tree.leaves(tree)]


def state_of(carry):
    """The innermost cell's carry."""
    return state_of(carry.state) if isinstance(carry, CellCarry) else carry


class NNXFunctionCell(nnx.RNNCellBase):
    num_feature_axes = 1

    def __init__(self, step, start):
        self.step, self.start = step, start

    def initialize_carry(self, input_shape, rngs=None):
        return self.start(input_shape)

    def __call__(self, carry, inputs):
        return self.step(carry, inputs)


class LinenFunctionCell(nn.RNNCellBase):
    step: object
    start: object
    num_feature_axes = 1

    @nn.nowrap
    def initialize_carry(self, rng, input_shape):
        return self.start(input_shape)

    def __call__(self, carry, inputs):
        return self.step(carry, inputs)


class NNX:
    """Hides the two styles of Flax, with `Linen`. A wrapper is `(name, rate, options)`."""

    function_cell = NNXFunctionCell

    @staticmethod
    def cell(kind):
        """One of Flax's cells, and parameters for it."""
        options = {"residual": True} if kind == "SimpleCell" else {}
        cell = nnx.eval_shape(lambda: getattr(nnx, kind)(6, HIDDEN, **options, rngs=nnx.Rngs(0)))
        return cell, random_like(nnx.state(cell))

    @staticmethod
    def run(cell, wrappers, params, key, x, start=None, lengths=None, control=lambda api, m: m):
        """`(carry, outputs)`. `start` changes the innermost cell's first carry."""
        cell = nnx.merge(nnx.graphdef(cell), params, copy=True)
        rngs = None if key is None else nnx.Rngs(dropout=key)
        for name, rate, options in wrappers:
            cell = getattr(jdrop.nnx, name)(cell, rate, rngs=rngs, **options)
        rnn = control(jdrop.nnx, nnx.RNN(cell, return_carry=True))
        first = rnn.cell.initialize_carry(x[:, 0].shape, nnx.Rngs(0))
        return rnn(x, initial_carry=with_state(first, start), seq_lengths=lengths)


class Linen:
    function_cell = LinenFunctionCell

    @staticmethod
    def cell(kind):
        *lifts, kind = kind.split()
        kind = getattr(nn, kind)
        for lift in lifts:
            kind = getattr(nn, lift)(kind)
        shapes = jax.eval_shape(nn.RNN(kind(HIDDEN)).init, KEY, SEQUENCES)["params"]["cell"]
        return kind(HIDDEN), random_like(shapes)

    @staticmethod
    def run(cell, wrappers, params, key, x, start=None, lengths=None, control=lambda api, m: m):
        for name, rate, options in wrappers:
            cell, params = getattr(jdrop.linen, name)(cell, rate, **options), {"cell": params}

        def forward(rnn):
            first = rnn.cell.initialize_carry(jax.random.key(0), x[:, 0].shape)
            return rnn(x, initial_carry=with_state(first, start), seq_lengths=lengths)

        rnn = control(jdrop.linen, nn.RNN(cell, return_carry=True))
        rngs = {} if key is None else {"dropout": key}
        return rnn.apply({"params": {"cell": params}}, rngs=rngs, method=forward)


def with_state(carry, change):
    if change is None:
        return carry
    if isinstance(carry, CellCarry):
        return carry._replace(state=with_state(carry.state, change))
    return jax.tree.map(change, carry)


both_apis = pytest.mark.parametrize("api", [NNX, Linen])


def rnn(api, kind, *wrappers, **options):
    """`(params, run)`, where `run(params, key, x)` gives `(carry, outputs)`."""
    with allow_promotion():
        cell, params = api.cell(kind)
    return params, functools.partial(api.run, cell, wrappers, **options)


def run_function(api, step, start=jnp.zeros, rate=0.5, x=COUNTING, **options):
    """The last state and the outputs of a `ZoneoutCell` round a function."""
    wrappers = [("ZoneoutCell", rate, {})]
    carry, outputs = api.run(api.function_cell(step, start), wrappers, {}, KEY, x, **options)
    return state_of(carry), outputs


def two_zeros(shape):
    return jnp.zeros(shape), jnp.zeros(shape)


def twice(_, x):
    h = jnp.abs(x)
    return h, h


own_derivative = jax.custom_jvp(twice)
own_derivative.defjvp(lambda primals, tangents: (twice(*primals), (tangents[1], tangents[1])))


@both_apis
class TestZoneout:
    def test_units_are_held_afresh_at_each_step(self, api):
        params, run = rnn(api, "GRUCell", ("ZoneoutCell", 0.25, {}))
        outputs = np.asarray(jax.jit(run)(params, KEY, normal(16, 40, 6))[1])
        held = outputs[:, 1:] == outputs[:, :-1]
        assert abs(held.mean() - 0.25) < 4 * np.sqrt(0.25 * 0.75 / held.size)
        assert (distinct(held), distinct(held.swapaxes(0, 1))) == (16, 39)

    def test_masks_are_the_first_releases(self, api):
        state, _ = run_function(api, lambda _, x: ((x + 0, x * 1), x), two_zeros)
        released = {
            NNX: ["3322231113120303", "2333213302033323"],
            Linen: ["3333023332323032", "2222323333132232"],
        }
        assert digits(state) == released[api]

    @pytest.mark.parametrize(
        "step",
        [
            jax.jit(twice),
            jax.checkpoint(twice),
            jax.vmap(jax.jit(twice), in_axes=1, out_axes=1),
            own_derivative,
            lambda h, x: jax.lax.cond(True, twice, lambda h, _: (h, h), h, x),
            lambda _, x: (jnp.abs(x), jnp.abs(x)),
        ],
        ids=["jit", "remat", "vmap", "custom_jvp", "cond", "computed twice"],
    )
    def test_an_output_that_is_the_state_follows_it(self, api, step):
        state, outputs = run_function(api, step)
        assert_array_equal(outputs[:, -1], state)
        assert_array_equal(outputs, run_function(api, twice)[1])
        assert (outputs != COUNTING).any()

    def test_an_output_that_only_happens_to_equal_the_state_does_not(self, api):
        def step(_, x):
            return x, {"own": jnp.abs(x), "half": jax.lax.cond(True, lambda: x, lambda: -x), "h": x}

        state, outputs = run_function(api, step)
        assert_array_equal([outputs["own"], outputs["half"]], [COUNTING] * 2)
        assert_array_equal(outputs["h"][:, -1], state)

    def test_one_value_in_two_leaves_of_the_state_keeps_both_histories(self, api):
        def start(shape):
            return jnp.full(shape, -1.0), jnp.full(shape, -2.0)

        state, outputs = run_function(api, lambda _, x: ((x, x), x), start, rate=1.0)
        assert [np.unique(leaf).tolist() for leaf in (*state, outputs)] == [[-1], [-2], [-2]]

    def test_a_state_with_integers_and_with_no_batch_axis(self, api):
        def step(state, x):
            return {"count": state["count"] + 1, "stack": jnp.stack([x] * 5)}, x

        def start(shape):
            return {"count": jnp.int32(0), "stack": jnp.zeros((5, *shape))}

        state, _ = run_function(api, step, start)
        assert state["count"] == 3
        assert distinct(state["stack"]) == 5
        assert np.unique(state["stack"]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("lift", [nn.remat, nn.jit])
def test_linen_zoneout_reaches_the_output_of_a_lifted_cell(lift):
    cell = lift(LinenFunctionCell)(twice, jnp.zeros)
    carry, outputs = Linen.run(cell, [("ZoneoutCell", 0.5, {})], {}, KEY, COUNTING)
    assert_array_equal(outputs[:, -1], carry.state)
    assert (outputs != COUNTING).any()
    params, run = rnn(Linen, f"{lift.__name__} GRUCell", ("ZoneoutCell", 1.0, {}))
    assert not run(params, None, SEQUENCES)[1].any()


def test_linen_zoneout_steps_a_cell_with_variables_and_keys_once():
    class Counting(nn.RNNCellBase):
        @nn.compact
        def __call__(self, h, x):
            steps = self.variable("counts", "steps", lambda: 0)
            steps.value += 1
            return x, jax.random.key_data(self.make_rng("noise"))

    def run(rate):
        def two_steps(cell):
            carry = CellCarry(COUNTING[0], jax.random.split(KEY, 3))
            return cell(carry, COUNTING[0])[1], cell(carry, COUNTING[0])[1]

        cell = jdrop.linen.ZoneoutCell(Counting(), rate)
        return cell.apply({}, rngs={"noise": KEY}, mutable="counts", method=two_steps)

    keys, variables = run(0.5)
    assert variables == {"counts": {"cell": {"steps": 2}}}
    assert_array_equal(keys, run(0.0)[0])


def test_nnx_zoneout_steps_a_cell_with_a_stream_once():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    class Cell(nnx.RNNCellBase):
        def __init__(self):
            self.dropout = dropout

        @nnx.jit
        def __call__(self, h, x):
            return twice(h, self.dropout(x))

    h, outputs = jdrop.nnx.ZoneoutCell(Cell(), 1.0)(-COUNTING, COUNTING)
    assert dropout.rngs.count[...] == 1
    assert_array_equal([h, outputs], [-COUNTING] * 2)


class TestRecurrentDropout:
    @pytest.mark.parametrize(
        "api, kind",
        [
            *[(NNX, kind) for kind in ("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell")],
            *[(Linen, kind) for kind in ("LSTMCell", "OptimizedLSTMCell", "MGUCell", "SimpleCell")],
            *[(Linen, kind) for kind in ("remat GRUCell", "jit GRUCell")],
        ],
    )
    @allow_promotion()
    def test_it_reaches_only_the_kernels(self, api, kind):
        """A mask held over time is the same as scaling rows of the kernels, for each example."""
        wrapper = ("RecurrentDropoutCell", 0.5, {"recurrent_rate": 0.25})
        (params, run), (_, bare) = rnn(api, kind, wrapper), rnn(api, kind)
        carry, outputs = jax.jit(run)(params, KEY, SEQUENCES)

        def one_example(x, input_mask, hidden_mask):
            def scale(value):
                if value.ndim == 1:
                    return value
                is_input = len(value) == len(input_mask)
                return value * (input_mask / 0.5 if is_input else hidden_mask / 0.75)[:, None]

            return bare(jax.tree.map(scale, params), KEY, x[None])

        state, expected = jax.jit(jax.vmap(one_example))(SEQUENCES, *carry.noise)
        assert_allclose(outputs, expected[:, 0], atol=1e-6)
        jax.tree.map(lambda a, b: assert_allclose(a, b[:, 0], atol=1e-6), carry.state, state)
        assert distinct(np.concatenate(carry.noise, axis=1)) == len(SEQUENCES)

    def test_masks_are_the_first_releases(self):
        cell = nnx.eval_shape(lambda: nnx.SimpleCell(8, 8, rngs=nnx.Rngs(0)))
        cell = jdrop.nnx.RecurrentDropoutCell(cell, 0.5, rngs=nnx.Rngs(dropout=KEY))
        noise = cell.initialize_carry((2, 8), nnx.Rngs(0)).noise
        assert digits(noise) == ["0100101000101011", "0011110000011100"]
        model = nn.RNN(jdrop.linen.RecurrentDropoutCell(nn.SimpleCell(8), 0.5))
        carry = model.apply(
            {}, rngs={"dropout": KEY}, method=lambda rnn: rnn.cell.initialize_carry(KEY, (2, 8))
        )
        assert digits(carry.noise) == ["0110001010001101", "0000111101000110"]

    @both_apis
    def test_it_refuses_a_cell_that_it_cannot_see_into(self, api):
        def run(control=lambda api, model: model, **options):
            wrappers = ("ZoneoutCell", 0.25, {}), ("RecurrentDropoutCell", 0.25, options)
            params, run = rnn(api, "GRUCell", *wrappers, control=control)
            return jax.eval_shape(run, params, KEY, SEQUENCES)[1]

        assert run(recurrent_rate=0).shape == (3, 5, HIDDEN)
        with pytest.raises(TypeError, match=r"cell is a ZoneoutCell.*recurrent_rate=0"):
            run()
        with pytest.raises(TypeError, match="cell is a ZoneoutCell"):
            run(lambda api, model: api.with_dropout(model, rate=0.5), recurrent_rate=0)

    def test_nnx_masks_are_fresh_for_each_batch(self):
        rngs = nnx.Rngs(0)
        with allow_promotion():
            cell = nnx.SimpleCell(6, 4, rngs=rngs)
        model = nnx.RNN(jdrop.nnx.RecurrentDropoutCell(cell, 0.5, rngs=rngs))
        forward = nnx.jit(lambda model: model(SEQUENCES))
        assert distinct([forward(model), forward(model)]) == 2
        model.eval()
        assert distinct([forward(model), forward(model)]) == 1

    @allow_promotion()
    def test_it_wants_its_own_carry(self):
        cell = jdrop.linen.RecurrentDropoutCell(nn.ConvLSTMCell(2, (3,)), 0.5)
        start = functools.partial(jax.eval_shape, cell.init_with_output, KEY)
        carry = cell.initialize_carry(KEY, SEQUENCES.shape)
        assert start(carry, SEQUENCES)[0][1].shape == (3, 5, 2)
        with pytest.raises(TypeError, match=r"initialize_carry.*_replace"):
            start(carry.state, SEQUENCES)
        with pytest.raises(ValueError, match="made with dropout off"):
            start(cell.clone(deterministic=True).initialize_carry(KEY, SEQUENCES.shape), SEQUENCES)


@both_apis
class TestBothWrappers:
    @each_wrapper
    def test_in_evaluation_it_is_the_bare_cell(self, api, name):
        params, run = rnn(api, "LSTMCell", (name, 0.5, {"deterministic": True}))
        expected = jax.jit(rnn(api, "LSTMCell")[1])(params, None, SEQUENCES)[1]
        assert_array_equal(jax.jit(run)(params, None, SEQUENCES)[1], expected)

    @each_wrapper
    def test_in_evaluation_it_exports_with_a_symbolic_batch(self, api, name):
        params, run = rnn(api, "GRUCell", (name, 0.5, {"deterministic": True}))
        forward = jax.jit(lambda x: run(params, None, x)[1])
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5, 6"), np.float32)
        assert_close(jax.export.export(forward)(x).call(SEQUENCES), forward(SEQUENCES))

    def test_nested_they_follow_the_key_and_seq_lengths_and_lower(self, api):
        wrappers = ("RecurrentDropoutCell", 0.25, {}), ("ZoneoutCell", 0.25, {})
        lengths = np.array([5, 2, 3])
        params, run = rnn(api, "LSTMCell", *wrappers, lengths=lengths)
        carry, outputs = jax.jit(run)(params, KEY, SEQUENCES)
        other, _ = jax.jit(run)(params, jax.random.key(1), SEQUENCES)
        _, h, *masks = jax.tree.leaves(carry)[:4]
        assert_array_equal(h, outputs[np.arange(3), lengths - 1])
        assert distinct([masks[1], jax.tree.leaves(other)[3]]) == 2
        gradient = jax.grad(lambda params, key: run(params, key, SEQUENCES)[1].sum())
        lower_for_accelerators(gradient, params, KEY)

    @each_wrapper
    @mesh_kinds
    def test_a_sharded_batch_has_the_same_masks_and_no_traffic(self, api, name, kind):
        mesh, x = make_mesh(kind), normal(8, 3, 6)

        def outputs_and_gradient(x, start=None):
            params, run = rnn(api, "LSTMCell", (name, 0.5, {}), start=start)
            outputs, backward = jax.vjp(lambda x: run(params, KEY, x)[1], x)
            return outputs, *backward(outputs)

        # Flax's own cells need their first carry to be sharded too.
        sharded = functools.partial(outputs_and_gradient, start=lambda h: place(h, mesh, "data"))
        expected, x = jax.jit(outputs_and_gradient)(x), place(x, mesh, "data")
        with jax.set_mesh(mesh):
            compiled = jax.jit(sharded).lower(x).compile()
            results = compiled(x)
        jax.tree.map(assert_close, results, expected)
        assert not collectives(compiled)

    @each_wrapper
    def test_under_jaxs_debugging_modes(self, api, name):
        params, run = rnn(api, "GRUCell", (name, 0.5, {}))

        def gradient():
            return jax.grad(lambda x: run(params, jax.random.key(0), x)[1].sum())(SEQUENCES[:, :2])

        expected = jax.jit(gradient)()
        with jax.debug_nans(True), jax.debug_infs(True), jax.debug_key_reuse(True):
            assert_close(gradient(), expected)
        with jax.checking_leaks(), jax.enable_checks(True), jax.enable_x64():
            assert jax.eval_shape(lambda: gradient()).dtype == np.float32

    @each_wrapper
    def test_the_whole_models_control_reaches_it(self, api, name):
        def outputs(own_rate, **change):
            def control(api, model):
                return api.with_dropout(model, **change)

            params, run = rnn(api, "GRUCell", (name, own_rate, {}), control=control)
            return run(params, KEY, SEQUENCES)[1]

        traced = jax.jit(lambda rate, off: outputs(0.0, rate=rate, off=off))
        assert_close(traced(0.5, False), jax.jit(lambda: outputs(0.5))())
        assert_close(traced(0.5, True), jax.jit(lambda: outputs(0.5, off=True))())
        assert distinct([traced(0.5, False), traced(0.5, True)]) == 2

    @each_wrapper
    def test_bad_arguments_are_named(self, api, name):
        wrapper = getattr(jdrop.nnx if api is NNX else jdrop.linen, name)
        cell = api.function_cell(twice, jnp.zeros)
        with pytest.raises(TypeError, match=r"cell must be a module.*got 0\.5"):
            wrapper(0.5, cell)
        with pytest.raises(ValueError, match="rate must be from 0 to 1"):
            wrapper(cell, 1.5)


def check_recorded(zoneout_mask, input_mask, outputs):
    """Both masks lead with time. The wrappers are round a cell that copies its input."""
    h = np.zeros_like(COUNTING[:, 0])
    masks = zip(zoneout_mask.state.unpack(), input_mask.unpack(), strict=True)
    for step, (taken, kept) in enumerate(masks):
        h = np.where(taken, np.where(kept, 2 * COUNTING[:, step], 0), h)
        assert_array_equal(outputs[:, step], h)


def test_linen_records_each_steps_masks():
    inner = LinenFunctionCell(twice, jnp.zeros)
    cell = jdrop.linen.RecurrentDropoutCell(inner, 0.5, recurrent_rate=0)
    model = nn.RNN(jdrop.linen.ZoneoutCell(cell, 0.5), variable_axes={"intermediates": 0})
    outputs, sown = jdrop.linen.with_masks(model).apply(
        {}, COUNTING, rngs={"dropout": KEY}, mutable="intermediates"
    )
    sown = sown["intermediates"]["cell"]
    check_recorded(sown["mask"][0], sown["cell"]["mask"][0][0], outputs)


def test_nnx_records_each_steps_masks():
    inner, rngs = NNXFunctionCell(twice, jnp.zeros), nnx.Rngs(0)
    cell = jdrop.nnx.RecurrentDropoutCell(inner, 0.5, recurrent_rate=0, rngs=rngs)
    axes = nnx.StateAxes({nnx.Intermediate: 0, ...: nnx.Carry})
    model = nnx.RNN(jdrop.nnx.ZoneoutCell(cell, 0.5, rngs=rngs), state_axes=axes)
    outputs, sown = nnx.capture(jdrop.nnx.with_masks(model), nnx.Intermediate)(COUNTING)
    check_recorded(sown["cell"]["mask"][0], sown["cell"]["cell"]["mask"][0][0], outputs)


@each_wrapper
def test_a_linen_cell_in_shard_map_asks_for_axis_name(name):
    def noise(**options):
        def start():
            cell = getattr(jdrop.linen, name)(nn.SimpleCell(64), 0.5, **options)
            last = jax.tree.leaves(cell.initialize_carry(KEY, (1, 3)))[-1]
            return last if last.dtype == bool else jax.random.key_data(last)

        mapped = jax.shard_map(start, mesh=make_mesh(), in_specs=(), out_specs=jax.P("data"))
        return jax.jit(mapped)()

    with pytest.raises(ValueError, match="axis_name is needed"):
        noise()
    assert distinct(np.asarray(noise(axis_name="data"))) == 4
