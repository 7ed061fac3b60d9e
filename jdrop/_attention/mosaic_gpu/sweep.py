"""What the three kernels share: a block holds 128 rows, and sweeps over their visible tiles.

Two warpgroups compute, on 64 rows each. A third copies the columns' operands ahead of them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop._attention.back_end import Origin
from jdrop._attention.mosaic_gpu import pipeline
from jdrop._attention.mosaic_gpu.operands import Operand, column_numbers, entry, row_numbers
from jdrop._attention.mosaic_gpu.pipeline import Queue, Ref, Turns
from jdrop._attention.mosaic_gpu.schedule import Schedule
from jdrop._attention.mosaic_gpu.slab import QUERIES, Slab
from jdrop._attention.mosaic_gpu.tuning import BLOCK, ROWS, WARPGROUPS, Tuning
from jdrop._attention.score_fn import Positions

# The three warpgroups start with 168 registers a thread each, and then share them out.
_REGISTERS = 3 * 168


class Inputs(NamedTuple):
    """A kernel's arrays, or inside it their references."""

    held: tuple[Ref, ...]
    """`(B, rows, heads, depth)` each."""
    streamed: tuple[Ref, Ref]
    """`(B, columns, heads, depth)` each."""
    operands: Any
    """A tree of `Operand`s."""
    schedule: Schedule | None
    """`None` if nothing is hidden."""
    starts: Ref
    """The call's origin, and then the slab's first row."""


class Outputs(NamedTuple):
    """A kernel's results for one slab, their types, or their references."""

    matrices: tuple[Ref, ...]
    """`(B, rows, heads, depth)` each."""
    vectors: tuple[Ref, ...] = ()
    """`(B, H, rows)` each."""
    weights: Ref | None = None
    """`(B, H, rows, columns)`, which hidden tiles leave unwritten."""


class _Scratch(NamedTuple):
    held: list[Ref]
    has_arrived: Ref
    results: list[Ref | None]
    """`None` for a result that can leave through the buffer of a held matrix."""
    first: Queue
    second: Queue
    operands: Queue
    turns: Turns


def _is_operand(x: Any) -> bool:
    return isinstance(x, Operand)


def _streamed(operands: Any) -> list[Operand]:
    return [x for x in jax.tree.leaves(operands, _is_operand) if x.is_streamed]


def _loop(start: Array | int, end: Array | int, body: Callable[..., Any], carry: Any) -> Any:
    if isinstance(start, int) and isinstance(end, int) and end - start <= 1:
        return body(jnp.int32(start), carry) if end > start else carry
    # In `shard_map` on JAX 0.11 a loaded number is typed as varying, but a sum in a kernel is not.
    return lax.fori_loop(jnp.int32(start) + 0, jnp.int32(end), body, carry)


@dataclasses.dataclass(frozen=True)
class Block:
    """One warpgroup's view of the block that it is part of."""

    slab: Slab
    tuning: Tuning
    inputs: Inputs
    outputs: Outputs
    scratch: _Scratch
    example: Array
    head: Array
    """The head of the held matrices."""
    number: Array
    """Which block of the slab it is."""
    warpgroup: Array

    @property
    def first_row(self) -> Array:
        """The warpgroup's first row within the slab."""
        return self.number * BLOCK + self.warpgroup * ROWS

    @property
    def held(self) -> list[Ref]:
        return [buffer.at[self.warpgroup] for buffer in self.scratch.held]

    def read_fixed(self, operand: Operand, head: Array) -> Array:
        return operand.read_fixed(self.example, head, self.first_row, self.tuning.columns)

    def _fixed_operands(self, head: Array) -> Any:
        def read(x: Operand) -> Operand | Array:
            return x if x.is_streamed else self.read_fixed(x, head)

        return jax.tree.map(read, self.inputs.operands, is_leaf=_is_operand)

    def _walk(
        self, prepare: Callable[[Array], Any], visit: Callable[["Tile", Any], Any], carry: Any
    ) -> tuple[Array, Any]:
        """Visits the tiles, in the one order that copying and computing both follow."""
        schedule, columns = self.inputs.schedule, self.tuning.columns
        group = self.slab.shape[1] // self.inputs.held[0].shape[2]

        def one_head(member: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            steps, carry = state
            head = self.head * group + member
            whole: Array | int
            end: Array | int
            if schedule is None:
                length = self.slab.shape[self.slab.column_axis]
                whole, end = length // columns, -(-length // columns)
            else:
                at = (*entry(schedule.tiles, self.example, head), self.number)
                whole, end = schedule.ends[*at, 0], schedule.ends[*at, 1]
            fixed = prepare(head)
            starts = [self.inputs.starts[i] for i in range(5)]

            def one_tile(is_whole: bool, turn: Array, carry: Any) -> Any:
                number = turn if schedule is None else schedule.tiles[*at, turn]
                return visit(Tile(self, head, number, steps + turn, is_whole, fixed, starts), carry)

            carry = _loop(0, whole, functools.partial(one_tile, True), carry)
            return steps + end, _loop(whole, end, functools.partial(one_tile, False), carry)

        return _loop(0, group, one_head, (jnp.int32(0), carry))

    def copy(self) -> None:
        """The copying warpgroup's whole job."""
        scratch, columns = self.scratch, self.tuning.columns
        operands = _streamed(self.inputs.operands)

        def fill(tile: Tile, _: None) -> None:
            def part(ref: Ref) -> Ref:
                head = lax.div(tile.head, np.int32(self.slab.shape[1] // ref.shape[2]))
                return ref.at[self.example, pl.ds(tile.number * columns, columns), head]

            first, second = map(part, self.inputs.streamed)
            at = self.example, tile.head, self.number, tile.number, columns
            scratch.first.fill(tile.step, [first])
            if operands:
                scratch.operands.fill(tile.step, [x.source(*at) for x in operands])
            scratch.second.fill(tile.step, [second])

        steps, _ = self._walk(lambda _: None, fill, None)
        for queue in (scratch.first, scratch.operands, scratch.second):
            if queue is not None:
                queue.drain(steps)

    def sweep(self, step: Callable[["Tile", Any], Any], carry: Any) -> Any:
        """Loads the held matrices, then folds `step` over the tiles.

        A step must wait for and release everything once, and call `turns.meet` twice.
        """
        rows = pl.ds(pl.multiple_of(self.inputs.starts[4] + self.first_row, ROWS), ROWS)
        sources = [ref.at[self.example, rows, self.head] for ref in self.inputs.held]
        pipeline.load(sources, self.held, self.scratch.has_arrived.at[self.warpgroup])
        walk = functools.partial(self._walk, self._fixed_operands, step, carry)
        return self.scratch.turns.staggered(self.warpgroup, walk)[1]

    def write(self, matrices: Sequence[Array], vectors: Sequence[Array] = ()) -> None:
        """Writes the warpgroup's rows of the results."""
        rows = pl.ds(self.first_row, ROWS)
        for ref, vector in zip(self.outputs.vectors, vectors, strict=True):
            ref[self.example, self.head, rows] = vector
        buffers = [
            held if own is None else own.at[self.warpgroup]
            for held, own in zip(self.held, self.scratch.results, strict=False)
        ]
        targets = [ref.at[self.example, rows, self.head] for ref in self.outputs.matrices]
        pipeline.store(matrices, buffers, targets)


@dataclasses.dataclass(frozen=True)
class Tile:
    """One warpgroup's 64 rows of one tile of the weights."""

    block: Block
    head: Array
    """The query head."""
    number: Array
    step: Array
    is_whole: bool
    """Whether every row sees every column."""
    fixed: Any
    """The operands, with a value in place of each that is not streamed."""
    starts: list[Array]

    @property
    def held(self) -> list[Ref]:
        """`block.held`, at an address that seems to change with each step.

        Otherwise each slice's descriptor is computed before the loop, and takes two registers.
        """
        zero = self.step >> 30
        return [buffer.at[self.block.warpgroup + zero] for buffer in self.block.scratch.held]

    def read_operands(self) -> Any:
        """Waits for the operands, and gives a scalar or a tile for each."""
        queue = self.block.scratch.operands
        buffers = iter(() if queue is None else queue.wait(self.step))

        def read(x: Operand | Array) -> Array:
            if isinstance(x, Operand):
                return x.read_streamed(next(buffers), self.block.warpgroup)
            return x

        return jax.tree.map(read, self.fixed, is_leaf=_is_operand)

    def release_operands(self) -> None:
        if (queue := self.block.scratch.operands) is not None:
            queue.release_after_loads(self.step)

    @property
    def positions(self) -> Positions:
        """Where its weights lie in the whole attention."""
        block, columns = self.block, self.block.tuning.columns
        origin, slab = Origin(*self.starts[:4]), block.slab
        row = row_numbers(origin[slab.row_axis] + self.starts[4] + block.first_row, columns)
        column = column_numbers(origin[slab.column_axis] + self.number * columns, columns)
        query, key = (row, column) if slab.row_axis == QUERIES else (column, row)
        return Positions(origin.batch + block.example, origin.head + self.head, query, key)

    @property
    def in_bounds(self) -> Array | None:
        """Which columns exist, or `None` if all do."""
        slab, columns = self.block.slab, self.block.tuning.columns
        length = slab.shape[slab.column_axis]
        if length % columns == 0:
            return None
        return column_numbers(self.number * columns, columns) < length

    def write_weights(self, values: Array) -> None:
        block, columns = self.block, self.block.tuning.columns
        rows, part = pl.ds(block.first_row, ROWS), pl.ds(self.number * columns, columns)
        assert block.outputs.weights is not None
        block.outputs.weights[block.example, self.head, rows, part] = values


def _scratch(inputs: Inputs, outputs: Outputs, tuning: Tuning) -> _Scratch:
    def matrices(count: int, rows: int, x: Any) -> Ref:
        return pipeline.matrices((count, rows, x.shape[-1]), x.dtype, tuning.columns)

    for_rows = functools.partial(matrices, WARPGROUPS, ROWS)
    first, second = (
        Queue.of([matrices(tuning.stages, tuning.columns, x)]) for x in inputs.streamed
    )
    buffers = [operand.buffer(tuning) for operand in _streamed(inputs.operands)]
    return _Scratch(
        held=[for_rows(x) for x in inputs.held],
        has_arrived=plgpu.Barrier(num_arrivals=len(inputs.held), num_barriers=WARPGROUPS),
        results=[
            None if result.shape[-1] == held.shape[-1] else for_rows(result)
            for result, held in zip(outputs.matrices, inputs.held, strict=False)
        ],
        first=first,
        second=second,
        operands=Queue.of(buffers) if buffers else None,  # type: ignore[arg-type]
        turns=Turns.of(tuning.take_turns),
    )


def launch(
    compute: Callable[[Block], None],
    inputs: Inputs,
    outputs: Outputs,
    slab: Slab,
    tuning: Tuning,
    *,
    approx_math: bool,
) -> Outputs:
    """Runs `compute` in each computing warpgroup of each block."""
    examples, _, heads, _ = inputs.held[0].shape
    blocks = slab.rows // BLOCK
    # The keys' gradient at depth 128 needs every register that copying can spare.
    for_copying = 24 if any(x.shape[-1] > 64 for x in inputs.streamed) else 40
    arrays, in_tree = jax.tree.flatten(inputs)
    types, out_tree = jax.tree.flatten(outputs)

    def kernel(*refs: Ref) -> None:
        *refs, scratch = refs  # type: ignore[assignment]
        # Neighbours share a head's columns in the cache. Under a causal mask the last queries
        # and the first keys have the most work, so they start first.
        index = lax.axis_index("block")
        number, pair = lax.rem(index, np.int32(blocks)), lax.div(index, np.int32(blocks))
        block = Block(
            slab,
            tuning,
            jax.tree.unflatten(in_tree, refs[: len(arrays)]),
            jax.tree.unflatten(out_tree, refs[len(arrays) :]),
            scratch,
            example=lax.div(pair, np.int32(heads)),
            head=lax.rem(pair, np.int32(heads)),
            number=blocks - 1 - number if slab.row_axis == QUERIES else number,
            warpgroup=lax.axis_index("warpgroup"),
        )

        def computing() -> None:
            plgpu.set_max_registers((_REGISTERS - for_copying) // WARPGROUPS, action="increase")
            compute(block)

        def copying() -> None:
            plgpu.set_max_registers(for_copying, action="decrease")
            block.copy()

        lax.cond(block.warpgroup < WARPGROUPS, computing, copying)

    results = plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types=[_scratch(inputs, outputs, tuning)],
        grid=(math.prod((examples, heads, blocks)),),
        grid_names=("block",),
        num_threads=WARPGROUPS + 1,
        thread_name="warpgroup",
        kernel_name=f"jdrop_attention_{compute.__name__}",
        compiler_params=plgpu.CompilerParams(approx_math=approx_math),
    )(*arrays)
    return jax.tree.unflatten(out_tree, results)


def is_interpreted() -> bool:
    """Whether a kernel traced now would run in the interpreter, which has side effects."""
    nothing = plgpu.kernel(lambda _: None, out_type=jax.ShapeDtypeStruct((1,), np.int32))
    return bool(jax.make_jaxpr(nothing)().effects)
