"""`jdrop.convert` on other libraries' transformers: the step's time and memory, and compiling.

With no argument it times the steps and compiles two layers. `--layers 48` compiles a deep model.
"""

import argparse
import functools
import time

import jax

import jdrop
from benchmarks.libraries import MODELS
from benchmarks.timing import KEY, RATE, ms, normal, race, row, table, times

BATCH, WIDTH = 4, 128


def gradient(apply):
    return jax.jit(jax.grad(lambda params, key, x: (apply(params, key, x, True) ** 2).mean()))


def seconds_to_compile(apply, *args):
    jax.clear_caches()
    start = time.perf_counter()
    gradient(apply).lower(*args).compile()
    return time.perf_counter() - start


def steps(names, tokens):
    table(
        f"Gradient of two layers, {BATCH}x{tokens} tokens",
        "model",
        "converted ms",
        "speed against its own dropout",
        "time against no dropout",
        "temporary MB, own / converted",
    )
    x = normal((BATCH, tokens, WIDTH))
    for name in names:
        apply, params = MODELS[name](2, tokens, WIDTH, RATE)
        models = {
            "own": (apply, params),
            "converted": (jdrop.convert(apply), params),
            "none": MODELS[name](2, tokens, WIDTH, 0.0),
        }
        contenders, megabytes = {}, {}
        for kind, (apply, params) in models.items():
            compiled = gradient(apply).lower(params, KEY, x).compile()
            contenders[kind] = functools.partial(compiled, params, KEY, x)
            megabytes[kind] = round(compiled.memory_analysis().temp_size_in_bytes / 1e6)
        t = race(contenders, seconds=0.5)
        memory = f"{megabytes['own']} / {megabytes['converted']}"
        converted = t["converted"]
        row(name, ms(converted), times(t["own"] / converted), times(converted / t["none"]), memory)


def compilation(names, tokens, layers, repeats):
    table(f"Trace plus compile, {layers} layers", "model", "converted ms", "converted / own")
    x = normal((BATCH, tokens, WIDTH))
    for name in names:
        apply, params = MODELS[name](layers, tokens, WIDTH, RATE)
        rounds = [
            [seconds_to_compile(fn, params, KEY, x) for fn in (apply, jdrop.convert(apply))]
            for _ in range(repeats)
        ]
        own, converted = map(min, zip(*rounds, strict=True))
        row(name, ms(converted), times(converted / own))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--layers", type=int, help="only compile, at this depth")
    options = parser.parse_args()
    if options.layers is None:
        steps(options.models, options.tokens)
    compilation(options.models, options.tokens, options.layers or 2, 1 if options.layers else 2)


if __name__ == "__main__":
    main()
