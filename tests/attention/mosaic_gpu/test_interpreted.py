"""The kernels in JAX's interpreter, which raises on a race. On a Hopper GPU they run there."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jdrop.linen
import jdrop.nnx
from jdrop._attention import mosaic_gpu, xla
from jdrop._attention.back_end import Call, Cotangents, Dropout, Origin
from jdrop._attention.mosaic_gpu import slab
from jdrop._attention.score_fn import trace
from jdrop._attention.spec import Scoring, Spec, Visibility
from tests.support import KEY, normal, place
from tests.support.attention import dense, soft_cap, with_gradients
from tests.support.attention_suite import SHAPES, BackEndSuite

ON_CPU = jax.default_backend() == "cpu"
if ON_CPU and jax.__version_info__ < (0, 12, 1):
    pytest.skip("This interpreter has no matrix instruction.", allow_module_level=True)

import jax.experimental.pallas.mosaic_gpu as plgpu  # noqa: E402

ONE_HEAD = {"batch": 1, "heads": 1, "key_heads": 1}


@pytest.fixture(autouse=True)
def interpreter():
    with contextlib.ExitStack() as stack:
        if ON_CPU:
            stack.enter_context(
                plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
            )
        yield


@pytest.fixture
def patch(monkeypatch):
    """`monkeypatch.setattr`, for what an earlier or a later trace must not share."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


def by_position(logits, batch, head, query, key):
    logits += (key - query).astype(bool).astype(logits.dtype) / (1 + jnp.abs(logits))
    logits += jnp.where(~(key > 150), jnp.sign(key - 120).astype(logits.dtype), 0)
    return logits + 2.0 ** -(batch + 2 * head).astype(logits.dtype) * jnp.float32(key - query)


class TestKernels(BackEndSuite):
    implementation, dtype, tolerance = "mosaic_gpu", jnp.bfloat16, 1.5e-2
    queries, keys, depth = 70, 197, 64
    takes_arrays_in_score_fn = False

    # Each example and head takes the interpreter a while, so test_slabs.py has the wide shapes.
    @pytest.mark.parametrize("name", list(SHAPES)[:5] if ON_CPU else SHAPES)
    def test_shape(self, name):
        super().test_shape(name)

    # Devices in the interpreter reset each other's state, so it cannot run on several. The next
    # two tests stand in, with test_partitioning.py and test_compiled.py.
    test_sharded_batch_and_heads_need_no_collective = None
    test_a_split_sequence_has_the_mask_of_one_device = None
    test_shard_map_gives_each_shard_its_mask_unless_it_is_broadcast = None

    def test_under_vmap_remat_and_scan(self, monkeypatch):
        if ON_CPU:  # `remat` refuses the interpreter's side effects. test_compiled.py has it.
            monkeypatch.setattr(jax, "checkpoint", lambda function: function)
        super().test_under_vmap_remat_and_scan()

    def test_inside_shard_map(self):
        mesh = jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])
        args, options = self.operands(**ONE_HEAD), {"is_causal": True, "broadcast_dropout": True}
        attend = functools.partial(self.attention, **options)
        run = jax.shard_map(attend, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
        with jax.set_mesh(mesh):
            got = with_gradients(run)(*(place(x, mesh, "data") for x in args))
        self.assert_close(got, with_gradients(dense, **options)(*map(np.float32, args)))

    def test_one_devices_box_of_the_weights(self):
        query, key, value = self.operands(queries=70, keys=100, **ONE_HEAD)
        right = np.full((1, 1, 1, 1), 10, np.int32)
        scoring = Scoring(np.float32(0.1), score_fn=trace(by_position, np.float32))
        rate, shape = np.float32(0.5), (2, 3, 210, 300)
        dropout = Dropout(jax.random.key_data(KEY), rate, 1 / rate, shape)
        origin = Origin(*np.int32([1, 2, 140, 100]))
        call = Call(query, key, value, Spec(Visibility(right=right), scoring), dropout, origin)

        @jax.jit(static_argnums=0)
        def both_passes(back_end, call):
            result = back_end.forward(call)
            wanted = dataclasses.replace(call.spec.scoring, scale=None)
            gradients = back_end.backward(call, result, Cotangents(query, None), wanted)
            return jax.tree.leaves([result, gradients])

        want = both_passes(xla.BACK_END, call)
        self.assert_close(both_passes(mosaic_gpu.BACK_END, call), map(np.float32, want))

    def test_enough_tiles_to_reuse_every_slot(self):
        self.assert_matches(self.operands(queries=600, keys=650, **ONE_HEAD), is_causal=True)

    @pytest.mark.parametrize(("depth", "options"), [(128, {}), (64, {"score_fn": soft_cap})])
    def test_deep_values_in_float16(self, depth, options):
        self.dtype, self.tolerance = np.float16, 2e-3
        sizes = ONE_HEAD | {"heads": 2, "queries": 150, "keys": 140, "value_depth": 128}
        self.assert_matches(self.operands(depth=depth, **sizes), **options)

    @pytest.mark.parametrize(("bias_shape", "heads"), [((300, 270), 1), ((270,), 2)])
    def test_several_slabs(self, patch, bias_shape, heads):
        patch(slab, "_budget", lambda call: 1)
        sizes = ONE_HEAD | {"heads": heads, "queries": 300, "keys": 270}
        args = [*self.operands(**sizes), normal(*bias_shape)]
        self.assert_matches(args, local_window_size=(150, 20), score_fn=soft_cap)

    @pytest.mark.parametrize("heads", [1, 2])
    def test_every_weight_has_the_streams_decision(self, heads):
        # With equal weights and one-hot operands, each decision has an entry of its own.
        ones = np.eye(128, dtype=self.dtype).reshape(1, 128, 1, 128).repeat(heads, 2)
        zeros = np.zeros_like(ones)
        out, pull_back = jax.vjp(functools.partial(self.attention, zeros, zeros), ones)
        keep = np.asarray(dense(*map(np.float32, (zeros, zeros, ones)))[0] > 0)
        assert 0.7 < keep.mean() < 0.8
        np.testing.assert_array_equal(out[0] > 0, keep)
        np.testing.assert_array_equal(pull_back(ones)[0][0] > 0, keep.T)

    @pytest.mark.usefixtures("standard_promotion")
    @pytest.mark.parametrize("library", ["nnx", "linen"])
    def test_a_converted_flax_layer(self, library):
        options = {"dropout_rate": 0.25, "deterministic": False, "decode": False}
        options |= {"broadcast_dropout": False, "dtype": self.dtype}
        x = normal(1, 70, 64)
        mask = nn.make_causal_mask(x[..., 0])

        def run(implementation, x):
            if library == "nnx":
                layer = nnx.MultiHeadAttention(1, 64, rngs=nnx.Rngs(0), **options)
                return jdrop.nnx.convert(layer, implementation=implementation)(x, mask=mask)
            layer = jdrop.linen.convert(
                nn.MultiHeadAttention(1, **options), implementation=implementation
            )
            return layer.apply(variables, x, mask=mask, rngs={"dropout": KEY})

        variables = nn.MultiHeadAttention(1).init(KEY, x)
        kernel, tiles = (functools.partial(run, name) for name in ("mosaic_gpu", "xla"))
        assert "wgmma" in str(jax.make_jaxpr(kernel)(x))
        self.assert_close(with_gradients(kernel)(x), map(np.float32, with_gradients(tiles)(x)))

    def test_huge_logits_and_a_negative_scale(self):
        args = self.operands(**ONE_HEAD)
        got = self.attention(*args, scale=-3e9)
        self.assert_close([got], [dense(*map(np.float32, args), scale=-3e9)])

    def test_a_mask_of_keys_for_each_head_of_a_group(self):
        mask = normal(1, 4, 1, self.keys) > np.float32([-9, 0, 1, 9]).reshape(4, 1, 1)
        self.assert_matches(self.operands(batch=1, heads=4), mask=mask)

    def test_with_64_bit_types_enabled(self, request):
        # The interpreter's threads would not see a context manager.
        jax.config.update("jax_enable_x64", True)
        request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
        args = [*self.operands(**ONE_HEAD), normal(self.queries, self.keys)]
        self.assert_matches(args, is_causal=True, query_offset=100)
