"""Feeds the generator's words, and whole masks, to the dieharder test battery."""

import contextlib
import itertools
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jdrop
from jdrop._stream.cipher import key_words, random_words, threefry4x32
from jdrop._stream.decision import BLOCKS, decide

HEADER = ("Stream", "Passed", "Weak", "Failed", "Not passed")

# The tests that dieharder rates "Good", less the five that take the longest or that
# have to be repeated for many tuple sizes: 2, 17, 200, 201 and 203.
QUICK = (0, 1, 3, 4, 8, 9, 10, 11, 12, 13, 15, 16, 100, 101, 102, 202, 204, 205, 206, 207, 208, 209)

_ROW_WORDS = 768 // 32
_ROWS = 2**12
_KEYS = 2**16

# A stream gives its words in numbered chunks.
Stream = Callable[[Array], Array]


def _planes(chunk: Array) -> list[Array]:
    """The next rows of the random words behind one enormous mask with rows of 768."""
    tile = [(chunk * _ROWS, _ROWS), (0, _ROW_WORDS)]
    return random_words(key_words(jax.random.key(0)), (2**32, _ROW_WORDS), BLOCKS, tile=tile)


def _count(chunk: Array) -> tuple[Array, Array]:
    """The high and low halves of the chunk's consecutive 64-bit numbers."""
    low = chunk * _KEYS + jnp.arange(_KEYS, dtype=np.uint32)
    return jnp.full_like(low, chunk // (2**32 // _KEYS)), low


def _seeds(chunk: Array) -> Array:
    return jax.random.wrap_key_data(jnp.stack(_count(chunk), -1))


def _folds(chunk: Array) -> Array:
    high, low = _count(chunk)
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(high[0]), low)


@jax.vmap
def _first_words(key: Array) -> Array:
    return jnp.concatenate(random_words(key_words(key), (1,), BLOCKS))


@jax.vmap
def _first_mask(key: Array) -> Array:
    return jdrop.draw_mask(key, 32, 0.5).words


def _control(chunk: Array) -> Array:
    return jax.random.bits(jax.random.fold_in(jax.random.key(0), chunk), (2**18,), np.uint32)


def _weakened(chunk: Array) -> Array:
    row, column = _count(chunk)
    zero = np.uint32(0)
    return jnp.stack(threefry4x32([zero] * 4, (column, row, zero, zero), rounds=6), -1)


STREAMS: dict[str, Stream] = {
    "words, one key": lambda chunk: jnp.stack(_planes(chunk), -1),
    "words, consecutive seeds": lambda chunk: _first_words(_seeds(chunk)),
    "words, consecutive `fold_in`": lambda chunk: _first_words(_folds(chunk)),
    "masks, one key": lambda chunk: decide(_planes(chunk), 0.5),
    "masks, consecutive seeds": lambda chunk: _first_mask(_seeds(chunk)),
    "masks, consecutive `fold_in`": lambda chunk: _first_mask(_folds(chunk)),
    "control: `jax.random.bits`": _control,
}


def run(stream: Stream, options: list[str]) -> list[tuple[str, float, str]]:
    """Runs dieharder from the start of `stream`. Gives each test's name, p-value and verdict."""
    command = ["dieharder", "-g", "200", *options]  # Generator 200 reads raw words from stdin.
    with tempfile.TemporaryFile("w+") as report:
        with (
            contextlib.suppress(BrokenPipeError),  # It exits when it has read enough.
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=report) as process,
        ):
            assert process.stdin is not None
            for chunk in itertools.count():
                process.stdin.write(np.asarray(stream(np.uint32(chunk))).data)
        report.seek(0)
        lines = [[cell.strip() for cell in line.split("|")] for line in report]
    verdicts = ("PASSED", "WEAK", "FAILED")
    results = [(cells[0], float(cells[4]), cells[5]) for cells in lines if cells[-1] in verdicts]
    if not results:
        raise RuntimeError(f"`{' '.join(command)}` gave no result: {lines}")
    return results


def _row(name: str, stream: Stream, runs: list[list[str]], sound: bool) -> tuple[list, bool]:
    stream = jax.jit(stream)
    results = [result for options in runs for result in run(stream, options)]
    verdicts = [verdict for _, _, verdict in results]
    counts = [verdicts.count(verdict) for verdict in ("PASSED", "WEAK", "FAILED")]
    doubts = [f"{test} (p = {p:.5f})" for test, p, verdict in results if verdict != "PASSED"]
    return [name, *counts, ", ".join(doubts) if sound else ""], (counts[2] == 0) == sound


def rows(full: bool) -> Iterator[tuple[list, bool]]:
    if shutil.which("dieharder") is None:
        raise SystemExit("dieharder is not installed. On Debian: apt-get install dieharder")
    runs = [["-a"]] if full else [["-d", str(test)] for test in QUICK]
    for name, stream in STREAMS.items():
        yield _row(name, stream, runs, sound=True)
    few = [["-d", str(test)] for test in (0, 3, 8, 15, 100)]
    yield _row("planted fault: 6 rounds", _weakened, few, sound=False)
