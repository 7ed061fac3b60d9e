"""Zoneout and recurrent dropout around the cells of `flax.linen.RNN`.

By default `nn.RNN` hides the dropout key from its steps, so both cells take theirs in
`initialize_carry`, and keep what they drew in the carry.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.core
import jax
from flax import linen as nn
from flax.linen.module import InterceptorContext
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jdrop._bindings import cells, layers
from jdrop._bindings.cells import CellCarry, State, Step
from jdrop._core import checks, meshes
from jdrop._variants.zoneout import zoneout
from jdrop.linen._layer import Stochastic

Pair = tuple[Array, Array]

# An LSTM's h feeds only its recurrent kernels. The others also use theirs directly.
_LSTMS = (nn.LSTMCell, nn.OptimizedLSTMCell, nn.ConvLSTMCell)
_GATED = (nn.GRUCell, nn.MGUCell, nn.SimpleCell)
_RECURRENT_KERNELS = ("h", "hf", "hn", "hr", "hz")


def _step(cell: nn.RNNCellBase, state: State, inputs: Array, drop: cells.Drop | None) -> Step:
    """One step of a cell, with `drop` applied to what feeds its recurrent kernels."""
    if drop is None:
        return cell(state, inputs)
    if isinstance(cell, _LSTMS):
        c, h = state
        return cell((c, drop(h)), inputs)
    reached = []

    def intercept(
        call: Callable[..., Any], args: Any, kwargs: dict[str, Any], context: InterceptorContext
    ) -> Any:
        module = context.module
        is_kernel = module.name in _RECURRENT_KERNELS and isinstance(module.parent, _GATED)
        if is_kernel and context.method_name == "__call__":
            reached.append(module.name)
            args = (drop(args[0]), *args[1:])
        return call(*args, **kwargs)

    # A subclass may come from nn.jit, which would keep this step's masks in its cached trace.
    uncached = contextlib.nullcontext() if type(cell) in _GATED else jax.disable_jit()
    with uncached, nn.intercept_methods(intercept):
        step = cell(state, inputs)
    if not reached:
        raise cells.unknown_cell(cell)
    return step


def _step_a_copy(cell: nn.RNNCellBase, state: State, inputs: Array) -> Step:
    """One step that leaves the cell's variables and its count of keys as they are."""
    unbound, variables = cell.unbind()
    rngs = {"params": jax.random.key(0)}  # Linen falls back on this one for every collection.
    copies = flax.core.unfreeze(dict(variables))
    scope = flax.core.Scope(copies, rngs, mutable=True, path=cell.path)
    return unbound.clone(parent=scope)(state, inputs)


def _for_each_example(function: Callable[..., Any], keys: Array) -> Callable[..., Any]:
    for _ in keys.shape:
        function = jax.vmap(function)
    return function


def _keys_for(leaf: Array, number: int, keys: Array) -> Array:
    """The examples' keys for one leaf of the state, sharded as its batch is.

    They are the ones that `zoneout` derives for that leaf when it is given the whole state.
    """
    sharding = meshes.explicit(leaf)
    has_batch = leaf.shape[: keys.ndim] == keys.shape
    if sharding is not None:
        spec = sharding.spec[: keys.ndim] if has_batch else ()
        keys = meshes.reshard(keys, NamedSharding(sharding.mesh, jax.P(*spec)))
    if not has_batch:
        keys = keys[(0,) * keys.ndim]
    if number == 0:
        return keys
    return _for_each_example(lambda key: jax.random.fold_in(key, number), keys)(keys)


class _Wrapper(Stochastic, nn.RNNCellBase):
    cell: nn.RNNCellBase
    rate: ArrayLike
    _: dataclasses.KW_ONLY
    deterministic: ArrayLike = False

    @nn.nowrap
    def _check_options(self) -> None:
        super()._check_options()
        cells.check_cell(self.cell, nn.Module)
        checks.rate(self.rate)

    @property
    def num_feature_axes(self) -> int:
        return self.cell.num_feature_axes

    @nn.nowrap
    def _start(self, rng: Array, input_shape: tuple[int, ...]) -> tuple[State, layers.NextKey]:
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

    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> CellCarry:
        """The first carry. Its keys come from `make_rng`, or from `rng` if the cell is unbound."""
        state, next_key = self._start(rng, input_shape)
        if not self._switch(self.rate, self.deterministic).needs_key:
            return CellCarry(state, None)
        key = next_key()
        axes = meshes.differing_axes(self.axis_name, key, meshes.tracked_axes(), shared=True)
        key = meshes.fold(layers.typed_key(key), axes)
        return CellCarry(state, jax.random.split(key, input_shape[: -self.num_feature_axes]))

    def __call__(self, carry: CellCarry, inputs: Array) -> Step:
        """One step, which gives `(carry, outputs)`."""
        switch = self._switch(self.rate, self.deterministic)
        previous, keys = cells.check_carry(carry, switch.needs_key)
        state, outputs = step = self.cell(previous, inputs)
        if not switch.is_on:
            return CellCarry(state, keys), outputs
        step_keys = None
        if switch.needs_key:
            split = _for_each_example(lambda key: tuple(jax.random.split(key)), keys)
            keys, step_keys = split(keys)

        def mix_example(key: Array | None, old: Array, new: Array) -> Pair:
            return zoneout(
                key,
                old,
                new,
                switch.rate,
                deterministic=switch.deterministic,
                axis_name=(),  # The keys already differ along the axes that the user named.
                forward_mode=self.forward_mode,
            )

        def mix_leaf(number: int, old: Array, new: Array) -> Pair:
            if step_keys is None:
                return mix_example(None, old, new)
            leaf_keys = _keys_for(new, number, step_keys)
            old = meshes.reshard(old, meshes.explicit(new))  # vmap wants all three sharded alike.
            return _for_each_example(mix_example, leaf_keys)(leaf_keys, old, new)

        def mix(olds: list[Array], news: list[Array]) -> tuple[list[Array], list[Array]]:
            pairs = list(map(mix_leaf, range(len(news)), olds, news))
            return [value for value, _ in pairs], [mask for _, mask in pairs]

        step_a_copy = functools.partial(_step_a_copy, self.cell, previous, inputs)
        state, outputs = cells.zone_out_step(self, previous, step, mix, step_a_copy)
        return CellCarry(state, keys), outputs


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
    def _check_options(self) -> None:
        super()._check_options()
        if self.recurrent_rate is not None:
            checks.rate(self.recurrent_rate, "recurrent_rate")

    @nn.nowrap
    def _switches(self) -> cells.Switches:
        recurrent_rate = self.rate if self.recurrent_rate is None else self.recurrent_rate
        hidden = self._switch(recurrent_rate, self.deterministic, "recurrent_rate")
        if hidden.is_on and not isinstance(self.cell, _LSTMS + _GATED):
            raise cells.unknown_cell(self.cell)
        return cells.Switches(self._switch(self.rate, self.deterministic), hidden)

    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> CellCarry:
        """The first carry. Its masks come from `make_rng`, or from `rng` if the cell is unbound."""
        switches = self._switches()
        state, next_key = self._start(rng, input_shape)
        return cells.draw_masks(self, switches, state, input_shape, next_key)

    def __call__(self, carry: CellCarry, inputs: Array) -> Step:
        """One step, which gives `(carry, outputs)`."""
        step = functools.partial(_step, self.cell)
        return cells.masked_step(self, self._switches(), carry, inputs, step)
