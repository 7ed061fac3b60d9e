"""The tests that every back end of attention passes, against the dense formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import KEY, collectives, make_mesh, mesh_kinds, normal, place
from tests.support.attention import (
    alibi,
    attention,
    dense,
    operands,
    prefix_lm,
    relative_bias,
    soft_cap,
    with_gradients,
)


def _mask(t, s):
    """Random, with whole rows and a whole corner hidden."""
    rows, columns = np.ogrid[:t, :s]
    corner = (rows < t // 2) & (columns >= s // 2)
    return (normal(2, 1, t, s) > -0.5) & (rows % 9 > 0) & ~corner


def _segments(t, s):
    """Uneven and unsorted, with an id on each side that the other lacks."""
    of_queries = np.int32([np.arange(t) * 3 // t, 3 - np.arange(t) * 4 // t])
    return of_queries, np.int32([np.arange(s) * 4 // s, np.arange(s) * 3 // s])


# Each gives the options for t queries and s keys.
PATTERNS = {
    "plain": lambda t, s: {},
    "no dropout": lambda t, s: {"dropout_rate": 0.0},
    "shared mask": lambda t, s: {"broadcast_dropout": True},
    "causal, scaled": lambda t, s: {"is_causal": True, "scale": 0.2},
    "window": lambda t, s: {"local_window_size": (33, 5), "query_offset": s - t},
    "window ahead": lambda t, s: {"local_window_size": (-3, 2**40), "query_offset": s - t},
    "offsets": lambda t, s: {"is_causal": True, "local_window_size": 10, "query_offset": [-5, 25]},
    "causal mask": lambda t, s: {"mask": _mask(t, s), "is_causal": True},
    "lengths": lambda t, s: {"query_seq_lengths": [t, 31], "key_value_seq_lengths": [45, s]},
    "segments": lambda t, s: {"segment_ids": _segments(t, s)},
    "soft cap": lambda t, s: {"score_fn": soft_cap, "is_causal": True},
    "alibi": lambda t, s: {"score_fn": alibi, "query_offset": 7},
    "prefix": lambda t, s: {"score_fn": prefix_lm, "query_offset": -3},
}
# Changes to the usual operands.
SHAPES = {
    "one token": {"queries": 1, "keys": 1},
    "decoding": {"queries": 1},
    "few keys": {"keys": 20},
    "grouped": {"heads": 4},
    "packed along queries": {"batch": 4, "queries": 96, "keys": 40},
    "packed along heads": {"batch": 3, "heads": 64, "key_heads": 64, "queries": 7, "keys": 9},
    "packed along batch": {"batch": 96, "queries": 7, "keys": 9},
}


class BackEndSuite:
    """A subclass names its back end, and lengths at which that takes several tiles."""

    implementation = None
    dtype = np.float32
    tolerance = 2e-5
    """Of an array's largest entry, or of 1 if that is smaller."""
    queries, keys, depth = 70, 100, 8
    takes_arrays_in_score_fn = True

    @property
    def attention(self):
        return functools.partial(attention, implementation=self.implementation)

    def operands(self, **changes):
        sizes = {"queries": self.queries, "keys": self.keys, "depth": self.depth} | changes
        return [x.astype(self.dtype) for x in operands(**sizes)]

    def assert_close(self, got, want):
        for have, exact in zip(got, want, strict=True):
            have, exact = np.asarray(have).astype(np.float32), np.asarray(exact)
            size = np.abs(exact).max(initial=1, where=np.isfinite(exact))
            np.testing.assert_allclose(
                have, exact, rtol=0, atol=self.tolerance * size, equal_nan=False
            )

    def assert_matches(self, args, using=lambda attend: attend, poisoned=None, **options):
        """Compares both passes of `using(attention)`, which may be given `poisoned` arguments."""
        got = with_gradients(using(self.attention), **options)(*(poisoned or args))
        exact = [np.asarray(x).astype(np.float32) for x in args]
        self.assert_close(got, with_gradients(using(dense), **options)(*exact))
        return got

    @pytest.mark.parametrize("name", PATTERNS)
    def test_pattern(self, name):
        options = PATTERNS[name](self.queries, self.keys)
        self.assert_matches(self.operands(), return_residual=True, **options)

    @pytest.mark.parametrize("name", SHAPES)
    def test_shape(self, name):
        self.assert_matches(self.operands(**SHAPES[name]))

    @pytest.mark.parametrize("axes", ["bhts", "hs", "bt"])
    def test_bias_gets_its_gradient(self, axes):
        sizes = zip("bhts", (2, 2, self.queries, self.keys), strict=True)
        bias = normal(*[size if axis in axes else 1 for axis, size in sizes])
        self.assert_matches([*self.operands(), bias], is_causal=True, return_residual=True)

    def test_only_an_infinite_bias_hides(self):
        bias = np.zeros((self.queries, self.keys), np.float32)
        bias[0], bias[1, 1:], bias[2], bias[3] = -np.inf, -np.inf, np.finfo(np.float32).min, 500
        out, *_ = self.assert_matches([*self.operands(), bias], is_causal=True, dropout_rate=0.0)
        assert not out[:, 0].any()
        assert out[:, 2].all()

    def test_score_fn_gives_its_arrays_gradients(self):
        def using(attend):
            return lambda q, k, v, table: attend(q, k, v, score_fn=relative_bias(table))

        args = [*self.operands(heads=4), normal(4, 6)]
        if self.takes_arrays_in_score_fn:
            self.assert_matches(args, using)
        else:
            with pytest.raises(ValueError, match=r"cannot run this call.*score_fn"):
                jax.jit(using(self.attention))(*args)

    def test_traced_arguments(self):
        def using(attend):
            def run(q, k, v, scale, rate, offset, left):
                offset, left = offset.astype(int), left.astype(int)
                options = {"query_offset": offset, "local_window_size": (left, 3), "scale": scale}
                return attend(q, k, v, dropout_rate=jax.lax.stop_gradient(rate), **options)

            return run

        self.assert_matches([*self.operands(), *np.float32([0.2, 0.4, 20, 35])], using)

    @pytest.mark.parametrize("hidden_by", ["lengths", "mask", "segments", "causality"])
    def test_unused_slots_have_no_effect(self, hidden_by):
        args = self.operands()
        poisoned = [x.copy() for x in args]
        queries, keys = np.arange(self.queries) < 40, np.arange(self.keys) < 45
        poisoned[1][:, ~keys] = poisoned[2][:, ~keys] = np.nan
        options = {
            "lengths": {"query_seq_lengths": [40, 40], "key_value_seq_lengths": [45, 45]},
            "mask": {"mask": np.outer(queries, keys)},
            "segments": {"segment_ids": (np.int32([2 * queries] * 2), np.int32([1 + keys] * 2))},
            "causality": {"is_causal": True, "query_offset": 45 - self.queries},
        }[hidden_by]
        is_empty = np.arange(self.queries) < self.queries - 45
        poisoned[0][:, is_empty if hidden_by == "causality" else ~queries] = np.nan
        self.assert_matches(args, poisoned=poisoned, **options)

    def test_under_vmap_remat_and_scan(self):
        def using(attend):
            def layer(x, key, k, v):
                return attend(x, k, v, dropout_key=key, is_causal=True), None

            def model(keys, q, k, v):
                step = jax.checkpoint(functools.partial(layer, k=k, v=v))
                return jax.lax.scan(step, q, keys)[0]

            keys = jax.random.split(KEY, (2, 2))
            return functools.partial(jax.vmap(model, (0, None, None, None)), keys)

        self.assert_matches(self.operands(batch=1, heads=1, key_heads=1), using)

    @mesh_kinds
    def test_sharded_batch_and_heads_need_no_collective(self, kind):
        mesh, args = make_mesh(kind), self.operands(batch=4)
        lengths = np.int32([self.keys, 45, 3, 64])
        placed = [place(x, mesh, "data", None, "model") for x in args]

        def both_passes(attend, lengths, *args):
            options = {"is_causal": True, "key_value_seq_lengths": lengths}
            return with_gradients(attend, **options)(*args)

        with jax.set_mesh(mesh):
            inputs = place(lengths, mesh, "data"), *placed
            compiled = (
                jax.jit(functools.partial(both_passes, self.attention)).lower(*inputs).compile()
            )
            got = compiled(*inputs)
        assert not collectives(compiled)
        assert all(x.sharding.is_equivalent_to(placed[0].sharding, 4) for x in got)
        self.assert_close(got, both_passes(dense, lengths, *map(np.float32, args)))

    @pytest.mark.parametrize("keys_too", [False, True])
    def test_a_split_sequence_has_the_mask_of_one_device(self, keys_too):
        # Shards of 20 cut the mask's words.
        mesh, args = make_mesh(), [*self.operands(queries=80, keys=80), normal(2, 80, 80)]
        specs = [(None, "data", "model"), *[(None, "data" if keys_too else None, "model")] * 2, ()]
        options = {"is_causal": True, "key_value_seq_lengths": [50, 80], "return_residual": True}
        with jax.set_mesh(mesh):
            placed = [place(x, mesh, *spec) for x, spec in zip(args, specs, strict=True)]
            got = with_gradients(self.attention, **options)(*placed)
        self.assert_close(got, with_gradients(dense, **options)(*map(np.float32, args)))

    @pytest.mark.parametrize("shared", [False, True])
    def test_shard_map_gives_each_shard_its_mask_unless_it_is_broadcast(self, shared):
        mesh, args = make_mesh(), self.operands(batch=4, heads=1, key_heads=1)
        attend = functools.partial(self.attention, broadcast_dropout=shared)
        run = jax.shard_map(attend, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))

        def reference(*args):
            keys = [KEY if shared else jax.random.fold_in(KEY, i) for i in range(4)]
            shards = [
                dense(*(x[i : i + 1] for x in args), dropout_key=key, broadcast_dropout=shared)
                for i, key in enumerate(keys)
            ]
            return jnp.concatenate(shards)

        with jax.set_mesh(mesh):
            got = with_gradients(run)(*(place(x, mesh, "data") for x in args))
        self.assert_close(got, with_gradients(reference)(*map(np.float32, args)))
