"""Runs each job in a process of its own, so that one that hangs or crashes costs no other."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
# The variables that give a job the file to lock, and the seconds that its turn may take.
LOCK, TURN = "JDROP_DEVICE_LOCK", "JDROP_DEVICE_TURN"
_MARK = "result: "


class Outcome(NamedTuple):
    results: dict
    """Whatever the job reported before it ended."""
    failure: str | None
    output: str = ""

    @property
    def trouble(self):
        """The job's failure, or that of one of its cases."""
        return self.failure or ("failed" if "failed" in self.results.values() else None)


def report(name, value):
    """Hands one result to the parent at once, so that it outlives a later hang."""
    print(_MARK + json.dumps([name, value]), flush=True)


def report_time(number, case, contender, seconds):
    """One cell of a table, in its row of this `number`. `seconds` may say why there are none."""
    report(json.dumps([number, case, contender]), seconds)


@contextlib.contextmanager
def device(*, alone):
    """Jobs compile and check side by side, but one that times has the device to itself.

    It is ended if it keeps the others waiting for too long.
    """
    with open(os.environ[LOCK]) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        signal.alarm(int(os.environ[TURN]) if alone else 0)
        yield


def run(arguments, seconds, deadline=float("inf")):
    """Runs Python with `arguments` for `seconds` at most, and not past `deadline`."""
    seconds = min(seconds, deadline - time.monotonic())
    if seconds <= 0:
        return Outcome({}, "no time left")
    # Several processes share the device, so none may reserve most of its memory.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            endings = {0: None, -signal.SIGALRM: "timed out"}
            failure = endings.get(process.wait(seconds), "failed")
        except subprocess.TimeoutExpired:
            failure = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process stuck in the driver may be slow to die, and nothing waits on it.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        log.seek(0)
        output = log.read()
    lines = [line for line in output.splitlines() if line.startswith(_MARK)]
    return Outcome(dict(json.loads(line.removeprefix(_MARK)) for line in lines), failure, output)
