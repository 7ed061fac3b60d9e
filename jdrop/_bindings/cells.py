"""What NNX's and Linen's RNN cell wrappers share. It imports no Flax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jdrop._bindings import layers
from jdrop._core.switch import Switch
from jdrop._dropout.apply import apply_mask
from jdrop._dropout.draw import draw_mask

Drop = Callable[[Array], Array]


class CellCarry(NamedTuple):
    """A wrapped cell's carry, with what the wrapper drew for this batch of sequences."""

    state: Any
    noise: Any
    """Arrays that lead with the batch axes, as Flax's RNN needs; `None` if dropout was off."""


def check_carry(carry: Any, active: bool) -> CellCarry:
    """A carry that came from the wrapper, with noise if dropout is `active`."""
    if not isinstance(carry, CellCarry):
        raise TypeError(
            f"carry must come from this cell's initialize_carry, got {type(carry).__name__}. To "
            "start from your own state, pass cell.initialize_carry(...)._replace(state=yours)."
        )
    if active and carry.noise is None:
        raise ValueError(
            "carry was made with dropout off, but it is now on. Call initialize_carry again, "
            "and keep the old state with ._replace(state=carry.state)."
        )
    return carry


def mix_step(mix: Callable[[list[Array], list[Array]], Any], previous: Any, step: Any) -> Any:
    """Applies `mix` to the floating-point leaves of a step's `(carry, outputs)`.

    An output that is a leaf of the carry, as in all of Flax's cells, follows that leaf.
    """
    carry, outputs = step
    leaves = zip(jax.tree.leaves(previous), jax.tree.leaves(carry), strict=True)
    pairs = [(old, new) for old, new in leaves if jnp.issubdtype(new.dtype, jnp.inexact)]
    mixed = mix([old for old, _ in pairs], [new for _, new in pairs])
    replaced = {id(new): value for (_, new), value in zip(pairs, mixed, strict=True)}
    return jax.tree.map(lambda leaf: replaced.get(id(leaf), leaf), (carry, outputs))


def draw_masks(
    wrapper: Any,
    state: Any,
    input_shape: tuple[int, ...],
    rates: tuple[Any, Any],
    deterministic: Any,
    next_key: layers.NextKey,
) -> CellCarry:
    """The first carry of a `RecurrentDropoutCell`: masks for the inputs and for `h`."""
    switches = [Switch.of_layer(rate, deterministic) for rate in rates]
    if not any(switch.is_on for switch in switches):
        return CellCarry(state, None)
    random = any(switch.needs_key for switch in switches)
    keys = jax.random.split(next_key()) if random else (None, None)
    shapes = input_shape, jax.tree.leaves(state)[-1].shape
    masks = [
        draw_mask(key, shape, rate, axis_name=wrapper.axis_name).unpack()
        for key, shape, rate in zip(keys, shapes, rates, strict=True)
    ]
    return CellCarry(state, tuple(masks))


def masked_step(
    wrapper: Any,
    carry: Any,
    inputs: Array,
    rates: tuple[Any, Any],
    deterministic: Any,
    step: Callable[[Any, Array, Drop | None], tuple[Any, Any]],
) -> tuple[CellCarry, Any]:
    """One step of a `RecurrentDropoutCell`. `step` is given the function that drops `h`."""
    drops_inputs, drops_hidden = (Switch.of_layer(rate, deterministic).is_on for rate in rates)
    state, masks = check_carry(carry, drops_inputs or drops_hidden)

    def drop(which: int, x: Array) -> Array:
        options = {"deterministic": deterministic, "forward_mode": wrapper.forward_mode}
        return apply_mask(masks[which], x, rates[which], **options)

    if drops_inputs:
        inputs = drop(0, inputs)
    drop_hidden = (lambda h: drop(1, h)) if drops_hidden else None
    state, outputs = step(state, inputs, drop_hidden)
    return CellCarry(state, masks), outputs


def unknown_cell(cell: Any) -> TypeError:
    """The error for a cell whose recurrent kernels cannot be found."""
    return TypeError(
        f"cell is a {type(cell).__name__}, whose recurrent kernels RecurrentDropoutCell cannot "
        "reach. Wrap one of Flax's cells directly, with any ZoneoutCell on the outside, or pass "
        "recurrent_rate=0 to drop only the inputs."
    )
