"""Attention on an Explicit mesh: each device works on its own examples, heads and queries."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.sharding import NamedSharding

from jdrop._attention.back_end import BackEnd, Call, Cotangents, Gradients, Origin, Result
from jdrop._attention.ring import on_ring
from jdrop._attention.spec import Scoring, Spec
from jdrop._core import meshes
from jdrop._core.meshes import Axes


def _mesh_axes(x: Array) -> list[Axes]:
    """The Explicit mesh axes that split each of an array's axes."""
    sharding = meshes.explicit(x)
    entries = [None] * x.ndim if sharding is None else list(sharding.spec)
    return [meshes.axis_names(entry) for entry in entries]


def _with_key_heads_for(shards: int, call: Call) -> Call:
    """Repeats the key heads if there are too few to give each shard of query heads its own."""
    key_heads = call.key.shape[2]
    if key_heads % shards == 0:
        return call

    def repeated(x: Array) -> Array:
        batch, keys, *_ = _mesh_axes(x)
        if sharding := meshes.explicit(x):
            x = meshes.reshard(x, sharding.update(spec=P(batch, keys, None, None)))
        copies = math.lcm(key_heads, shards) // key_heads
        return jnp.stack([x] * copies, 3).reshape(*x.shape[:2], -1, x.shape[3])

    return dataclasses.replace(call, key=repeated(call.key), value=repeated(call.value))


def _entries(spec: P) -> Axes:
    return tuple(name for entry in spec for name in meshes.axis_names(entry))


def on_each_device(inner: BackEnd, call: Call) -> tuple[BackEnd, Call]:
    """Splits a call as its query is split. Other kinds of mesh are left to the compiler.

    Returns:
        A back end that runs `inner` on each device's part, and the call, placed for it.
    """
    typed = [sharding for leaf in jax.tree.leaves(call) if (sharding := meshes.explicit(leaf))]
    if not typed:
        return inner, call
    mesh = typed[0].mesh

    def shards(axes: Axes) -> int:
        return math.prod(mesh.shape[name] for name in axes)

    batch, queries, heads, _ = _mesh_axes(call.query)
    keys = queries if _mesh_axes(call.key)[1] == queries else ()
    local = on_ring(inner, keys) if shards(keys) > 1 else inner
    call = _with_key_heads_for(shards(heads), call)
    call = dataclasses.replace(call, sequence_shards=shards(queries))
    rows, of_queries, of_keys = (
        P(batch, heads, queries),
        P(batch, queries, heads),
        P(batch, keys, heads),
    )

    def beside_weights(x: Array) -> P:
        split = zip((batch, heads, queries, ()), x.shape, strict=True)
        return P(*[() if size == 1 else axes for axes, size in split])

    def of_scoring(scoring: Scoring) -> Scoring:
        whole = jax.tree.map(lambda _: P(), scoring)
        return dataclasses.replace(whole, bias=jax.tree.map(beside_weights, scoring.bias))

    of_call = dataclasses.replace(
        jax.tree.map(lambda _: P(), call),
        query=of_queries,
        key=of_keys,
        value=of_keys,
        spec=Spec(
            jax.tree.map(beside_weights, call.spec.visibility), of_scoring(call.spec.scoring)
        ),
    )
    of_result = Result._make((of_queries, rows, rows))
    mapped = functools.partial(jax.shard_map, mesh=mesh, axis_names=set(mesh.explicit_axes))

    def here(part: Call) -> Call:
        split = zip((batch, heads, queries), part.shape, strict=False)
        origin = Origin(*[lax.axis_index(axes) * size if axes else 0 for axes, size in split])
        part = dataclasses.replace(part, origin=jax.tree.map(jnp.int32, origin))
        return jax.tree.map(lambda x: meshes.vary_like(x, part), part)

    # Each pass has its own shard_map. JAX 0.10 to 0.12 cannot differentiate a nested one.
    def forward(call: Call) -> Result:
        return mapped(
            lambda part: local.forward(here(part)), in_specs=(of_call,), out_specs=of_result
        )(call)

    def backward(call: Call, result: Result, cotangents: Cotangents, wanted: Scoring) -> Gradients:
        of_gradients = Gradients._make((of_queries, of_keys, of_keys, of_scoring(wanted)))

        def summed(gradient: Array, spec: P) -> Array:
            return lax.psum(
                gradient, tuple(name for name in _entries(rows) if name not in _entries(spec))
            )

        def run(part: Call, result: Result, cotangents: Cotangents, wanted: Scoring) -> Gradients:
            found = local.backward(here(part), result, cotangents, wanted)
            return jax.tree.map(summed, found, of_gradients)

        in_specs = of_call, of_result, Cotangents._make((of_queries, rows)), of_gradients.scoring
        return mapped(run, in_specs=in_specs, out_specs=of_gradients)(
            call, result, cotangents, wanted
        )

    placed = jax.tree.map(
        lambda x, spec: meshes.reshard(x, NamedSharding(mesh, spec)), call, of_call
    )
    return inner._replace(forward=forward, backward=backward), placed
