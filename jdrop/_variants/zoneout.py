"""Zoneout: each unit of a recurrent state keeps its previous value at random."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdrop import _xla
from jdrop._core import checks, meshes
from jdrop._core.meshes import AxisName
from jdrop._core.numerics import nan_unless_valid
from jdrop._core.switch import Switch
from jdrop._dropout.apply import Mask, unpack_for
from jdrop._dropout.source import MaskSource, all_kept, mask_source


def _select(mask: Mask, new: Array, previous: Array, one: Array) -> Array:
    """The mixed state. `one` is NaN for a bad rate."""
    if jnp.iscomplexobj(new):  # A complex product would turn inf + 0j into NaN.
        real = _select(mask, new.real, previous.real, one)
        return lax.complex(real, _select(mask, new.imag, previous.imag, one))
    return _xla.select(unpack_for(mask, new), new, previous) * one.astype(new.dtype)


def _forward(
    mask: Mask, new: Array, previous: Array, one: Array
) -> tuple[Array, tuple[Mask, Array]]:
    return _select(mask, new, previous, one), (mask, one)


def _backward(saved: tuple[Mask, Array], cotangent: Array) -> tuple[None, Array, Array, None]:
    mask, one = saved
    others, zeros = jax.tree.map(jnp.invert, mask), jnp.zeros_like(cotangent)
    return None, _select(mask, cotangent, zeros, one), _select(others, cotangent, zeros, one), None


_select_with_vjp = jax.custom_vjp(_select)
_select_with_vjp.defvjp(_forward, _backward)
_select_with_jvp = jax.checkpoint(_select, prevent_cse=False)


def _mix(
    source: MaskSource, previous: Array, new: Array, forward_mode: bool
) -> tuple[Array, Array]:
    mask, sharding = source.mask(new), meshes.explicit(new)
    one = nan_unless_valid(jnp.asarray(source.active_rate), jnp.ones((), np.float32))
    states = [meshes.reshard(state.astype(new.dtype), sharding) for state in (new, previous)]
    states = [meshes.vary_like(state, states, mask, one) for state in states]
    select = _select_with_jvp if forward_mode else _select_with_vjp
    return meshes.reduced_like(select(mask, *states, one), new), unpack_for(mask, new)


@jax.jit(static_argnames="forward_mode")
def _zoneout(
    sources: list[MaskSource], pairs: list[tuple[Array, Array]], forward_mode: bool
) -> list[tuple[Array, Array]]:
    results = []
    for number, (source, pair) in enumerate(zip(sources, pairs, strict=True)):
        if number and source.key is not None:
            source = source._replace(key=jax.random.fold_in(source.key, number))
        results.append(_mix(source, *pair, forward_mode))
    return results


def _pair_leaves(previous: Any, new: Any) -> list[tuple[Array, Array]]:
    first: Any = jax.tree.structure(previous)
    if first != (second := jax.tree.structure(new)):
        raise ValueError(
            f"previous and new must have the same structure, got {first} and {second}. "
            "Pass the state before and after one step."
        )
    pairs = []
    for (path, old), leaf in zip(
        jax.tree.leaves_with_path(previous), jax.tree.leaves(new), strict=True
    ):
        place = jax.tree_util.keystr(path)
        old, leaf = checks.data(old, f"previous{place}"), checks.data(leaf, f"new{place}")
        if old.shape != leaf.shape:
            raise ValueError(
                f"previous{place} has shape {old.shape}, but new{place} has shape {leaf.shape}. "
                "Pass the state before and after one step."
            )
        pairs.append((old, leaf))
    return pairs


def zoneout(
    key: ArrayLike | None,
    previous: Any,
    new: Any,
    rate: ArrayLike,
    *,
    deterministic: ArrayLike = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Any, Any]:
    """Gives each element its previous value with probability `rate`, and else its new one.

    Nothing is scaled, and each gradient goes to the state that the value came from.
    Evaluation gives `new`, as in MXNet, and not the paper's weighted mean of the two.

    Args:
        key: As in `dropout`. Use another at each time step.
        previous: The state before the step: an array, or a pytree of arrays.
        new: The state after it, with the same structure and shapes.
        rate: The probability of keeping the previous value. It may be traced.
        deterministic: As in `dropout`.
        axis_name: As in `dropout`. The default is worked out for each leaf.
        forward_mode: As in `dropout`.

    Returns:
        `(state, mask)`, both with the structure of `new`. The state has the dtypes of `new`.
        Each leaf has an independent mask, True where the new value is taken.

    Example:
        >>> state, mask = jdrop.zoneout(jax.random.key(0), jnp.zeros(6), jnp.ones(6), 0.5)
        >>> bool((state == mask).all())
        True

    Reference:
        Krueger et al., "Zoneout: regularizing RNNs by randomly preserving hidden
        activations", 2017.
    """
    key, pairs = checks.key(key), _pair_leaves(previous, new)
    switch = Switch.of(rate, deterministic)
    if not switch.is_on:
        results = [(leaf, all_kept(leaf)) for _, leaf in pairs]
    else:
        # To jax.debug_key_reuse, the whole call is one use of the key.
        keys = [key, *(None if key is None else jax.random.clone(key) for _ in pairs[1:])]
        sources = [
            mask_source(key, pair, switch, axis_name, shared=False)
            for key, pair in zip(keys, pairs, strict=False)
        ]
        results = _zoneout(sources, pairs, forward_mode)
    tree = jax.tree.structure(new)
    state = jax.tree.unflatten(tree, [leaf for leaf, _ in results])
    return state, jax.tree.unflatten(tree, [mask for _, mask in results])
