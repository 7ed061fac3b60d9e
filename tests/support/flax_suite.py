"""What NNX's and Linen's modules must both do. Each test file subclasses `Suite`."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jdrop
from tests.support import KEY, collectives, lower_for_accelerators, make_mesh, mesh_kinds, place

X = np.random.default_rng(0).uniform(1, 2, (8, 6, 6, 32)).astype(np.float32)
ROWS = np.ones((8, 64), np.float32)
SEQUENCES = np.random.default_rng(1).normal(size=(3, 5, 6)).astype(np.float32)

# Each module, its function, and options that are not the defaults.
LAYERS = {
    "Dropout": (jdrop.dropout, {"broadcast_dims": (1,), "scaling": "inference"}),
    "ChannelDropout": (jdrop.channel_dropout, {"channel_axis": 1}),
    "DropPath": (jdrop.drop_path, {}),
    "RecurrentDropout": (jdrop.recurrent_dropout, {"time_axis": 2}),
    "AlphaDropout": (jdrop.alpha_dropout, {"broadcast_dims": [1, 2]}),
    "GaussianDropout": (jdrop.gaussian_dropout, {"broadcast_dims": (-1,)}),
    "DropBlock": (jdrop.drop_block, {"block_size": 2, "channel_axis": 1}),
    "TokenDropout": (jdrop.token_dropout, {"num_prefix_tokens": 1}),
    "Zoneout": (jdrop.zoneout, {}),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def inputs_of(name, x=X):
    return {"Zoneout": (-x, x), "TokenDropout": (x[:, :, 0],)}.get(name, (x,))


def assert_trees_equal(actual, expected):
    jax.tree.map(functools.partial(assert_array_equal, strict=True), actual, expected)


def distinct(masks):
    return len({np.asarray(mask).tobytes() for mask in masks})


class Suite:
    """A subclass gives `api` and the two methods that hide Flax's two styles."""

    api = None

    def layer(self, name, rate, key, **options):
        """A callable layer in training, whose stream is seeded by `key`."""
        raise NotImplementedError

    def first_key(self, key):
        """The key that Flax's own Dropout would draw first from that seed."""
        raise NotImplementedError

    @each_layer
    def test_a_module_is_its_function_under_flaxs_key(self, name):
        (function, options), inputs = LAYERS[name], inputs_of(name)
        expected = function(self.first_key(KEY), *inputs, 0.5, **options)
        layer = functools.partial(self.layer, name, key=KEY, **options)
        assert_trees_equal(layer(0.5)(*inputs, return_mask=True), expected)
        assert_trees_equal(layer(0.1)(*inputs, rate=0.5), expected[0])
        evaluated = function(None, *inputs, 0.5, deterministic=True, **options)
        unseeded = self.layer(name, 0.5, None, **options)
        assert_trees_equal(unseeded(*inputs, deterministic=True, return_mask=True), evaluated)

    @each_layer
    def test_lowers_for_accelerators_in_both_modes_of_autodiff(self, name):
        def loss(key, x, forward_mode):
            layer = self.layer(name, 0.5, key, forward_mode=forward_mode, **LAYERS[name][1])
            return layer(*inputs_of(name, x)).sum()

        def derivatives(key, x):
            forward = jax.jvp(lambda x: loss(key, x, True), (x,), (x,))
            return jax.grad(loss, 1)(key, x, False), forward

        lower_for_accelerators(derivatives, KEY, X)

    @each_layer
    def test_axis_name_reaches_the_function(self, name):
        layer = self.layer(name, 0.5, KEY, axis_name="nowhere", **LAYERS[name][1])
        with pytest.raises(ValueError, match="axis_name names 'nowhere'"):
            layer(*inputs_of(name))

    def test_shortcuts_need_no_key_and_return_the_input_itself(self):
        integers = jnp.arange(4)
        assert self.layer("Dropout", 0.0, None)(integers) is integers
        assert self.layer("Dropout", 0.5, None)(integers, deterministic=True) is integers
        assert_array_equal(self.layer("Dropout", 1.0, None)(ROWS), 0 * ROWS)

    def test_a_traced_rate_and_flag_compile_once(self):
        traces = []

        @jax.jit
        def step(rate, flag):
            traces.append(None)
            return self.layer("Dropout", 0.0, KEY)(ROWS, rate=rate, deterministic=flag)

        for rate in (0.0, 0.25, 1.0):
            expected, _ = jdrop.dropout(self.first_key(KEY), ROWS, rate)
            assert_array_equal(step(rate, False), expected)
            assert_array_equal(step(rate, True), ROWS)
        assert len(traces) == 1

    def test_bad_arguments_are_named(self):
        with pytest.raises(ValueError, match=r"rate must be from 0 to 1, got 1\.5"):
            self.layer("Dropout", 1.5, KEY)(ROWS)
        with pytest.raises(ValueError, match="scaling must be one of"):
            self.layer("Dropout", 0.5, KEY, scaling="test")(ROWS)
        with pytest.raises(ValueError, match="broadcast_dims names axis 2"):
            self.layer("Dropout", 0.5, KEY, broadcast_dims=(2,))(ROWS)

    @pytest.mark.parametrize(
        ("name", "option", "value", "error"),
        [
            ("DropPath", "rate", 1.5, ValueError),
            ("DropPath", "deterministic", "no", TypeError),
            ("DropPath", "forward_mode", "no", TypeError),
            ("DropPath", "rng_collection", None, TypeError),
            ("DropPath", "broadcast_dims", (0,), TypeError),
            ("Dropout", "scaling", "test", ValueError),
            ("AlphaDropout", "broadcast_dims", (0.5,), TypeError),
            ("AlphaDropout", "scaling", "train", TypeError),
            ("ChannelDropout", "channel_axis", "last", TypeError),
            ("RecurrentDropout", "time_axis", None, TypeError),
            ("DropBlock", "block_size", 0, ValueError),
            ("TokenDropout", "num_prefix_tokens", -1, ValueError),
        ],
    )
    def test_a_constructor_refuses_a_bad_option(self, name, option, value, error):
        with pytest.raises(error, match=option):
            getattr(self.api, name)(**{"rate": 0.5, option: value})

    @each_layer
    def test_a_module_takes_every_option_of_its_function(self, name):
        options = inspect.signature(LAYERS[name][0]).parameters.keys()
        fields = {field.name for field in dataclasses.fields(getattr(self.api, name))}
        assert options - {"key", "x", "previous", "new"} <= fields

    def test_options_given_as_lists_and_arrays_become_static(self):
        layer = self.api.DropBlock(0.5, np.array([2]), channel_axis=jnp.int32(1), axis_name=["i"])
        assert (layer.block_size, layer.channel_axis, layer.axis_name) == ((2,), 1, ("i",))
        assert jax.tree.leaves(layer) in ([], [layer])

    @mesh_kinds
    @pytest.mark.parametrize("shared", [(), (0,)])
    def test_jit_on_a_mesh_draws_one_global_mask_with_no_traffic(self, kind, shared):
        def run(x):
            return self.layer("Dropout", 0.5, KEY, broadcast_dims=shared)(x)

        expected, mesh = run(ROWS), make_mesh(kind)
        x = place(ROWS, mesh, "data", "model")
        with jax.set_mesh(mesh):
            compiled = jax.jit(run).lower(x).compile()
            y = compiled(x)
        assert_array_equal(y, expected)
        assert y.sharding.is_equivalent_to(x.sharding, 2)
        assert not collectives(compiled)

    def shard_map(self, function, x, **options):
        mesh = make_mesh()
        specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
        mapped = jax.jit(jax.shard_map(function, mesh=mesh, **specs, **options))
        return np.split(np.asarray(mapped(place(x, mesh, "data"))), 4)

    def test_shard_map_masks_differ_where_the_data_varies(self):
        # The out_specs also prove that the result is the same along "model".
        assert distinct(self.shard_map(lambda x: self.layer("Dropout", 0.5, KEY)(x), ROWS)) == 4

    def test_shard_map_asks_for_axis_name_with_broadcast_axes(self):
        def run(x, **options):
            return self.layer("Dropout", 0.5, KEY, broadcast_dims=(0,), **options)(x)

        with pytest.raises(ValueError, match="axis_name is needed"):
            self.shard_map(run, ROWS)
        assert distinct(self.shard_map(functools.partial(run, axis_name=["data"]), ROWS)) == 4
        assert distinct(self.shard_map(functools.partial(run, axis_name=()), ROWS)) == 1
        assert distinct(self.shard_map(run, ROWS, check_vma=False)) == 1

    @pytest.mark.parametrize(
        "transform", [jax.vmap, functools.partial(jax.pmap, backend="cpu")], ids=["vmap", "pmap"]
    )
    def test_in_vmap_and_pmap_the_key_decides_unless_an_axis_is_named(self, transform):
        def run(key, x):
            named = self.layer("Dropout", 0.5, KEY, axis_name="i")(x)
            return self.layer("Dropout", 0.5, KEY)(x), named, self.layer("Dropout", 0.5, key)(x)

        keys = jax.random.split(KEY, 8)
        same, named, keyed = transform(run, axis_name="i")(keys, ROWS)
        assert (distinct(same), distinct(named)) == (1, 8)
        assert_array_equal(keyed, [self.layer("Dropout", 0.5, key)(ROWS[0]) for key in keys])

    def test_softmax_output_passes_its_options_and_predicts_without_labels(self):
        options = {"axis": 1, "ignore_label": 2, "smoothing": 0.1, "reduction": "sum"}
        layer, labels = self.api.SoftmaxOutput(**options), np.arange(18).reshape(3, 6) % 5
        assert_trees_equal(
            layer(SEQUENCES, labels), jdrop.softmax_output(SEQUENCES, labels, **options)
        )
        probs, loss = layer(SEQUENCES)
        assert loss is None
        assert_allclose(probs, jax.nn.softmax(SEQUENCES, axis=1), rtol=1e-6)
        layer = self.api.SoftmaxOutput(axis=1, forward_mode=True)
        lower_for_accelerators(jax.jacfwd(lambda x: layer(x, labels)[1]), SEQUENCES)
