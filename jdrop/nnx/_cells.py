"""Zoneout and recurrent dropout around the cells of `flax.nnx.RNN`."""

import copy
from typing import Any, Unpack

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import cells
from jdrop._bindings.cells import State, Step
from jdrop._variants.zoneout import zoneout
from jdrop.nnx._layer import Common, Stochastic, hold_rate, read_rate

# An LSTM's h feeds only its recurrent kernels. The others also use theirs directly.
_LSTMS = (nnx.LSTMCell, nnx.OptimizedLSTMCell)
_ONE_KERNEL = (nnx.GRUCell, nnx.SimpleCell)


class _Wrapper(Stochastic, nnx.RNNCellBase):
    def __init__(self, cell: nnx.RNNCellBase, rate: ArrayLike, **common: Unpack[Common]) -> None:
        cells.check_cell(cell, nnx.Module)
        super().__init__(rate, **common)
        self.cell = cell

    @property
    def num_feature_axes(self) -> int:
        return self.cell.num_feature_axes


class ZoneoutCell(_Wrapper):
    """An RNN cell whose units each keep their previous value with probability `rate`.

    Every step draws a fresh mask. The carry is the wrapped cell's.

    Args:
        cell: Any cell. An output that is part of its carry is zoned out with it.
        rate: As in `jdrop.zoneout`.
        **common: `Dropout`'s `deterministic`, `rng_collection`, `rngs`, `axis_name` and
            `forward_mode`.

    Example:
        >>> import jdrop.nnx
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> cell = jdrop.nnx.ZoneoutCell(nnx.GRUCell(3, 4, rngs=rngs), 0.1, rngs=rngs)
        >>> nnx.RNN(cell)(jnp.ones((2, 5, 3))).shape
        (2, 5, 4)
    """

    def initialize_carry(self, input_shape: tuple[int, ...], *args: Any, **kwargs: Any) -> State:
        """The wrapped cell's first carry."""
        return self.cell.initialize_carry(input_shape, *args, **kwargs)

    def __call__(self, carry: State, inputs: Array) -> Step:
        """One step, which gives `(carry, outputs)`."""
        switch, step = self._switch_of_call(None, None), self.cell(carry, inputs)
        if not switch.is_on:
            return step

        def mix(previous: list[Array], new: list[Array]) -> tuple[list[Array], list[Array]]:
            return zoneout(
                self._next_key() if switch.needs_key else None,
                previous,
                new,
                switch.rate,
                deterministic=switch.deterministic,
                axis_name=self.axis_name,
                forward_mode=self.forward_mode,
            )

        def step_a_copy() -> Step:
            return nnx.clone(self.cell, graph=True)(carry, inputs)

        return cells.zone_out_step(self, carry, step, mix, step_a_copy)


class RecurrentDropoutCell(_Wrapper):
    """An RNN cell that drops the same inputs and hidden units at every step.

    `initialize_carry` draws masks for each example, and the carry holds them beside the wrapped
    cell's, which is `carry.state`. Only the `h` that feeds the recurrent kernels is dropped: never
    an LSTM's `c`, nor the `h` that a GRU's update gate passes on.

    Args:
        cell: One of Flax's cells, or any cell if `recurrent_rate` is 0.
        rate: The probability of dropping an input feature.
        recurrent_rate: The probability of dropping a hidden unit. The default is `rate`.
        **common: `Dropout`'s `deterministic`, `rng_collection`, `rngs`, `axis_name` and
            `forward_mode`.

    Reference:
        Gal and Ghahramani, "A theoretically grounded application of dropout in recurrent
        neural networks", 2016.
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        rate: ArrayLike,
        *,
        recurrent_rate: ArrayLike | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(cell, rate, **common)
        self.recurrent_rate = (
            None if recurrent_rate is None else hold_rate(recurrent_rate, "recurrent_rate")
        )
        self._check_reach(self._switches(deterministic=False))

    def _switches(self, deterministic: ArrayLike) -> cells.Switches:
        recurrent_rate = self.rate if self.recurrent_rate is None else self.recurrent_rate
        return cells.Switches(
            self._switch(read_rate(self.rate), deterministic),
            self._switch(read_rate(recurrent_rate), deterministic, "recurrent_rate"),
        )

    def _check_reach(self, switches: cells.Switches) -> None:
        if switches.hidden.is_on and not isinstance(self.cell, _LSTMS + _ONE_KERNEL):
            raise cells.unknown_cell(self.cell)

    def _step(self, state: State, inputs: Array, drop: cells.Drop | None) -> Step:
        cell = self.cell
        if drop is None:
            return cell(state, inputs)
        if isinstance(cell, _ONE_KERNEL):
            # A shallow copy has the same Variables, and the cell itself is never changed.
            stand_in = copy.copy(cell)
            vars(stand_in)["dense_h"] = lambda h: cell.dense_h(drop(h))
            return stand_in(state, inputs)
        c, h = state
        return cell((c, drop(h)), inputs)

    def initialize_carry(
        self, input_shape: tuple[int, ...], *args: Any, **kwargs: Any
    ) -> cells.CellCarry:
        """The wrapped cell's first carry, with fresh masks from this module's own stream."""
        state = self.cell.initialize_carry(input_shape, *args, **kwargs)
        switches = self._switches(self._flag())
        return cells.draw_masks(self, switches, state, input_shape, self._next_key)

    def __call__(self, carry: cells.CellCarry, inputs: Array) -> Step:
        """One step, which gives `(carry, outputs)`."""
        switches = self._switches(self._flag())
        self._check_reach(switches)  # `with_dropout` may have raised the rate from 0.
        return cells.masked_step(self, switches, carry, inputs, self._step)
