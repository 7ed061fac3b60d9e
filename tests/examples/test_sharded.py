"""The sharded example, on a tiny model, in real processes."""

import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys

import jax
import pytest
from flax import nnx

from examples.transformer import Transformer
from tests.support import ROOT

SCRIPT, SPY = ROOT / "examples/train_sharded.py", ROOT / "tests/examples/mask_spy.py"
STEPS, MASKS_A_STEP = 6, 4
TINY = f"--steps {STEPS} --layers 1 --width 32 --heads 2 --context 16 --batch 6 --rate 0.3".split()


@contextlib.contextmanager
def started(script, *arguments):
    """A running script, none of whose processes outlives the context."""
    with subprocess.Popen(
        [sys.executable, script, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, code):
    """Waits for a script, and gives the lines that it has yet to print."""
    output, errors = process.communicate(timeout=600)
    assert process.returncode == code, errors
    return output.splitlines()


def run(*command, code=0):
    with started(*command, *TINY) as process:
        return finish(process, code)


def losses(lines):
    """By step, and under "validation"."""
    pairs = (line.split(" loss ") for line in lines if " loss " in line)
    return {name: float(loss) for name, loss in pairs}


def masks(lines):
    """The set of digests of each finished step."""
    steps, pending = {}, set()
    for line in lines:
        if line.startswith("mask "):
            pending.add(line)
        elif line.startswith("step "):
            steps[int(line.split()[1])], pending = pending, set()
    return steps


@pytest.fixture(scope="module")
def uninterrupted():
    lines = run(SPY, 0, "--mesh", "1x1")
    assert len(set().union(*masks(lines).values())) == STEPS * MASKS_A_STEP
    assert len(losses(lines)) == STEPS + 1
    return lines


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return importlib.import_module("train_sharded")


def test_two_processes_train_to_the_losses_of_one(uninterrupted, tmp_path):
    lines = run(SCRIPT, "--mesh", "2x2", "--processes", 2, "--checkpoints", tmp_path)
    assert "mesh 2x2 of cpu devices, processes: 2" in lines
    assert f"saved step {STEPS}" in lines
    assert losses(lines) == pytest.approx(losses(uninterrupted), abs=1e-5)


def test_a_killed_run_resumes_on_other_devices_with_the_same_masks(uninterrupted, tmp_path):
    saving = "--checkpoints", tmp_path, "--save-every", 2
    during_step_4 = 3 * MASKS_A_STEP + 2
    killed = run(SPY, during_step_4, "--mesh", "2x2", *saving, code=-signal.SIGKILL)
    resumed = run(SPY, 0, "--mesh", "3x1", *saving)

    expected = masks(uninterrupted)
    assert masks(killed) == {step: expected[step] for step in (1, 2, 3)}
    assert masks(resumed) == {step: expected[step] for step in (3, 4, 5, 6)}
    assert losses(killed) | losses(resumed) == pytest.approx(losses(uninterrupted), abs=1e-5)


def stop_after_a_step(speaker, target):
    """Sends SIGTERM to `target` once `speaker` has trained. Gives the first and the last step."""
    first = next(line for line in speaker.stdout if line.startswith("step "))
    target.terminate()
    *_, saved, stopped = finish(speaker, 128 + signal.SIGTERM)
    last = int(stopped.removeprefix("stopped after step "))
    assert saved == f"saved step {last}"
    return int(first.split()[1]), last


def test_sigterm_saves_and_stops_every_process(tmp_path):
    endless = [*TINY, "--steps", 10**6, "--save-every", 10**6, "--checkpoints", tmp_path]
    options = [*endless, "--mesh", "2x1", "--processes", 2]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        worker = [*options, "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--process-id"]
    with started(SCRIPT, *worker, 0) as first, started(SCRIPT, *worker, 1) as second:
        _, last = stop_after_a_step(first, target=second)
        finish(second, 128 + signal.SIGTERM)
    with started(SCRIPT, *options) as launcher:
        resumed, _ = stop_after_a_step(launcher, target=launcher)
    assert resumed == last + 1


def test_attention_and_mlp_weights_are_split_with_their_moments(script):

    def create():
        model = Transformer(7, width=8, heads=2, layers=1, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, script.training.make_optimizer(1), wrt=nnx.Param)

    mesh = jax.make_mesh((4, 2), ("data", "model"), devices=jax.devices("cpu"))
    shardings = script.shardings_of(jax.eval_shape(create), mesh)
    split = [sum(not s.is_fully_replicated for s in jax.tree.leaves(part)) for part in shardings]
    assert split == [10, 20]  # Six kernels and four biases; two moments of each.


def test_checkpoints_need_a_directory(script):
    with pytest.raises(script.UsageError, match="--checkpoints must be a directory"):
        script.open_checkpoints(script.parse(["--checkpoints", __file__]), vocabulary=7)


def test_a_checkpoint_of_another_model_is_refused(script, tmp_path):
    options = script.parse(["--checkpoints", str(tmp_path)])
    with script.open_checkpoints(options, vocabulary=7) as manager:
        manager.save(1, args=script.ocp.args.StandardSave({"x": jax.numpy.ones(1)}))
    with pytest.raises(script.UsageError, match=r"holds a model with .*'vocabulary': 7"):
        script.open_checkpoints(options, vocabulary=8)


@pytest.mark.parametrize(
    "options, message",
    [
        ("--mesh 3x5", "--mesh 3x5 needs 15 devices, but JAX has 8"),
        ("--mesh 8x1 --batch 12", "splits --batch 12 into 8 parts"),
        ("--mesh 1x8", "splits --heads 4 into 8 parts"),
    ],
)
def test_a_mesh_that_does_not_fit_is_named(script, monkeypatch, options, message):
    monkeypatch.setattr(jax, "device_count", lambda: 8)  # Whatever this machine has.
    with pytest.raises(script.UsageError, match=message):
        script.make_mesh(script.parse(options.split()))


@pytest.mark.parametrize(
    "options, message",
    [
        ("--mesh 3x1 --processes 2", "3 devices, which 2 processes cannot share"),
        ("--process-id 0", "--coordinator and --process-id go together"),
        ("--coordinator 127.0.0.1:1 --process-id 2 --processes 2", "must be from 0 to 1"),
    ],
)
def test_processes_that_do_not_fit_are_named(script, options, message):
    with pytest.raises(script.UsageError, match=message):
        script.check_processes(script.parse(options.split()))
