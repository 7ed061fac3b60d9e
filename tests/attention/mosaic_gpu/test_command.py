"""The GPU command's jobs cannot hurt one another. CI rehearses the command itself."""

import time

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
