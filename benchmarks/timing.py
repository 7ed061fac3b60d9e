"""Interleaved timing, and the tables that report it."""

import functools
import os
import random
import statistics
import time

import flax
import jax
import numpy as np
from jax import lax

ON_CPU = jax.default_backend() == "cpu"
KEY = jax.random.key(0)
# Flax is raced on each of these, and the best time is its "fastest key".
FAST_KEYS = {impl: jax.random.key(0, impl=impl) for impl in ("philox2x32", "philox4x32", "rbg")}
FAST_KEY = FAST_KEYS["philox2x32" if ON_CPU else "rbg"]  # Where racing them all takes too long.
RATE = 0.1
COMPILED_ONLY = "compiled for an H100"
_BURST_SECONDS, _DEVICE_LOOP = 0.01, 20


def normal(shape, dtype="float32", seed=0):
    return jax.numpy.asarray(np.random.default_rng(seed).standard_normal(shape, "float32"), dtype)


def both_passes(function):
    """`function(*constants, x)`, forward and backward, with the cotangent as a last argument."""

    def run(*args):
        *constants, x, cotangent = args
        y, pull_back = jax.vjp(functools.partial(function, *constants), x)
        return y, pull_back(cotangent)

    return run


def jitted(function, *args):
    """A contender that runs `function(*args)` under `jit`.

    An accelerator can outrun Python's dispatch, so there one call loops on the device.
    """
    if ON_CPU:
        return functools.partial(jax.jit(function), *args)

    @jax.jit
    def loop(*args):
        def body(turn, _):
            return function(*lax.optimization_barrier((turn, args))[1])

        return lax.fori_loop(1, _DEVICE_LOOP, body, function(*args))

    contender = functools.partial(loop, *args)
    contender.runs = _DEVICE_LOOP
    return contender


def _time(contender, calls):
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(contender())
    return (time.perf_counter() - start) / calls


def race(contenders, seconds=0.25):
    """Each contender's median seconds a run, over short bursts taken in shuffled turns."""
    for contender in contenders.values():
        _time(contender, 1)
    once = {name: _time(contender, 1) for name, contender in contenders.items()}
    calls = {name: max(1, int(_BURST_SECONDS / taken)) for name, taken in once.items()}
    rounds = int(np.clip(4 * seconds / max(once.values()), 5, seconds / _BURST_SECONDS))
    order = random.Random(0)
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in order.sample(list(contenders.items()), len(contenders)):
            if once[name] < 1:  # Refill the cache and the heap that the last one took over.
                _time(contender, 1)
            times[name].append(_time(contender, calls[name]) / getattr(contender, "runs", 1))
    return {name: statistics.median(taken) for name, taken in times.items()}


def temporaries(function, *args):
    """The bytes that the compiled function needs besides its inputs and outputs."""
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def times(ratio):
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def ms(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def dims(shape):
    return "x".join(map(str, shape))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


@functools.cache
def processor():
    """A virtual machine's brand name may be as vague as "AMD EPYC", so the family is given too."""
    import cpuinfo  # A run on an accelerator does not need it.

    info = cpuinfo.get_cpu_info()
    kind = f"family {info.get('family')}, model {info.get('model')}"
    return f"{os.cpu_count()} cores of {info.get('brand_raw')}, {kind}"


def table(title, *columns, device=None):
    """Starts a Markdown table, of this machine's figures unless a `device` is named."""
    device = device or (processor() if ON_CPU else jax.devices()[0].device_kind)
    print(f"\n{title} (JAX {jax.__version__}, Flax {flax.__version__}, {device})\n")
    row(*columns)
    row(*["---"] * len(columns))
