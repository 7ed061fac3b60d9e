"""One job in JAX: `python -m benchmarks.gpu.measure JOB [--part NUMBER COUNT] [--rehearse]`."""

import argparse
import functools
import itertools
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.gpu import jobs, plan, races
from benchmarks.timing import ON_CPU


def compiled(makers, report):
    """The contenders that compile. Tracing holds Python's lock, but compiling does not."""
    pending, ready = {}, {}
    with ThreadPoolExecutor() as pool:
        for name, make in makers.items():
            report(name, "failed")  # Until it has a time.
            try:
                contender = make()
                lowered = contender.func.lower(*contender.args)
                pending[name] = contender, pool.submit(lowered.compile)
            except Exception:
                traceback.print_exc()
    for name, (contender, program) in pending.items():
        if error := program.exception():
            traceback.print_exception(error)
        else:
            ready[name] = functools.partial(program.result(), *contender.args)
            vars(ready[name]).update(vars(contender))
    return ready


def race(contenders, report):
    """A race that raises, as for lack of memory, leaves the later ones to run."""
    try:
        if ON_CPU:
            times = {name: timing._time(contender, 1) for name, contender in contenders.items()}
        else:
            times = timing.race(contenders)
    except Exception:
        traceback.print_exc()
        return
    for name, seconds in times.items():
        report(name, seconds)


def run_races(cases):
    with jobs.device(alone=False):
        reports = [functools.partial(jobs.report_time, n, label) for n, (label, _) in cases]
        fields = list(map(compiled, [makers for _, (_, makers) in cases], reports))
    with jobs.device(alone=True):
        # The others are first timed alone, so that a kernel that hangs cannot cost their results.
        for contenders, report in zip(fields, reports, strict=True):
            others = {name: run for name, run in contenders.items() if "kernel" not in name}
            if others and len(others) < len(contenders):
                for name, run in others.items():
                    timing._time(run, 1)
                    report(name, timing._time(run, 1) / getattr(run, "runs", 1))
        for contenders, report in zip(fields, reports, strict=True):
            race(contenders, report)


def agreement(rehearsal):
    """A race shows under load: with every multiprocessor busy, runs must agree bit for bit."""
    cases = plan.attention_cases(rehearsal)
    for case in [case for case in cases if case[-1]]:
        functions = races.KERNEL, races.ATTENTION_FNS["XLA"]
        kernel, xla = (jax.jit(races.attention_passes(f, case)[0]) for f in functions)
        args = races.filled(races.attention_passes(None, case)[1:])
        first = jax.tree.leaves(kernel(*args))
        for got, want in zip(first, jax.tree.leaves(xla(*args)), strict=True):
            got, want = np.float32(got), np.float32(want)
            assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)
        for _ in range(1 if rehearsal else 50):
            assert all(map(jnp.array_equal, first, jax.tree.leaves(kernel(*args))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["device", "agreement", *plan.TITLES])
    parser.add_argument("--part", nargs=2, type=int, default=(0, 1))
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if options.rehearse:
        import jax.experimental.pallas.mosaic_gpu as plgpu

        plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams())
    if options.job == "device":
        jobs.report("device", f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
        jobs.report("is GPU", not ON_CPU)
    elif options.job == "agreement":
        agreement(options.rehearse)
    else:
        cases = enumerate(getattr(races, options.job)(options.rehearse))
        part, count = options.part
        run_races(list(itertools.islice(cases, part, None, count)))


if __name__ == "__main__":
    main()
