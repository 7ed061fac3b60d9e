"""The specification that every back end follows: which keys a query sees, and how it scores them.

Every array here has four axes and broadcasts to the weights, `(B, H, T, S)`, unless it says
otherwise. The methods are elementwise. So a back end can replace each array by its part for one
tile, even inside a kernel, and call them with that tile's positions.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jdrop._attention.score_fn import Positions, TracedScoreFn

Range = tuple[Array | int, Array | int]
"""The first and the last of some integers."""


def all_of(conditions: list[Array]) -> Array | None:
    """Where all the conditions hold, or `None` if there are none."""
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visibility:
    """Which keys a query sees. A field that is `None` hides nothing. Positions are int32."""

    mask: Array | None = None
    query_lengths: Array | None = None
    key_lengths: Array | None = None
    query_segments: Array | None = None
    key_segments: Array | None = None
    offset: Array | None = None
    """The position among the keys of query 0."""
    left: Array | None = None
    """How many keys before its own position a query sees."""
    right: Array | None = None
    """How many keys after its own position a query sees: 0 if attention is causal."""
    span: int | None = dataclasses.field(default=None, metadata={"static": True})
    """The most keys that one query sees, if a static window bounds that."""
    is_only_causal: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether it is known at compile time that query `t` sees keys 0 to `t`, and no others."""

    @property
    def may_hide(self) -> bool:
        """Whether any key may be hidden from any query."""
        return bool(jax.tree.leaves(dataclasses.replace(self, offset=None)))

    def position(self, query: Array | int) -> Array:
        """Where a query stands among the keys."""
        return jnp.asarray(query) if self.offset is None else query + self.offset

    def _in_reach(self, queries: Range, keys: Range) -> list[Array]:
        """The window's and the lengths' conditions for some query here to see some key there."""
        (first_query, last_query), (first_key, last_key) = queries, keys
        conditions = []
        if self.left is not None:
            conditions.append(last_key >= self.position(first_query) - self.left)
        if self.right is not None:
            conditions.append(first_key <= self.position(last_query) + self.right)
        if self.query_lengths is not None:
            conditions.append(first_query < self.query_lengths)
        if self.key_lengths is not None:
            conditions.append(first_key < self.key_lengths)
        return conditions

    def sees(self, query: Array, key: Array) -> Array | None:
        """Whether each query sees each key, or `None` if nothing is hidden."""
        conditions = self._in_reach((query, query), (key, key))
        if self.query_segments is not None and self.key_segments is not None:
            conditions.append(self.query_segments == self.key_segments)
        if self.mask is not None:
            conditions.append(self.mask)
        return all_of(conditions)

    def may_see(self, queries: Range, keys: Range) -> Array | None:
        """False for each example and head in which this tile is surely hidden.

        The arrays must be the tile's parts. It reduces their last two axes to size 1.
        """
        conditions = self._in_reach(queries, keys)
        if self.query_segments is not None and self.key_segments is not None:
            conditions.append(_overlap(self.query_segments, self.key_segments))
        if self.mask is not None:
            conditions.append(self.mask.any((-2, -1), keepdims=True))
        return all_of(conditions)

    def keys_in_use(self, queries: Range, key: Array) -> Array | None:
        """False for each key slot that no query reads, such as padding or a cache's free end.

        Whatever such a slot holds, even NaN, must have no effect, so back ends clear it.
        """
        conditions = self._in_reach(queries, (key, key))
        if self.query_segments is not None and self.key_segments is not None:
            conditions.append(_is_among(self.key_segments, self.query_segments))
        if self.mask is not None:
            conditions.append(self.mask.any(-2, keepdims=True))
        return all_of(conditions)


def _overlap(query_ids: Array, key_ids: Array) -> Array:
    """Whether the ranges of two sets of segment ids meet."""
    lowest = jnp.maximum(query_ids.min(-2, keepdims=True), key_ids.min(-1, keepdims=True))
    return lowest <= jnp.minimum(query_ids.max(-2, keepdims=True), key_ids.max(-1, keepdims=True))


def _is_among(key_ids: Array, query_ids: Array) -> Array:
    """Whether some query of its example has each key's segment id."""

    def one_example(wanted: Array, ids: Array) -> Array:
        ids = jnp.sort(ids.ravel())
        return ids.at[jnp.searchsorted(ids, wanted)].get(mode="clip") == wanted

    return jax.vmap(one_example)(key_ids, query_ids)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """How the product of a query and a key becomes a logit. Its arrays get gradients."""

    scale: Array
    """A scalar. Its dtype, float32 at least, is the one in which to accumulate."""
    bias: Array | None = None
    score_fn: TracedScoreFn | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spec:
    """One attention pattern."""

    visibility: Visibility
    scoring: Scoring

    @property
    def may_hide(self) -> bool:
        """Whether a row may be left with no key, by its visibility or by logits of -inf."""
        visibility, scoring = self.visibility, self.scoring
        by_visibility = visibility.may_hide and not visibility.is_only_causal
        return by_visibility or scoring.bias is not None or scoring.score_fn is not None

    def scores(self, scaled_products: Array, at: Positions) -> Array:
        """The logits before any key is hidden."""
        bias, score_fn = self.scoring.bias, self.scoring.score_fn
        logits = scaled_products
        if bias is not None:
            logits += bias.astype(logits.dtype)
        if score_fn is not None:
            logits = score_fn(logits, at._replace(query=self.visibility.position(at.query)))
        return logits
