"""Lets `jit` split a pass along its examples and heads. XLA cannot split a kernel by itself."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdrop._attention.back_end import Call, Cotangents, Gradients, Origin, Result
from jdrop._attention.spec import Scoring
from jdrop._core import meshes

Roles = tuple[str | None, ...]
"""A name for each of an array's axes that may be split. Axes of one name are split alike."""
Flat = Callable[..., list[Array]]

_EXAMPLES, _HEADS = "examples", "heads"


def _rule(arrays: Sequence[Any], roles: Sequence[Roles], inputs: int) -> SdyShardingRule:
    """Shardings propagate between axes that have the same role and the same size."""

    def mapping(number: int) -> ArrayMapping:
        axes = enumerate(zip(roles[number], arrays[number].shape, strict=True))
        return ArrayMapping(*[f"{role}_{n}" if role else f"x{number}_{i}" for i, (role, n) in axes])

    mappings = tuple(map(mapping, range(len(arrays))))
    return SdyShardingRule(mappings[:inputs], mappings[inputs:])


def _mesh_axes(mesh: Mesh, arrays: Sequence[Any], roles: Sequence[Roles]) -> dict[Any, meshes.Axes]:
    """For each role, the first operand's mesh axes that divide every array evenly."""
    chosen: dict[Any, meshes.Axes] = {}
    for x, names in zip(arrays, roles, strict=True):
        for role, entry in zip(names, x.sharding.spec, strict=False):
            axes = meshes.axis_names(entry)
            if role is None or role in chosen or not axes:
                continue
            sizes = [
                y.shape[r.index(role)] for y, r in zip(arrays, roles, strict=True) if role in r
            ]
            is_free = all(set(axes).isdisjoint(taken) for taken in chosen.values())
            if is_free and math.gcd(*sizes) % math.prod(mesh.shape[name] for name in axes) == 0:
                chosen[role] = axes
    return chosen


def _partitioned(function: Flat, in_roles: list[Roles], out_roles: list[Roles]) -> Flat:
    """`function`, run on each device's shard. A result that lacks a split role is summed."""

    def partition(mesh: Mesh, arrays: Sequence[Any], _: Any) -> tuple[Any, ...]:
        chosen = _mesh_axes(mesh, arrays, in_roles)

        def sharding(names: Roles) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*map(chosen.get, names)))

        def total(x: Array, names: Roles) -> Array:
            axes = tuple(axis for role in chosen if role not in names for axis in chosen[role])
            return lax.psum(x, axes) if axes else x

        def on_shard(*shards: Array) -> list[Array]:
            return list(map(total, function(*shards), out_roles))

        return mesh, on_shard, list(map(sharding, out_roles)), tuple(map(sharding, in_roles))

    def rule(_: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> SdyShardingRule:
        return _rule([*operands, *results], in_roles + out_roles, len(operands))

    inner = jax.jit(function)  # It keeps the constants, which a custom partition may not have.
    split: Any = custom_partitioning(lambda *arrays: inner(*arrays))
    split.def_partition(partition, sharding_rule=rule)
    mappable = jax.custom_batching.custom_vmap(lambda *arrays: split(*arrays))

    @mappable.def_vmap
    def _(_: int, is_mapped: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        role = f"mapped{len(out_roles[0])}"
        mapped = jax.vmap(function, tuple(0 if m else None for m in is_mapped))
        ins = [(role, *names) if m else names for m, names in zip(is_mapped, in_roles, strict=True)]
        outs = [(role, *names) for names in out_roles]
        return _partitioned(mapped, ins, outs)(*arrays), [True] * len(outs)

    return mappable


def _roles(tree: Any) -> list[Roles]:
    """The roles of each leaf of a pass's arguments or results."""

    def of(x: Any, head_axis: int) -> Roles:
        named = {0: _EXAMPLES, head_axis: _HEADS} if x.ndim == 4 else {}
        return tuple(named.get(axis) if size > 1 else None for axis, size in enumerate(x.shape))

    def of_field(path: tuple[Any, ...], x: Any) -> Roles:
        is_matrix = getattr(path[-1], "name", None) in ("query", "key", "value", "out")
        return of(x, 2 if is_matrix else 1)

    return [of_field(path, x) for path, x in jax.tree.leaves_with_path(tree)]


def _on_shards[T](run: Callable[..., T], like: T, call: Call, *others: Any) -> T:
    """`run(call, *others)`, whose result has the structure and shapes of `like`."""
    origin, (examples, heads, _, _) = call.origin or Origin(), call.shape
    # A shard learns where it lies from its part of these.
    numbers = (
        origin.batch + lax.broadcasted_iota(np.int32, (examples, 1, 1, 1), 0),
        origin.head + lax.broadcasted_iota(np.int32, (1, heads, 1, 1), 1),
    )
    arguments = call, others, numbers
    arrays, structure = jax.tree.flatten(arguments)

    def flat(*arrays: Array) -> list[Array]:
        call, others, numbers = jax.tree.unflatten(structure, arrays)
        batch, head = (x.ravel()[0] for x in numbers)
        origin = (call.origin or Origin())._replace(batch=batch, head=head)
        return jax.tree.leaves(run(dataclasses.replace(call, origin=origin), *others))

    results = _partitioned(flat, _roles(arguments), _roles(like))(*arrays)
    return jax.tree.unflatten(jax.tree.structure(like), results)


def forward(run: Callable[[Call], Result], call: Call) -> Result:
    """A forward pass, on each shard."""
    return _on_shards(run, jax.eval_shape(Call.empty_result, call), call)


def backward(
    run: Callable[[Call, Result, Cotangents, Scoring], Gradients],
    call: Call,
    result: Result,
    cotangents: Cotangents,
    wanted: Scoring,
) -> Gradients:
    """A backward pass, on each shard."""
    like = Gradients(call.query, call.key, call.value, wanted)
    return _on_shards(run, like, call, result, cotangents, wanted)
