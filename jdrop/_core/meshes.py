"""What JAX's types say about shards: where arrays live, and where masks must differ."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jdrop._core.keys import mark_used

AxisName = Hashable | Sequence[Hashable] | None
Axes = tuple[Hashable, ...]


def _entries(sharding: NamedSharding, ndim: int) -> list[Any]:
    entries = sharding.spec.partitions
    return [*entries, *[None] * (ndim - len(entries))]


def axis_names(entry: Any) -> Axes:
    """The names in an `axis_name`, or in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _shards(sharding: NamedSharding, entry: Any) -> int:
    return math.prod(sharding.mesh.shape.get(name, 1) for name in axis_names(entry))


def may_be_sharded(*arrays: object) -> bool:
    """Whether the mesh in context, or one in the arrays' types, may split them.

    On an Auto mesh only the compiler knows which arrays are split. Inside `shard_map` an array
    is already one shard. No type shows the `in_shardings` of an enclosing `jit`.
    """
    found = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)]
    return any(
        mesh.shape[name] > 1
        for mesh in (jax.sharding.get_abstract_mesh(), *found)
        for name in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def explicit(x: Array, shape: Sequence[int] | None = None) -> NamedSharding | None:
    """The sharding of `x` on an Explicit mesh, or of an array of `shape` that goes with it.

    Axes line up from the end, and are left unsharded where the sizes differ. It is never
    `reduced`, which says only that the gradient of `x` is a partial sum.
    """
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    shape = x.shape if shape is None else shape
    skipped = x.ndim - len(shape)
    axes = zip(_entries(sharding, x.ndim)[skipped:], x.shape[skipped:], shape, strict=True)
    spec = [entry if have == want else None for entry, have, want in axes]
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def named(out_sharding: NamedSharding | PartitionSpec | None) -> NamedSharding | None:
    """A user's `out_sharding`, with its mesh."""
    if out_sharding is None or isinstance(out_sharding, NamedSharding):
        return out_sharding
    if not isinstance(out_sharding, PartitionSpec):
        raise TypeError(f"out_sharding must be a NamedSharding or a jax.P, got {out_sharding!r}.")
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        raise ValueError(
            f"out_sharding={out_sharding} needs a mesh. Use jax.set_mesh, or pass a NamedSharding."
        )
    return NamedSharding(mesh, out_sharding)


def check_fits(sharding: NamedSharding | None, shape: tuple[int, ...]) -> None:
    """A user's `out_sharding` must split `shape` evenly."""
    if sharding is None:
        return
    given = f"out_sharding {sharding.spec}"
    if len(sharding.spec) > len(shape):
        raise ValueError(f"{given} has more axes than shape {shape}. Give one entry an axis.")
    for axis, entry in enumerate(sharding.spec):
        if shape[axis] % (shards := _shards(sharding, entry)):
            raise ValueError(
                f"{given} splits axis {axis} of shape {shape} into {shards}, which does not "
                "divide it. Leave that axis unsharded, or change its size."
            )


def explicit_part(sharding: NamedSharding | None) -> NamedSharding | None:
    """The part of a sharding that belongs in an array's type."""
    if sharding is None or not (typed := sharding.mesh.explicit_axes):
        return None
    spec = [tuple(name for name in axis_names(e) if name in typed) or None for e in sharding.spec]
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def for_words(
    sharding: NamedSharding | None, shape: Sequence[int], axis: int
) -> NamedSharding | None:
    """The sharding for a mask's words: the mask's, unless that would cut a word."""
    if sharding is None or not shape:
        return None
    spec = _entries(sharding, len(shape))
    if shape[axis] % (32 * _shards(sharding, spec[axis])):
        spec[axis] = None
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def reshard(x: Array, sharding: NamedSharding | None) -> Array:
    """Gives `x` an Explicit sharding, if there is one and its type lacks it."""
    if sharding is None or jax.typeof(x).sharding == sharding:
        return x
    return jax.sharding.reshard(x, sharding)


def reduced_like(y: Array, x: Array) -> Array:
    """Marks `y` as `reduced` along the Explicit axes that `x` is."""
    reduced, sharding = jax.typeof(x).sharding.spec.reduced, jax.typeof(y).sharding
    if not reduced:
        return y
    return reshard(y, sharding.update(spec=sharding.spec.update(reduced=reduced)))


def onto_mesh(key: Array, sharding: NamedSharding | None) -> Array:
    """Replicates `key` on an Explicit mesh that is not in context, so that jit finds it."""
    if sharding is None or not jax.sharding.get_abstract_mesh().empty:
        return key
    return reshard(key, NamedSharding(sharding.mesh, PartitionSpec()))


def constrain(x: Array, sharding: NamedSharding | None) -> Array:
    """Gives `x` a sharding on any kind of mesh."""
    x = reshard(x, explicit_part(sharding))
    if sharding is None or not sharding.mesh.auto_axes:
        return x
    return lax.with_sharding_constraint(x, sharding)


def unsplit(x: Array, axis: int) -> Array:
    """Stops the Auto axes of the mesh in context from splitting `x` along `axis`."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.auto_axes:
        return x
    spec: list[Any] = [PartitionSpec.UNCONSTRAINED] * x.ndim
    spec[axis] = None
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))


def varying(*trees: Any) -> Axes:
    """The `shard_map` axes along which any leaf varies, in the mesh's order."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not manual:
        return ()
    types = [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(trees)]
    return tuple(name for name in manual if any(name in axes for axes in types))


def tracked_axes() -> Axes:
    """The `shard_map` axes that JAX tracks: none under `pmap` or `check_vma=False`."""
    return varying([lax.axis_index(name) for name in jax.sharding.get_abstract_mesh().manual_axes])


def vary_like(x: Array, *others: Any) -> Array:
    """Marks `x` as varying wherever `others` do: a `custom_vjp` or a loop carry needs that."""
    have = varying(x)
    missing = tuple(name for name in varying(others) if name not in have)
    return lax.pcast(x, missing, to="varying") if missing else x


def bound_axes(axis_name: AxisName, argument: str = "axis_name") -> Axes:
    """A user's `axis_name` as a tuple of names that some transform has bound."""
    for name in axis_names(axis_name):
        try:
            lax.axis_size(name)
        except NameError:
            raise ValueError(
                f"{argument} names {name!r}, which no enclosing vmap, pmap or shard_map binds. "
                f"Use the name given to that transform. Under jit alone, leave {argument} out."
            ) from None
    return axis_names(axis_name)


def differing_axes(axis_name: AxisName, key: Array, split: Axes, *, shared: bool) -> Axes:
    """The mapped axes along which masks must differ, for data that is `split` along some.

    `shared` says that one decision covers several elements, which may be on different shards.
    """
    if axis_name is not None:
        return bound_axes(axis_name)
    axes = tuple(name for name in split if name not in varying(key))
    if axes and shared:
        raise ValueError(
            f"axis_name is needed here: inside shard_map the key is the same along {axes}, and "
            "JAX does not say which array axis is split. Pass axis_name= the mesh axes along "
            "which masks should differ, such as those that split the batch, or () for none."
        )
    return axes


def fold(key: Array, axes: Axes) -> Array:
    """This shard's key."""
    return jax.random.fold_in(mark_used(key), lax.axis_index(axes)) if axes else key


def shard_key(key: Array, axis_name: AxisName, data: Any, *, shared: bool) -> Array:
    """The key for this shard of `data`."""
    return fold(key, differing_axes(axis_name, key, varying(data), shared=shared))
