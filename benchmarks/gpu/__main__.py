"""Checks jdrop on a GPU, times it beside its peers, and races the kernels' block sizes.

It stops within ten minutes, and fails if a check does or a result is missing.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu import jobs, plan

SUITE = "tests/attention/mosaic_gpu/test_interpreted.py"
PYTEST = ["-m", "pytest", "-p", "no:cacheprovider"]
MEASURE = ["-m", "benchmarks.gpu.measure"]
GOLDEN = ["tests/stream/test_stream.py", "-k", "golden and not shards"]
# Seconds: for the whole run, for one check, for all checks, and for one job's turn at timing.
TOTAL, CHECK, CHECKS, TURN = 570, 150, 270, 40
_SUITE_PARTS = 8


class Session:
    """Runs jobs within the time that is left."""

    def __init__(self, rehearsal):
        self.rehearsal = rehearsal
        # The interpreter is slow, and so may be the machine that rehearses.
        self.slack = 4 if rehearsal else 1
        self.start = time.monotonic()

    def run(self, name, arguments, seconds=TOTAL, by=TOTAL):
        outcome = jobs.run(arguments, seconds * self.slack, self.start + by * self.slack)
        elapsed = time.monotonic() - self.start
        print(f"{elapsed:.0f} s, {name}: {outcome.trouble or 'done'}", file=sys.stderr, flush=True)
        if outcome.trouble:
            print(outcome.output[-1500:], file=sys.stderr, flush=True)
        return outcome

    def script(self, *arguments):
        return [*arguments, *["--rehearse"] * self.rehearsal]

    def checks(self):
        """Each check's command."""
        listing = self.run("listing the suite", [*PYTEST, "--collect-only", SUITE], CHECK)
        tests = [line for line in listing.output.splitlines() if line.startswith(f"{SUITE}::")]
        if not tests:
            sys.exit(f"{SUITE} has no tests here.\n{listing.output}")
        tests = tests[:1] if self.rehearsal else tests
        patterns = "test_pattern and plain" if self.rehearsal else "test_pattern"
        return {
            "golden masks": PYTEST + GOLDEN,
            "XLA's suite": [*PYTEST, "tests/attention/test_xla.py", "-k", patterns],
            "agreement under load": self.script(*MEASURE, "agreement"),
        } | {
            f"the kernels' suite, part {part + 1}": PYTEST + tests[part::_SUITE_PARTS]
            for part in range(min(_SUITE_PARTS, len(tests)))
        }

    def races(self):
        """The command for each part of each table."""
        counts = dict.fromkeys(plan.PROCESSES, 1) if self.rehearsal else plan.PROCESSES
        return {
            (job, part): self.script(*MEASURE, job, "--part", str(part), str(count))
            for job, count in counts.items()
            for part in range(count)
        } | {("attention", "PyTorch"): self.script("-m", "benchmarks.gpu.pytorch")}

    def run_all(self):
        """The outcomes of the checks, and of the races, which compile meanwhile."""
        checks, races = self.checks(), self.races()
        with ThreadPoolExecutor(1 if self.rehearsal else len(checks) + len(races)) as pool:
            with jobs.device(alone=False):
                checked = {n: pool.submit(self.run, n, c, CHECK, CHECKS) for n, c in checks.items()}
                raced = {n: pool.submit(self.run, "{} {}".format(*n), c) for n, c in races.items()}
                checked = {name: future.result() for name, future in checked.items()}
            return checked, {name: future.result() for name, future in raced.items()}


def print_table(title, columns, rows):
    print(f"\n{title}\n")
    for cells in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(cells), "|")


def print_times(title, outcomes):
    """Each cell has milliseconds, and its ratio to the first column's."""
    times = {tuple(json.loads(k)): v for outcome in outcomes for k, v in outcome.results.items()}
    contenders = list(dict.fromkeys(contender for _, _, contender in times))

    def cell(case, contender):
        taken, first = (times.get((*case, name), "") for name in (contender, contenders[0]))
        if not isinstance(taken, float):
            return taken
        ratio = f" ({taken / first:.2f}x)" if isinstance(first, float) else ""
        return f"{taken * 1e3:.3g}{ratio}"

    cases = sorted({key[:2] for key in times})
    rows = [[case[1], *(cell(case, contender) for contender in contenders)] for case in cases]
    print_table(f"{title}: both passes in bfloat16, ms", ["case", *contenders], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, in the interpreter")
    session = Session(parser.parse_args().rehearse)
    if session.rehearsal:
        os.environ["JAX_PLATFORMS"] = "cpu"
        # XLA has a thread for each device. With too few, the interpreter's callbacks, which run
        # JAX programs of their own, can wait on one another for ever.
        os.environ["JAX_NUM_CPU_DEVICES"] = "16"
    found = session.run("finding the device", [*MEASURE, "device"], CHECK).results
    if not session.rehearsal and not found.get("is GPU"):
        sys.exit('JAX finds no GPU. Install "jax[cuda13]", or pass --rehearse.')

    with tempfile.NamedTemporaryFile() as lock:
        os.environ |= {jobs.LOCK: lock.name, jobs.TURN: str(TURN * session.slack**2)}
        checks, races = session.run_all()

    print(f"\n{found['device']}." + " A rehearsal: these times mean nothing." * session.rehearsal)
    rows = [[name, outcome.trouble or "passed"] for name, outcome in checks.items()]
    print_table("Checks", ["check", "result"], rows)
    for job, title in plan.TITLES.items():
        print_times(title, [outcome for (name, _), outcome in races.items() if name == job])
    sys.exit(any(outcome.trouble for outcome in (*checks.values(), *races.values())))


if __name__ == "__main__":
    main()
