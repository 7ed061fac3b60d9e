"""Block sizes. They are reasoned from an H100's limits; `python -m benchmarks.gpu` races others."""

from typing import NamedTuple

from jdrop._attention.back_end import Call

ROWS = 64
"""The rows of one warpgroup, which Hopper's matrix instruction fixes."""
WARPGROUPS = 2
"""How many warpgroups compute in a block. One more copies."""
BLOCK = ROWS * WARPGROUPS


class Tuning(NamedTuple):
    """One kernel's settings."""

    columns: int
    """A tile's width: 32, 64 or 128."""
    stages: int
    """How many tiles shared memory holds: 2 or 4. Dividing by 3 costs registers."""
    take_turns: bool
    """Whether one warpgroup's softmax is made to overlap the other's products."""


class Tunings(NamedTuple):
    """The settings of the forward kernel, and of those for the queries' and the keys' gradients."""

    forward: Tuning
    queries: Tuning
    keys: Tuning


def choose(call: Call) -> Tunings:
    """The widest tiles that fit in registers and shared memory."""
    scoring = call.spec.scoring
    is_plain = scoring.bias is None and scoring.score_fn is None
    is_shallow = max(call.query.shape[-1], call.value.shape[-1]) == 64
    stages = 4 if scoring.bias is None else 2
    return Tunings(
        forward=Tuning(128 if is_plain else 64, stages if is_shallow else 2, take_turns=True),
        queries=Tuning(128 if is_plain and is_shallow else 64, stages, take_turns=False),
        keys=Tuning(64 if is_plain or is_shallow else 32, stages, take_turns=False),
    )
