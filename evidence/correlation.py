"""Measures rates and correlations, on real masks and on masks with a planted fault."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jdrop
from jdrop._stream.cipher import key_words, random_words, threefry4x32
from jdrop._stream.decision import BLOCKS, decide

# At 0.5 one bit plane decides everything. These need all seven and the tie-break,
# which alone decides at 0.004.
RATES = (0.004, 0.1, 0.3, 0.9)
HEADER = ("Check", "Scores", "Worst z", "Planted fault", "Its worst z")
LIMIT = 5.0  # One sound score in 1.7 million is further from 0.

_ROWS, _WIDTH, _MASKS = 2**19, 768, 8
_SHAPE, _PART = (_ROWS, _WIDTH), (_ROWS // _MASKS, _WIDTH)
_KEY = jax.random.key(0)

Words = np.ndarray
Draw = Callable[[float], Array]


def _ones(words: Words) -> int:
    return int(np.bitwise_count(words).sum(dtype=np.int64))


def _covariance(a: Words, b: Words, rate: float, bits: int = 32) -> tuple[float, int]:
    """The sum of standardised products over the low `bits` of each word, and their number."""
    kept, count = 1 - rate, a.size * bits
    total = _ones(a & b) - kept * (_ones(a) + _ones(b)) + count * kept**2
    return total / (rate * kept), count


def _scores(sums: Iterable[tuple[float, int]]) -> list[float]:
    """A z-score for each sum of uncorrelated unit terms, and one for all together."""
    totals, counts = np.array(list(sums)).T
    return [*(totals / np.sqrt(counts)), totals.sum() / math.sqrt(counts.sum())]


def by_bit(words: Words, rate: float) -> list[float]:
    kept = (np.count_nonzero(words & np.uint32(1 << bit)) for bit in range(32))
    spread = math.sqrt(rate * (1 - rate))
    return _scores(((n - words.size * (1 - rate)) / spread, words.size) for n in kept)


def within_words(words: Words, rate: float) -> list[float]:
    return _scores(
        _covariance(words >> lag, words & np.uint32(2 ** (32 - lag) - 1), rate, 32 - lag)
        for lag in range(1, 32)
    )


def along_rows(words: Words, rate: float) -> list[float]:
    return _scores(_covariance(words[:, lag:], words[:, :-lag], rate) for lag in range(1, 9))


def across_rows(words: Words, rate: float) -> list[float]:
    return _scores(_covariance(words[lag:], words[:-lag], rate) for lag in range(1, 9))


def between_masks(words: Words, rate: float) -> list[float]:
    return _scores(_covariance(a, b, rate) for a, b in itertools.combinations(words, 2))


def _one_mask(rate: float) -> Array:
    return jdrop.draw_mask(_KEY, _SHAPE, rate).words


def _masks(keys: Array) -> Draw:
    return lambda rate: jax.vmap(lambda key: jdrop.draw_mask(key, _PART, rate).words)(keys)


def _on_devices(rate: float, axis_name: tuple | None = None) -> Array:
    mesh = jax.make_mesh((_MASKS,), ("data",), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P()), out_specs=jax.P("data"))
    def shard(key: Array, rate: Array) -> Array:
        x = jax.lax.pcast(jnp.ones(_PART), "data", to="varying")
        _, mask = jdrop.dropout(key, x, rate, axis_name=axis_name)
        return jdrop.PackedMask.pack(mask).words[None]

    return shard(_KEY, rate)


def _eight_bit_rate(rate: float) -> Array:
    return _one_mask(jnp.round(rate * 256) / 256)


def _shared_tie_break(rate: float) -> Array:
    *planes, tie_break = random_words(key_words(_KEY), (_ROWS, _WIDTH // 32), BLOCKS)
    rounded = jnp.floor(rate * 128) + (tie_break < rate * 128 % 1 * 2.0**32)
    return decide([*planes, tie_break], rounded / 128)


def _faulty_cipher(rate: float, key: Array = _KEY, rows: int = _ROWS, *, rounds: int) -> Array:
    row, column = jnp.indices((rows, _WIDTH // 32), np.uint32)
    zero = np.uint32(0)
    words = (zero, zero, *jax.random.key_data(key))
    counters = [(BLOCKS * column + block, row, zero, zero) for block in range(BLOCKS)]
    return decide([w for c in counters for w in threefry4x32(words, c, rounds)], rate)


def _checks() -> Iterator[tuple[str, Callable, Draw, str, Draw]]:
    steps = jnp.arange(_MASKS)
    fold = jax.vmap(functools.partial(jax.random.fold_in, _KEY))
    layers, seeds = jax.random.split(_KEY, _MASKS), jax.vmap(jax.random.key)(steps)
    weak = functools.partial(_faulty_cipher, rounds=4)

    def weak_seeds(rate: float) -> Array:
        return jax.vmap(lambda key: weak(rate, key, _PART[0]))(seeds)

    yield "rate, by bit position", by_bit, _one_mask, "8-bit threshold", _eight_bit_rate
    yield "within words", within_words, _one_mask, "ties share one number", _shared_tie_break
    yield "along rows", along_rows, _one_mask, "4 rounds", weak
    yield "across rows", across_rows, _one_mask, "4 rounds", weak
    reused = _masks(layers[steps % (_MASKS - 1)])
    yield "between layers (`split`)", between_masks, _masks(layers), "one key reused", reused
    # `split(key)[i]` is `fold_in(key, i)`, so start past the layers' keys.
    moving, stuck = _masks(fold(1000 + steps)), _masks(fold(1000 + steps // 2))
    yield "between steps (`fold_in`)", between_masks, moving, "key moves every other step", stuck
    yield "between consecutive seeds", between_masks, _masks(seeds), "4 rounds", weak_seeds
    unfolded = functools.partial(_on_devices, axis_name=())
    yield "between devices (`shard_map`)", between_masks, _on_devices, "no device index", unfolded


def _measure(check: Callable, draw: Draw, rates: Iterable[float]) -> np.ndarray:
    draw = jax.jit(draw)
    return np.abs([check(np.asarray(draw(rate)), rate) for rate in rates])


def rows() -> Iterator[tuple[list, bool]]:
    for name, check, draw, fault, faulty_draw in _checks():
        sound, faulty = _measure(check, draw, RATES), _measure(check, faulty_draw, [0.1])
        cells = [name, sound.size, f"{sound.max():.1f}", fault, f"{faulty.max():,.1f}"]
        yield cells, bool(sound.max() < LIMIT < faulty.max())
