"""What the kernels refuse, and what they say."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from jdrop._attention.mosaic_gpu import requirements
from tests.support import make_mesh
from tests.support.attention import attention, operands

is_recent = pytest.mark.skipif(
    jax.__version_info__ < requirements.OLDEST_JAX, reason="This JAX is refused first."
)


def attend(dtype=jnp.bfloat16, depth=64, value_depth=None, **options):
    sizes = {"batch": 1, "heads": 1, "key_heads": 1, "depth": depth, "value_depth": value_depth}
    args = [x.astype(dtype) for x in operands(**sizes)]
    return attention(*args, implementation="mosaic_gpu", **options)


def test_an_old_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    with pytest.raises(ValueError, match=r"needs JAX 0\.11\.2 or later.*implementation=None"):
        attend(value_depth=128)


@is_recent
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": jnp.float32}, "bfloat16 or float16 operands, got float32"),
        ({"depth": 32}, "depth of query and key must be 64 or 128, got 32"),
        ({"value_depth": 96}, "depth of value must be 64 or 128, got 96"),
        ({"score_fn": lambda x, *at: jnp.arctan(x)}, "uses atan"),
        ({"score_fn": lambda x, *at: jnp.abs(x) ** 1.5}, "uses pow"),
        ({"score_fn": lambda x, *at: x % 2}, "uses rem that gives float32"),
        ({"score_fn": lambda x, *at: x.astype("float16").astype(x.dtype)}, "gives float16"),
    ],
)
def test_a_call_is_declined_with_its_reason(options, reason):
    with pytest.raises(ValueError, match=f"cannot run this call.*{reason}"):
        attend(**options)


@is_recent
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It needs another device.")
def test_another_device_is_refused():
    with pytest.raises(ValueError, match=r"needs a Hopper GPU.*this call is for cpu"):
        attend()


@is_recent
def test_a_partly_auto_mesh_is_declined():
    mesh, specs = make_mesh(AxisType.Auto), {"in_specs": (), "out_specs": jax.P()}
    with pytest.raises(ValueError, match=r"cannot run this call.*only \('model',\) are Auto"):
        jax.eval_shape(jax.shard_map(attend, mesh=mesh, axis_names={"data"}, **specs))


@is_recent
def test_a_second_derivative_is_refused():
    def loss(query):
        out = attention(query, query, query, implementation="mosaic_gpu")
        return out.astype(jnp.float32).sum()

    query = jax.ShapeDtypeStruct((1, 8, 1, 64), jnp.bfloat16)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.eval_shape(jax.grad(lambda x: jax.grad(loss)(x).astype(jnp.float32).sum()), query)
