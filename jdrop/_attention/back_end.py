"""What a back end is given, and what it gives back."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdrop._attention.spec import Scoring, Spec
from jdrop._core import meshes

Shape = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """The mask `draw_mask(key, shape, rate)`, of which a back end draws the parts that it needs."""

    key: Array
    """The key's uint32 words."""
    rate: Array
    """A float32 scalar, which is 0 where a traced flag turns dropout off."""
    kept_scale: Array
    """The factor for kept weights: NaN for a traced rate that is no probability."""
    shape: Shape = dataclasses.field(metadata={"static": True})
    """`(B, H, T, S)` or `(1, 1, T, S)`, of the whole attention and not of one device's part."""


class Origin(NamedTuple):
    """Where a call's first example, query head, query and key lie in the whole attention."""

    batch: Array | int = 0
    head: Array | int = 0
    query: Array | int = 0
    key: Array | int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """Attention over the whole weights, or over the box of them that one device works on.

    The arrays, those of `spec` too, are already cut to the box. Positions and the dropout mask
    are those of the whole, so a back end adds `origin` to its own indices. Along each axis the
    origin is a multiple of the box's size.
    """

    query: Array
    """`(B, T, H, D)`. Query, key and value have one dtype, and no axis is empty."""
    key: Array
    """`(B, S, K, D)`. Query head `h` reads key head `h // (H // K)`."""
    value: Array
    """`(B, S, K, E)`."""
    spec: Spec
    dropout: Dropout | None
    origin: Origin | None = None
    """`None` if the box is the whole."""
    sequence_shards: int = dataclasses.field(default=1, metadata={"static": True})
    """How many devices share the queries. Each should need that much less memory."""
    precision: lax.PrecisionLike = dataclasses.field(default=None, metadata={"static": True})
    may_round_logits: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the logits may be rounded to the operands' dtype, as Flax's are."""

    @property
    def shape(self) -> Shape:
        """The box's `(B, H, T, S)`."""
        batch, queries, heads, _ = self.query.shape
        return batch, heads, queries, self.key.shape[1]

    def _full(self, shape: Shape, value: float) -> Array:
        return meshes.vary_like(jnp.full(shape, value, self.spec.scoring.scale.dtype), self.query)

    def empty_result(self) -> "Result":
        """The result over no keys at all, in the dtype in which to accumulate."""
        rows, lowest = (*self.shape[:3], 1), float(jnp.finfo(self.spec.scoring.scale.dtype).min)
        out = self._full((*self.query.shape[:3], self.value.shape[3]), 0)
        return Result(out, self._full(rows, lowest), self._full(rows, 0))

    def zero_gradients(self, wanted: Scoring) -> "Gradients":
        """Gradients to add to, in the dtype in which to accumulate."""
        arrays = Gradients(self.query, self.key, self.value, wanted)
        return jax.tree.map(lambda x: self._full(x.shape, 0), arrays)


class Result(NamedTuple):
    """Attention's output, and each row's log-sum-exp in two terms: `largest + log(total)`.

    Added up, a huge logit would round the second term away. A row that sees no key, or only
    logits of -inf, has an output and a total of 0, and the lowest finite number as `largest`.
    """

    out: Array
    """`(B, T, H, E)`, normalised, in the operands' dtype or a wider one."""
    largest: Array
    """`(B, H, T, 1)`: the largest visible logit, in the dtype of `scale`. It has no gradient."""
    total: Array
    """`(B, H, T, 1)`: the sum of `exp(logit - largest)` before dropout."""


class Cotangents(NamedTuple):
    """The loss's gradient with respect to a `Result`. Both are 0 in a row that sees no key."""

    out: Array
    """`(B, T, H, E)`, in the operands' dtype."""
    log_sum_exp: Array | None
    """`(B, H, T, 1)`, or `None` if the loss does not use it."""


class Gradients(NamedTuple):
    """The loss's gradient with respect to a `Call`, in its shapes and any floating-point dtypes."""

    query: Array
    key: Array
    value: Array
    scoring: Scoring
    """With `None` for each array whose gradient was not asked for."""


class BackEnd(NamedTuple):
    """One way to compute attention."""

    declines: Callable[[Call], str | None]
    """Why it cannot run this call, or `None` if it can."""
    forward: Callable[[Call], Result]
    backward: Callable[[Call, Result, Cotangents, Scoring], Gradients]
    """The last argument is `call.spec.scoring`, with `None` for each array that needs no gradient.

    On a ring of devices, the result covers more keys than the call does.
    """
