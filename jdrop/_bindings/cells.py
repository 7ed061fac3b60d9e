"""What NNX's and Linen's RNN cell wrappers share. It imports no Flax."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jdrop._bindings.layers import Layer, NextKey
from jdrop._bindings.programs import number_outputs
from jdrop._core import checks
from jdrop._core.switch import Switch
from jdrop._dropout.apply import apply_mask
from jdrop._dropout.draw import draw_mask

State = Any
"""A cell's own carry: any pytree of arrays."""
Step = tuple[State, Any]
"""What a cell gives: its next state, and a pytree of outputs."""
Drop = Callable[[Array], Array]
Mix = Callable[[list[Array], list[Array]], tuple[list[Array], list[Array]]]
"""Takes the leaves of the previous and the new state, and gives mixed leaves and their masks."""


class CellCarry(NamedTuple):
    """A wrapped cell's carry, with what the wrapper drew for this batch of sequences."""

    state: State
    noise: Any
    """Arrays that lead with the batch axes, as Flax's RNN needs; `None` if dropout was off."""


class Switches(NamedTuple):
    """The two places at which a `RecurrentDropoutCell` drops."""

    inputs: Switch
    hidden: Switch


def check_cell(cell: object, module: type) -> None:
    """A wrapper's first argument must be a module."""
    if not isinstance(cell, module):
        raise TypeError(
            f"cell must be a module such as GRUCell(...), got {checks.describe(cell)}. Pass the "
            "cell first, then the rate."
        )


def check_carry(carry: object, needs_noise: bool) -> CellCarry:
    """A carry that came from the wrapper."""
    if not isinstance(carry, CellCarry):
        raise TypeError(
            f"carry must come from this cell's initialize_carry, got {type(carry).__name__}. To "
            "start from your own state, pass cell.initialize_carry(...)._replace(state=yours)."
        )
    if needs_noise and carry.noise is None:
        raise ValueError(
            "carry was made with dropout off, but it is now on. Call initialize_carry again, "
            "and keep the old state with ._replace(state=carry.state)."
        )
    return carry


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def _outputs_in_state(step_a_copy: Callable[[], Step]) -> list[int | None]:
    """For each leaf of a step's outputs, the last leaf of its state that always equals it.

    A trace shows that, even through the `jit` or `remat` that gives one value as two arrays.
    """
    program, (state, _) = jax.make_jaxpr(step_a_copy, return_shape=True)()
    numbers, count = number_outputs(program), len(jax.tree.leaves(state))
    places = {number: place for place, number in enumerate(numbers[:count])}
    return [places.get(number) for number in numbers[count:]]


def zone_out_step(
    wrapper: Layer, previous: State, step: Step, mix: Mix, step_a_copy: Callable[[], Step]
) -> Step:
    """Mixes the floating-point leaves of a step's state, and the outputs that are among them.

    `step_a_copy` takes the same step with a copy of the cell. It is traced, and never run.
    """
    state, outputs = step
    old, (new, structure) = jax.tree.leaves(previous), jax.tree.flatten(state)
    if len(old) != len(new):
        raise ValueError(
            f"The cell took a carry of {jax.tree.structure(previous)} and gave one of {structure}. "
            "Zoneout needs a previous value for each new one."
        )
    floats = [at for at, leaf in enumerate(new) if _is_float(leaf)]
    values, masks = mix([old[at] for at in floats], [new[at] for at in floats])
    mixed: dict[int | None, Array] = dict(zip(floats, values, strict=True))
    taken = dict(zip(floats, masks, strict=True))
    wrapper._record(jax.tree.unflatten(structure, map(taken.get, range(len(new)))))

    state = jax.tree.unflatten(structure, [mixed.get(at, leaf) for at, leaf in enumerate(new)])
    pairs = zip(_outputs_in_state(step_a_copy), jax.tree.leaves(outputs), strict=True)
    leaves = [mixed.get(at, leaf) for at, leaf in pairs]
    return state, jax.tree.unflatten(jax.tree.structure(outputs), leaves)


def draw_masks(
    wrapper: Layer,
    switches: Switches,
    state: State,
    input_shape: tuple[int, ...],
    next_key: NextKey,
) -> CellCarry:
    """The first carry of a `RecurrentDropoutCell`: masks for the inputs and for `h`."""
    if not any(switch.is_on for switch in switches):
        return CellCarry(state, None)
    needs_key = any(switch.needs_key for switch in switches)
    keys = jax.random.split(next_key()) if needs_key else (None, None)
    shapes = input_shape, jax.tree.leaves(state)[-1].shape
    masks = tuple(
        draw_mask(key, shape, switch.rate, axis_name=wrapper.axis_name).unpack()
        for key, shape, switch in zip(keys, shapes, switches, strict=True)
    )
    return CellCarry(state, masks)


def _drop(wrapper: Layer, switch: Switch, mask: Array, x: Array) -> Array:
    return apply_mask(
        mask, x, switch.rate, deterministic=switch.deterministic, forward_mode=wrapper.forward_mode
    )


def masked_step(
    wrapper: Layer,
    switches: Switches,
    carry: object,
    inputs: Array,
    step: Callable[[State, Array, Drop | None], Step],
) -> Step:
    """One step of a `RecurrentDropoutCell`. `step` is given the function that drops `h`."""
    is_on = any(switch.is_on for switch in switches)
    state, masks = check_carry(carry, needs_noise=is_on)
    if is_on and wrapper._records:
        pairs = zip(masks, switches, strict=True)
        wrapper._record(tuple(mask | switch.deterministic for mask, switch in pairs))
    if switches.inputs.is_on:
        inputs = _drop(wrapper, switches.inputs, masks[0], inputs)
    drop_hidden = None
    if switches.hidden.is_on:
        drop_hidden = functools.partial(_drop, wrapper, switches.hidden, masks[1])
    state, outputs = step(state, inputs, drop_hidden)
    return CellCarry(state, masks), outputs


def unknown_cell(cell: object) -> TypeError:
    """The error for a cell whose recurrent kernels cannot be found."""
    return TypeError(
        f"cell is a {type(cell).__name__}, whose recurrent kernels RecurrentDropoutCell cannot "
        "reach. Wrap one of Flax's cells directly, with any ZoneoutCell on the outside, or pass "
        "recurrent_rate=0 to drop only the inputs."
    )
