"""The kernels, compiled for an H100 without one. The interpreter accepts some that would not."""

import functools
import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

from tests.support import KEY, collectives, mesh_kinds
from tests.support.attention import alibi, attention, soft_cap

try:
    importlib.metadata.version("jax-cuda13-plugin")
except importlib.metadata.PackageNotFoundError:
    pytest.skip('It needs "jax[cuda13]" and nvidia-cuda-nvdisasm.', allow_module_level=True)

from benchmarks import traffic
from benchmarks.gpu import machine_code
from benchmarks.gpu.machine_code import KERNELS, both_passes
from benchmarks.h100 import ciphers

dropping = functools.partial(both_passes, dropout_rate=0.1)
# Each compiler gives other figures, for Flax too. docs/gpu.md has both versions'.
HAS_BUDGETS = jax.__version__ == "0.11.2"


def arrays(tokens, depth, dtype="bfloat16", examples=2, heads=4, key_heads=None):
    query = jax.ShapeDtypeStruct((examples, tokens, heads, depth), dtype)
    key = query.update(shape=(examples, tokens, key_heads or heads, depth))
    return [query, key, key], query


def assert_fit(kernels, loops):
    assert set(kernels) == set(KERNELS)
    for name, kernel in kernels.items():
        assert (name, kernel.spilled_bytes, kernel.warnings) == (name, 0, [])
        # With fewer, the computing warpgroups would wait for ever for their share.
        assert kernel.registers == 168
        assert len(kernel.loops) >= loops
        assert all(loop["HGMMA"] for loop in kernel.loops)


@pytest.mark.parametrize("depth", [64, 128])
def test_dropout_adds_little_to_each_loop(depth):
    plain, dropped = (machine_code.plain_kernels(depth, rate) for rate in (0.0, 0.1))
    assert_fit(plain, loops=1)
    assert_fit(dropped, loops=1)
    if not HAS_BUDGETS:
        return
    for name in KERNELS:
        assert 1 < dropped[name].loops[0].total() / plain[name].loops[0].total() <= 1.3, name


@pytest.mark.parametrize("tokens", [1, 197])
def test_awkward_lengths_in_float16(tokens):
    # So few tiles may leave no loop.
    assert_fit(machine_code.kernels_of(dropping, KEY, *arrays(tokens, 64, "float16")), loops=0)


@pytest.mark.parametrize("score_fn", [None, soft_cap, alibi])
def test_a_deep_causal_decoder(score_fn):
    passes = functools.partial(dropping, is_causal=True, score_fn=score_fn)
    assert_fit(machine_code.kernels_of(passes, KEY, *arrays(1000, 128, key_heads=2)), loops=2)


@pytest.mark.parametrize("depth", [64, 128])
def test_every_way_to_hide_a_key_and_a_learned_bias(depth):
    def passes(key, operands, cotangent, options):
        return both_passes(key, operands, cotangent, local_window_size=(50, 3), **options)

    (query, key, value), cotangent = arrays(197, depth, key_heads=2)
    bias = jax.ShapeDtypeStruct((1, 4, 197, 197), np.float32)
    each_example = np.zeros(2, np.int32)
    options = {
        "dropout_rate": np.float32(0),
        "mask": np.zeros((2, 1, 197, 197), bool),
        "segment_ids": np.zeros((2, 197), np.int32),
        "query_offset": each_example,
        "query_seq_lengths": each_example,
        "key_value_seq_lengths": each_example,
    }
    kernels = machine_code.kernels_of(passes, KEY, [query, key, value, bias], cotangent, options)
    assert_fit(kernels, loops=2)


def test_every_operation_that_a_score_fn_may_use_is_lowered():
    def score_fn(x, batch, head, query, key):
        d = query - key
        bits = (d << 1) ^ (d >> 1) | jax.lax.shift_right_logical(d, 2) & ~head
        whole = jnp.sign(d) + d // 3 + d % 5 - jnp.minimum(abs(-d), batch) + jnp.maximum(bits, 0)
        y = jnp.tanh(x) * jax.nn.sigmoid(x) + jnp.exp(x) - 2.0 ** (-head.astype(x.dtype)) * x**3
        y += jnp.log(jnp.sqrt(jnp.square(x) + 1)) * jax.lax.rsqrt(abs(x)) / jnp.exp2(x)
        y += jax.lax.clamp(-1.0, x, 1.0) + jnp.sign(x) + jax.nn.relu(x)
        is_seen = ((d >= 0) | (d < -9)) & ~(x.astype(d.dtype) == 3) ^ d.astype(bool) & (x <= 1)
        return jnp.where(is_seen, y + whole.astype(x.dtype) + (x > 0).astype(x.dtype), -jnp.inf)

    passes = functools.partial(both_passes, score_fn=score_fn)
    assert set(machine_code.kernels_of(passes, KEY, *arrays(128, 64))) == set(KERNELS)


def test_memory_is_linear():
    long = arrays(32768, 128, examples=1, heads=16)
    assert traffic.measure(dropping, KEY, *long).temporaries < 1e9


def test_a_shared_mask_and_its_transpose_fit_one_slab():
    shared = functools.partial(dropping, broadcast_dropout=True)
    assert traffic.measure(shared, KEY, *arrays(98304, 64, examples=1, heads=1)).temporaries < 4e8


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("shape", "limits"),
    [
        ((64, 128, 12, 64), [(1.25, 1.25), (0.7, 0.6)]),
        ((16, 512, 8, 128), [(1.25, 1.25), (0.5, 0.5)]),
        ((4, 3072, 8, 128), [(1.6, 0.2), (0.1, 0.1)]),
    ],
)
def test_the_default_and_the_kernels_take_a_share_of_flaxs_bytes(shape, limits):
    *ours, flaxs = machine_code.beside_flax(shape)
    default, kernels = zip(ours, limits, strict=True)
    for cost, (share_of_traffic, share_of_temporaries) in [kernels] + [default] * HAS_BUDGETS:
        assert cost.traffic <= share_of_traffic * flaxs.traffic
        assert cost.temporaries <= share_of_temporaries * flaxs.temporaries


@mesh_kinds
def test_sharded_examples_and_heads_need_no_collective(kind):
    devices = np.reshape(machine_code.h100s(4), (2, 2))
    mesh = Mesh(devices, ("data", "model"), axis_types=(kind, kind))
    sharding = NamedSharding(mesh, jax.P("data", None, "model"))
    args = jax.tree.map(lambda x: x.update(sharding=sharding), arrays(256, 64, key_heads=2))
    key = jax.ShapeDtypeStruct((), KEY.dtype, sharding=NamedSharding(mesh, jax.P()))
    compiled = jax.jit(functools.partial(dropping, is_causal=True)).lower(key, *args).compile()
    assert not collectives(compiled)
    assert "bf16[2,256,4,64]" not in compiled.as_text()


def test_under_shard_map_vmap_and_remat():
    mesh = Mesh(np.array(machine_code.h100s(2)), ("data",), axis_types=(AxisType.Auto,))

    def loss(x):
        return attention(x, x, x, implementation="mosaic_gpu").astype(np.float32).sum()

    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
    split = jax.shard_map(jax.vmap(jax.grad(jax.checkpoint(loss))), mesh=mesh, **specs)
    x = jax.ShapeDtypeStruct((4, 1, 128, 2, 64), "bfloat16", sharding=NamedSharding(mesh, jax.P()))
    assert "mosaic_gpu" in jax.jit(split).lower(x).compile().as_text()


@pytest.mark.parametrize(("tokens", "draws"), [(1024, 1), (4096, 2)])
def test_the_three_kernels_share_the_masks_words(tokens, draws):
    assert ciphers(traffic.measure(dropping, KEY, *arrays(tokens, 64)).text) == draws
