"""One tile's operands, logits and dropout mask, which both passes compute alike."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdrop import _xla
from jdrop._attention.spec import Scoring, all_of
from jdrop._attention.tile import KEYS, QUERIES, WEIGHTS, Tile
from jdrop._attention.xla.grid import Grid
from jdrop._attention.xla.keep import Keep


class Weights:
    """Computes the tiles of one grid."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.call = grid, grid.call
        self.dtype = self.call.spec.scoring.scale.dtype
        # A CPU multiplies half precision no faster, so it may as well not round.
        self.operand_dtype = self.dtype if grid.on_cpu else self.call.query.dtype
        self.logits_dtype = self.operand_dtype if self.call.may_round_logits else self.dtype
        self.kept_scale = 1 if self.call.dropout is None else self.call.dropout.kept_scale
        # The two passes then make the same weights, which an accelerator computes only once.
        self.normalises_first = grid.count("t") == grid.count("s") == 1 and not grid.on_cpu
        self._keep = None if self.call.dropout is None else Keep(grid, self.call.dropout)
        self.keys_in_use = self._keys_in_use()

    def _keys_in_use(self) -> Array | None:
        """Shaped to broadcast against the keys."""
        whole, length = Tile({}, {}), self.grid.length
        is_square = self.call.origin is None and length["t"] == length["s"]
        if is_square and self.call.spec.visibility.is_only_causal:
            return None
        keys = self.grid.first(whole, "s") + self.grid.indices(whole, "s")
        in_use = self.grid.by_band.keys_in_use(self.grid.ends(whole, "t"), keys)
        if in_use is None:
            return None
        batch, heads, _, slots = in_use.shape
        groups = in_use.reshape(batch, min(heads, length["k"]), -1, slots, 1)
        return groups.any(2).swapaxes(1, 2)

    def product(self, left: Array, right: Array, layouts: tuple[str, str, str]) -> Array:
        """A matrix product, with the layouts of its operands and then of its result."""
        is_final = layouts[-1] == WEIGHTS or (layouts[-1] == QUERIES and self.normalises_first)
        dtype = self.logits_dtype if is_final else self.dtype
        left, right = left.astype(self.operand_dtype), right.astype(self.operand_dtype)
        key_heads, precision = self.grid.size["k"], self.call.precision
        return _xla.contract(left, right, layouts, key_heads, precision, dtype).astype(self.dtype)

    def keys_and_values(self, tile: Tile) -> tuple[Array, Array]:
        """A tile's, with the slots that no query reads cleared."""
        key, value = tile.read(self.call.key, KEYS), tile.read(self.call.value, KEYS)
        if self.keys_in_use is None:
            return key, value
        in_use = tile.read(self.keys_in_use, KEYS)
        return jnp.where(in_use, key, 0), jnp.where(in_use, value, 0)

    def scaled_products(self, query: Array, key: Array) -> Array:
        """Each query times each key, times the scale."""
        scale, layouts = self.call.spec.scoring.scale, (QUERIES, KEYS, WEIGHTS)
        # Scaling the queries is less work, but the product may round what it is given.
        if self.grid.on_cpu or self.call.may_round_logits:
            return self.product(query.astype(self.dtype) * scale, key, layouts)
        return self.product(query, key, layouts) * scale

    def scores(self, tile: Tile, scaled_products: Array, scoring: Scoring) -> Array:
        """A tile's logits under its part of a `Scoring`, before any key is hidden."""
        spec = dataclasses.replace(tile.read_spec(self.call.spec), scoring=scoring)
        return spec.scores(scaled_products, self.grid.positions(tile))

    def hide(self, tile: Tile, logits: Array) -> Array:
        """`logits`, with -inf wherever a key is hidden, and in the padding."""
        grid, at = self.grid, self.grid.positions(tile)
        seen = jax.tree.map(tile.read, self.call.spec.visibility).sees(at.query, at.key)
        real = [grid.indices(tile, axis) < grid.length[axis] for axis in "ts" if grid.padding(axis)]
        seen = all_of(real if seen is None else [seen, *real])
        return logits if seen is None else jnp.where(seen, logits, -np.inf)

    def keep(self, tile: Tile) -> Array | None:
        """A tile's dropout mask."""
        return None if self._keep is None else self._keep(tile)


def only_kept(keep: Array | None, x: Array) -> Array:
    """`x`, with 0 where a weight is dropped."""
    return x if keep is None else jnp.where(keep, x, 0)


def as_multiplied(x: Array, precision: lax.PrecisionLike, on_cpu: bool) -> Array:
    """`x` as a matrix product reads it. An accelerator's rounds float32, by rules of its own."""
    if x.dtype != np.float32 or (on_cpu and precision is None):
        return x
    return jnp.dot(x, jnp.eye(x.shape[-1], dtype=x.dtype), precision=precision)
