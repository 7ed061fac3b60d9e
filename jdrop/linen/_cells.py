"""Zoneout and recurrent dropout around the cells of `flax.linen.RNN`.

By default `nn.RNN` hides the dropout key from its steps, so both cells take theirs in
`initialize_carry`, and keep what they drew in the carry.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import cells, layers
from jdrop._core import checks, meshes
from jdrop._core.switch import Switch
from jdrop._variants.zoneout import zoneout
from jdrop.linen._layer import Stochastic

# An LSTM's h feeds only its recurrent kernels. The others also use theirs directly.
_LSTMS = (nn.LSTMCell, nn.OptimizedLSTMCell, nn.ConvLSTMCell)
_GATED = (nn.GRUCell, nn.MGUCell, nn.SimpleCell)
_RECURRENT_KERNELS = ("h", "hf", "hn", "hr", "hz")


def _step(cell: Any, state: Any, inputs: Array, drop: cells.Drop | None = None) -> Any:
    """One step of a cell, with `drop` applied to what feeds its recurrent kernels."""
    if drop is None:
        state, outputs = cell(state, inputs)
    elif isinstance(cell, _LSTMS):
        state, outputs = cell((state[0], drop(state[1])), inputs)
    else:
        state, outputs = _step_with_dropped_kernels(cell, state, inputs, drop)
    # Flax's cells output their h, but nn.remat hides from zoneout that it is the same array.
    if inspect.unwrap(type(cell).__call__).__module__ == nn.RNNCellBase.__module__:
        outputs = jax.tree.leaves(state)[-1]
    return state, outputs


def _step_with_dropped_kernels(cell: Any, state: Any, inputs: Array, drop: cells.Drop) -> Any:
    reached = []

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        is_kernel = module.name in _RECURRENT_KERNELS and isinstance(module.parent, _GATED)
        if is_kernel and context.method_name == "__call__":
            reached.append(module.name)
            args = (drop(args[0]), *args[1:])
        return call(*args, **kwargs)

    with nn.intercept_methods(intercept):
        result = cell(state, inputs)
    if not reached:
        raise cells.unknown_cell(cell)
    return result


class _Wrapper(Stochastic, nn.RNNCellBase):
    cell: nn.RNNCellBase
    rate: ArrayLike
    _: dataclasses.KW_ONLY
    deterministic: ArrayLike = False

    @property
    def num_feature_axes(self) -> int:
        return self.cell.num_feature_axes

    @nn.nowrap
    def _start(self, rng: Array, input_shape: tuple[int, ...]) -> tuple[Any, layers.NextKey]:
        """The wrapped cell's first carry, and where this cell's key comes from."""
        if self.scope is None:
            rng, key = jax.random.split(rng)
            return self.cell.initialize_carry(rng, input_shape), lambda: key
        # Not from rng: nn.RNN passes the same one each time, unless it is given init_key.
        next_key = functools.partial(self.make_rng, self.rng_collection)
        return self.cell.initialize_carry(rng, input_shape), next_key


class ZoneoutCell(_Wrapper):
    """An RNN cell whose units each keep their previous value with probability `rate`.

    Every step draws a fresh mask. The carry holds a key for each example beside the wrapped
    cell's carry, which is `carry.state`.

    Attributes:
        cell: Any cell. An output that is part of its carry is zoned out with it.
        rate: As in `jdrop.zoneout`.
        deterministic: Turns zoneout off. `rng_collection`, `axis_name` and `forward_mode` are
            as in `Dropout`.

    Example:
        >>> import jdrop.linen
        >>> from flax import linen as nn
        >>> rnn = nn.RNN(jdrop.linen.ZoneoutCell(nn.GRUCell(4), 0.1))
        >>> y, variables = rnn.init_with_output(jax.random.key(0), jnp.ones((2, 5, 3)))
        >>> y.shape
        (2, 5, 4)
    """

    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Any:
        """The first carry. Its keys come from `make_rng`, or from `rng` if the cell is unbound."""
        state, next_key = self._start(rng, input_shape)
        if not Switch.of_layer(self.rate, self.deterministic).needs_key:
            return cells.CellCarry(state, None)
        key = next_key()
        axes = meshes.differing_axes(self.axis_name, key, meshes.tracked_axes(), shared=True)
        key = meshes.fold(layers.typed_key(key), axes)
        return cells.CellCarry(state, jax.random.split(key, input_shape[: -self.num_feature_axes]))

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, Array]:
        """One step, which gives `(carry, outputs)`."""
        random = Switch.of_layer(self.rate, self.deterministic).needs_key
        previous, keys = cells.check_carry(carry, random)

        def mix(key: Array | None, old: Any, new: Any) -> Any:
            return zoneout(
                key,
                old,
                new,
                self.rate,
                deterministic=self.deterministic,
                axis_name=(),
                forward_mode=self.forward_mode,
            )[0]

        split, now = lambda key: tuple(jax.random.split(key)), None
        if random:
            for _ in keys.shape:
                split, mix = jax.vmap(split), jax.vmap(mix)
            keys, now = split(keys)
        step = _step(self.cell, previous, inputs)
        state, outputs = cells.mix_step(functools.partial(mix, now), previous, step)
        return cells.CellCarry(state, keys), outputs


class RecurrentDropoutCell(_Wrapper):
    """An RNN cell that drops the same inputs and hidden units at every step.

    `initialize_carry` draws masks for each example, and the carry holds them beside the wrapped
    cell's, which is `carry.state`. Only the `h` that feeds the recurrent kernels is dropped: never
    an LSTM's `c`, nor the `h` that a GRU's update gate passes on.

    Attributes:
        cell: One of Flax's cells, or any cell if `recurrent_rate` is 0.
        rate: The probability of dropping an input feature.
        recurrent_rate: The probability of dropping a hidden unit. The default is `rate`.
        deterministic: Turns dropout off. `rng_collection`, `axis_name` and `forward_mode` are
            as in `Dropout`.

    Reference:
        Gal and Ghahramani, "A theoretically grounded application of dropout in recurrent
        neural networks", 2016.
    """

    _: dataclasses.KW_ONLY
    recurrent_rate: ArrayLike | None = None

    @nn.nowrap
    def _rates(self) -> tuple[Any, Any]:
        if self.recurrent_rate is None:
            return self.rate, self.rate
        checks.rate(self.recurrent_rate, "recurrent_rate")
        return self.rate, self.recurrent_rate

    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Any:
        """The first carry. Its masks come from `make_rng`, or from `rng` if the cell is unbound."""
        rates = self._rates()
        if Switch.of_layer(rates[1]).is_on and not isinstance(self.cell, _LSTMS + _GATED):
            raise cells.unknown_cell(self.cell)
        state, next_key = self._start(rng, input_shape)
        return cells.draw_masks(self, state, input_shape, rates, self.deterministic, next_key)

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, Array]:
        """One step, which gives `(carry, outputs)`."""
        step = functools.partial(_step, self.cell)
        return cells.masked_step(self, carry, inputs, self._rates(), self.deterministic, step)
