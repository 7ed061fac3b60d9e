"""The kernels in JAX's interpreter, which raises on a race. On a Hopper GPU they run there."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jdrop._attention.mosaic_gpu import slab
from tests.support import attention_suite, normal
from tests.support.attention import soft_cap
from tests.support.attention_suite import SHAPES, BackEndSuite

ON_CPU = jax.default_backend() == "cpu"
if ON_CPU and jax.__version_info__ < (0, 12, 1):
    pytest.skip("This interpreter has no matrix instruction.", allow_module_level=True)

import jax.experimental.pallas.mosaic_gpu as plgpu  # noqa: E402

ONE_HEAD = {"batch": 1, "heads": 1, "key_heads": 1}
needs_simulated_devices = pytest.mark.skipif(not ON_CPU, reason="It needs simulated devices.")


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


def use_smaller_mesh(monkeypatch, shape):
    """The interpreter needs a free device thread, and deadlocks if all eight run a kernel."""

    def make_mesh(kind=AxisType.Explicit):
        devices = jax.devices()[: math.prod(shape)]
        return jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=devices)

    monkeypatch.setattr(attention_suite, "make_mesh", make_mesh)


class TestKernels(BackEndSuite):
    implementation, dtype, tolerance = "mosaic_gpu", jnp.bfloat16, 1.5e-2
    queries, keys, depth = 70, 197, 64
    takes_arrays_in_score_fn = False

    # Each example and head takes the interpreter a while, so test_slabs.py has the wide shapes.
    @pytest.mark.parametrize("name", list(SHAPES)[:5] if ON_CPU else SHAPES)
    def test_shape(self, name):
        super().test_shape(name)

    # test_partitioning.py has Auto meshes, which the interpreter cannot be split on.
    @needs_simulated_devices
    def test_sharded_batch_and_heads_need_no_collective(self, monkeypatch):
        use_smaller_mesh(monkeypatch, (2, 2))
        super().test_sharded_batch_and_heads_need_no_collective(AxisType.Explicit)

    @needs_simulated_devices
    def test_a_split_sequence_has_the_mask_of_one_device(self, monkeypatch):
        use_smaller_mesh(monkeypatch, (2, 1))
        super().test_a_split_sequence_has_the_mask_of_one_device(keys_too=True)

    @needs_simulated_devices
    def test_shard_map_gives_each_shard_its_mask_unless_it_is_broadcast(self, monkeypatch):
        use_smaller_mesh(monkeypatch, (4, 1))
        super().test_shard_map_gives_each_shard_its_mask_unless_it_is_broadcast(shared=False)

    def test_enough_tiles_to_reuse_every_slot(self):
        self.assert_matches(self.operands(queries=600, keys=650, **ONE_HEAD), is_causal=True)

    @pytest.mark.parametrize(("depth", "value_depth"), [(128, 128), (64, 128)])
    def test_deep_heads_in_float16(self, depth, value_depth):
        self.dtype, self.tolerance = np.float16, 2e-3
        sizes = ONE_HEAD | {"heads": 2, "queries": 197, "keys": 300}
        self.assert_matches(self.operands(depth=depth, value_depth=value_depth, **sizes))

    @pytest.mark.parametrize("bias_shape", [(300, 270), (270,)])
    def test_several_slabs(self, patch, bias_shape):
        patch(slab, "_budget", lambda call: 1)
        args = [*self.operands(queries=300, keys=270, **ONE_HEAD), normal(*bias_shape)]
        self.assert_matches(args, local_window_size=(150, 20), score_fn=soft_cap)

    def test_every_weight_has_the_streams_decision(self):
        # With equal weights and one-hot operands, each decision has an entry of its own.
        zeros, ones = np.zeros((1, 128, 1, 128), self.dtype), np.eye(128, dtype=self.dtype)
        ones = ones.reshape(zeros.shape)
        attend = functools.partial(self.attention, zeros, zeros)
        out, pull_back = jax.vjp(attend, ones)
        keep = attention_suite.dense(*map(np.float32, (zeros, zeros, ones)))[0, :, 0] > 0
        assert 0.7 < keep.mean() < 0.8
        np.testing.assert_array_equal(out[0, :, 0] > 0, keep)
        np.testing.assert_array_equal(pull_back(ones)[0][0, :, 0] > 0, keep.T)

    def test_huge_logits_and_a_negative_scale(self):
        args = self.operands(**ONE_HEAD)
        got = self.attention(*args, scale=-3e9)
        self.assert_close([got], [attention_suite.dense(*map(np.float32, args), scale=-3e9)])

    def test_a_mask_of_keys_for_each_head_of_a_group(self):
        mask = normal(1, 4, 1, self.keys) > np.float32([-9, 0, 1, 9]).reshape(4, 1, 1)
        self.assert_matches(self.operands(batch=1, heads=4), mask=mask)

    @pytest.mark.usefixtures("x64")
    def test_with_64_bit_types_enabled(self):
        args = [*self.operands(**ONE_HEAD), normal(self.queries, self.keys)]
        self.assert_matches(args, is_causal=True, query_offset=100)
