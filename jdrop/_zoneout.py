"""Zoneout: each unit of a recurrent state keeps its previous value at random."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdrop import _checks, _sharding
from jdrop._apply import masked_multiply, nan_unless_valid, unpack_for, working_dtype
from jdrop._dropout import Chance, all_kept, check_chance
from jdrop._sharding import AxisName


def _mix(chance: Chance, previous: Array, new: Array, forward_mode: bool) -> tuple[Array, Array]:
    previous = _sharding.reshard(previous.astype(new.dtype), _sharding.explicit(new))
    mask = chance.mask(new)
    taken = unpack_for(mask, new)
    others = jax.tree.map(jnp.invert, mask)
    one = nan_unless_valid(jnp.asarray(chance.active_rate), jnp.ones((), working_dtype(new.dtype)))
    state = masked_multiply(mask, new, one, forward_mode)
    return state + masked_multiply(others, previous, one, forward_mode), taken


@jax.jit(static_argnames="forward_mode")
def _zoneout(
    chances: list[Chance], pairs: list[tuple[Array, Array]], forward_mode: bool
) -> list[tuple[Array, Array]]:
    results = []
    for number, (chance, pair) in enumerate(zip(chances, pairs, strict=True)):
        if number and chance.key is not None:
            chance = chance._replace(key=jax.random.fold_in(chance.key, number))
        results.append(_mix(chance, *pair, forward_mode))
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
        old, leaf = _checks.data(old, f"previous{place}"), _checks.data(leaf, f"new{place}")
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
    key, pairs = _checks.key(key), _pair_leaves(previous, new)
    rate, deterministic = _checks.rate(rate), _checks.flag(deterministic)
    if _checks.is_off(rate, deterministic):
        results = [(leaf, all_kept(leaf)) for _, leaf in pairs]
    else:
        chances = [
            check_chance(key, pair, rate, deterministic, axis_name, shared=False) for pair in pairs
        ]
        results = _zoneout(chances, pairs, forward_mode)
    tree = jax.tree.structure(new)
    state = jax.tree.unflatten(tree, [leaf for leaf, _ in results])
    return state, jax.tree.unflatten(tree, [mask for _, mask in results])
