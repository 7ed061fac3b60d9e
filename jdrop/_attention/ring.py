"""Keys that are split over devices: each device's block visits every other in turn.

This is ring attention (Liu et al., 2023). No device ever holds all the keys or their gradient.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jdrop._attention.back_end import BackEnd, Call, Cotangents, Gradients, Origin, Result
from jdrop._attention.differentiable import beside_outputs
from jdrop._attention.spec import Scoring
from jdrop._attention.tile import KEYS, QUERIES, Tile, repeat
from jdrop._core import meshes
from jdrop._core.meshes import Axes

# The keys in a piece are a multiple of this, which suits every back end.
_KEY_UNIT = 128

Block = tuple[Array, Array]
"""A block's keys and values, or their gradients."""


def _merge(first: Result, second: Result) -> Result:
    """The result over the keys of both."""
    largest = lax.stop_gradient(jnp.maximum(first.largest, second.largest))
    totals = [part.total * jnp.exp(part.largest - largest) for part in (first, second)]
    total = totals[0] + totals[1]
    shares = [beside_outputs(part / jnp.where(total == 0, 1, total)) for part in totals]
    out = first.out * shares[0] + second.out.astype(first.out.dtype) * shares[1]
    return Result(out, largest, total)


def _largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, limit + 1) if number % n == 0)


def _over_pieces[T](call: Call, step: Callable[[T, Tile], T], state: T) -> T:
    """Folds `step` over pieces of this device's keys, so that few are in flight at a time."""
    heads, (keys, key_heads) = call.shape[1], call.key.shape[1:3]
    across = _largest_divisor(key_heads, call.sequence_shards)
    along = (
        1
        if keys % _KEY_UNIT
        else _largest_divisor(keys // _KEY_UNIT, call.sequence_shards // across)
    )
    size = {"h": heads // across, "k": key_heads // across, "s": keys // along}

    def at(state: T, number: Array) -> T:
        index = {"h": number // along, "k": number // along, "s": number % along}
        return step(state, Tile({axis: index[axis] * size[axis] for axis in size}, size))

    return repeat(across * along, at, state)


def on_ring(inner: BackEnd, axes: Axes) -> BackEnd:
    """`inner` for a call that holds this device's keys, and a `spec` that covers all of them."""

    def pass_on(block: Block) -> Block:
        size = lax.axis_size(axes)
        return lax.ppermute(block, axes, [(i, (i + 1) % size) for i in range(size)])

    def own_block(call: Call, piece: Tile) -> Block:
        return piece.read(call.key, KEYS), piece.read(call.value, KEYS)

    def visit(call: Call, piece: Tile, block: Block, turn: Array) -> tuple[Call, Tile]:
        """The call for the block that this device holds on its `turn`, and that block's tile."""
        owner = (lax.axis_index(axes) - turn) % call.sequence_shards
        first_key = meshes.vary_like(owner * call.key.shape[1] + piece.start["s"], call)
        tile, origin = Tile({**piece.start, "s": first_key}, piece.size), call.origin or Origin()
        part = dataclasses.replace(
            call,
            query=piece.read(call.query, QUERIES),
            key=block[0],
            value=block[1],
            spec=tile.read_spec(call.spec),
            origin=origin._replace(head=origin.head + piece.start["h"], key=first_key),
        )
        return part, tile

    def forward(call: Call) -> Result:
        def circulate(result: Result, piece: Tile) -> Result:
            def step(state: tuple[Result, Block], turn: Array) -> tuple[Result, Block]:
                result, block = state
                found = inner.forward(visit(call, piece, block, turn)[0])
                merged = _merge(piece.read_result(result), found)
                return piece.write_result(result, merged), pass_on(block)

            return repeat(call.sequence_shards, step, (result, own_block(call, piece)))[0]

        return _over_pieces(call, circulate, call.empty_result())

    def backward(call: Call, result: Result, cotangents: Cotangents, wanted: Scoring) -> Gradients:
        def circulate(sums: Gradients, piece: Tile) -> Gradients:
            def step(state: tuple[Gradients, Block], turn: Array) -> tuple[Gradients, Block]:
                sums, block = state
                part, tile = visit(call, piece, block, turn)
                found = inner.backward(
                    part,
                    piece.read_result(result),
                    piece.read_cotangents(cotangents),
                    tile.read_scoring(wanted),
                )
                # A block's gradients travel with it, and are home after the last turn.
                key, value = pass_on(
                    (piece.add(sums.key, found.key, KEYS), piece.add(sums.value, found.value, KEYS))
                )
                query = piece.add(sums.query, found.query, QUERIES)
                scoring = tile.add_scoring(sums.scoring, found.scoring)
                return Gradients(query, key, value, scoring), pass_on(block)

            block = own_block(call, piece)
            key, value = (jnp.zeros_like(x, sums.key.dtype) for x in block)
            found, _ = repeat(
                call.sequence_shards, step, (sums._replace(key=key, value=value), block)
            )
            return found._replace(
                key=piece.write(sums.key, found.key, KEYS),
                value=piece.write(sums.value, found.value, KEYS),
            )

        return _over_pieces(call, circulate, call.zero_gradients(wanted))

    return inner._replace(forward=forward, backward=backward)
