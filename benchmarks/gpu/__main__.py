"""Checks jdrop on a GPU, times it beside its peers, and races the kernels' block sizes.

It stops within ten minutes, and fails if a check does. Whatever does not use the kernels runs
first, so a kernel that hangs cannot take their time.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu import jobs, plan

SUITE = "tests/attention/mosaic_gpu/test_interpreted.py"
PYTEST = ["-m", "pytest", "-p", "no:cacheprovider"]
GOLDEN = ["tests/stream/test_stream.py", "-k", "golden and not shards"]
XLA_SUITE = ["tests/attention/test_xla.py", "-k", "test_pattern"]
# Seconds: for the whole run, for one job, and for a stage's checks and compiles together.
TOTAL, JOB, CHECKS = 570, 75, 150


class Session:
    """The results so far, and the time left."""

    def __init__(self, rehearsal):
        self.rehearsal = rehearsal
        # The interpreter is slow, and so may be the machine that rehearses.
        self.slack = 4 if rehearsal else 1
        self.deadline = time.monotonic() + TOTAL * self.slack
        self.checks, self.timings = {}, {}

    def run(self, name, arguments, deadline=float("inf")):
        outcome = jobs.run(arguments, JOB * self.slack, min(deadline, self.deadline))
        print(f"{name}: {outcome.trouble or 'done'}", file=sys.stderr, flush=True)
        if outcome.trouble:
            print(outcome.output[-1500:], file=sys.stderr, flush=True)
        return outcome

    def command(self, job, contender):
        script = ["pytorch"] if contender == "PyTorch" else ["measure", job, contender]
        return ["-m", f"benchmarks.gpu.{script[0]}", *script[1:], *["--rehearse"] * self.rehearsal]

    def stage(self, checks, races):
        """Checks and compiles side by side, then times each contender alone, from the cache."""
        timed = {(job, name): self.command(job, name) for job in races for name in races[job]}
        ahead = [pair for pair in timed if pair[1] != "PyTorch"][: 1 if self.rehearsal else None]
        commands = checks | {
            f"compiling {job}, {name}": [*timed[job, name], "--only-compile"] for job, name in ahead
        }
        deadline = time.monotonic() + CHECKS * self.slack
        with ThreadPoolExecutor(1 if self.rehearsal else min(14, os.cpu_count())) as pool:
            outcomes = list(pool.map(lambda n: self.run(n, commands[n], deadline), commands))
        self.checks |= dict(zip(checks, outcomes, strict=False))
        for pair, command in timed.items():
            self.timings[pair] = self.run(", ".join(pair), command)

    def result(self, job, contender, case):
        """Seconds, or why there are none."""
        outcome = self.timings.get((job, contender), jobs.Outcome({}, "not run"))
        return outcome.results.get(case, outcome.failure)


def kernel_checks(session):
    listing = session.run("listing the suite", [*PYTEST, "--collect-only", SUITE])
    tests = [line for line in listing.output.splitlines() if line.startswith(f"{SUITE}::")]
    if listing.failure or not tests:
        session.checks["listing the suite"] = listing._replace(failure=listing.failure or "empty")
    commands = {"agreement under load": session.command("agreement", "kernel")}
    chosen = tests[:1] if session.rehearsal else tests
    return commands | {test.split("::")[-1]: [*PYTEST, test] for test in chosen}


def print_table(title, columns, rows):
    print(f"\n{title}\n")
    for cells in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(cells), "|")


def print_timings(session, title, job, contenders, cases):
    """Each cell has milliseconds, and its ratio to the first column's."""

    def cells(case):
        times = [session.result(job, contender, case) for contender in contenders]
        for taken in times:
            if not isinstance(taken, float):
                yield taken
            elif isinstance(times[0], float):
                yield f"{taken * 1e3:.3g} ({taken / times[0]:.2f}x)"
            else:
                yield f"{taken * 1e3:.3g}"

    print_table(f"{title}, ms", ["case", *contenders], [[case, *cells(case)] for case in cases])


def print_tuning(session):
    kernels = "forward", "queries", "keys"
    cases = [f"{plan.label(c)}, {k}" for c in plan.tuning_cases(session.rehearsal) for k in kernels]
    print_timings(session, "Block sizes", "tuning", plan.TUNING, cases)
    print("\nThe fastest settings, for jdrop/_attention/mosaic_gpu/tuning.py:\n")
    for case in cases:
        times = {name: session.result("tuning", name, case) for name in plan.TUNING}
        if timed := [name for name in times if isinstance(times[name], float)]:
            best = min(timed, key=times.get)
            print(f"- {case}: {session.result('tuning', best, f'{case}: setting')}")


def print_results(session, device):
    rehearsal = session.rehearsal
    print(f"\n{device}." + " A rehearsal: these times mean nothing." * rehearsal)
    failures = [[name, check.failure] for name, check in session.checks.items() if check.failure]
    passed = ["all others" if failures else "all", f"{len(session.checks) - len(failures)} passed"]
    print_table("Checks", ["check", "result"], [*failures, passed])
    tables = [
        ("Dropout, both passes", "dropout", plan.DROPOUT, plan.dropout_shapes),
        (
            "Attention, both passes, B x T x H x D",
            "attention",
            plan.ATTENTION,
            plan.attention_cases,
        ),
        ("A training step, B x T x H x layers", "step", plan.STEP, plan.step_sizes),
    ]
    for title, job, contenders, cases in tables:
        labels = list(map(plan.label, cases(rehearsal)))
        print_timings(session, f"{title}, bfloat16", job, contenders, labels)
    print_tuning(session)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, in the interpreter")
    session = Session(parser.parse_args().rehearse)
    if session.rehearsal:
        os.environ["JAX_PLATFORMS"] = "cpu"
        # XLA has a thread for each device. With too few, the interpreter's callbacks, which run
        # JAX programs of their own, can wait on one another for ever.
        os.environ["JAX_NUM_CPU_DEVICES"] = "16"
    found = session.run("finding the device", session.command("device", "any")).results
    if not session.rehearsal and not found.get("is GPU"):
        sys.exit('JAX finds no GPU. Install "jax[cuda13]", or pass --rehearse.')

    xla_suite = [*XLA_SUITE[:-1], "test_pattern and plain"] if session.rehearsal else XLA_SUITE
    checks = {"golden masks": PYTEST + GOLDEN, "the default's suite": PYTEST + xla_suite}
    races = {"dropout": plan.DROPOUT, "attention": plan.ATTENTION, "step": plan.STEP}
    peers = {job: [name for name in races[job] if "kernel" not in name] for job in races}
    kernels = {job: [name for name in races[job] if "kernel" in name] for job in races}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        session.stage(checks, peers)
        session.stage(kernel_checks(session), kernels | {"tuning": plan.TUNING})

    print_results(session, found.get("device"))
    outcomes = [*session.checks.values()]
    if session.rehearsal:  # Nothing in a rehearsal has a reason to fail.
        outcomes += session.timings.values()
    sys.exit(any(outcome.trouble for outcome in outcomes))


if __name__ == "__main__":
    main()
