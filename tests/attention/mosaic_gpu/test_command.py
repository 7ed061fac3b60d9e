"""The GPU command's jobs cannot hurt one another. CI rehearses the command itself."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu import jobs

REPORT = "from benchmarks.gpu.jobs import report; report('first', 1.5); "


def test_a_job_that_hangs_is_stopped_and_keeps_its_earlier_results():
    outcome = jobs.run(["-c", REPORT + "import time; time.sleep(600)"], seconds=3)
    assert outcome[:2] == ({"first": 1.5}, "timed out")


def test_a_job_that_crashes_keeps_its_earlier_results():
    outcome = jobs.run(["-c", REPORT + "import os; os._exit(134)"], seconds=60)
    assert outcome[:2] == ({"first": 1.5}, "failed")


def test_no_job_starts_after_the_deadline():
    assert jobs.run(["-c", REPORT], 60, deadline=time.monotonic())[:2] == ({}, "no time left")


def test_a_job_that_hangs_in_its_turn_leaves_the_device_to_the_next(tmp_path, monkeypatch):
    (lock := tmp_path / "lock").touch()
    monkeypatch.setenv(jobs.LOCK, str(lock))
    monkeypatch.setenv(jobs.TURN, "1")
    turn = "from benchmarks.gpu.jobs import *\nwith device(alone=True): report('first', 1.5)"
    commands = [["-c", turn + "; import time; time.sleep(600)"], ["-c", turn]]
    with ThreadPoolExecutor() as pool:
        outcomes = pool.map(lambda command: jobs.run(command, 600), commands)
    assert [outcome[:2] for outcome in outcomes] == [
        ({"first": 1.5}, "timed out"),
        ({"first": 1.5}, None),
    ]
