"""Trains the transformer data- and tensor-parallel, in one process or several.

Nothing here is about dropout: under jit, jdrop draws the same masks on any mesh.
"""

import argparse
import contextlib
import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import training
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from training import UsageError, positive

LOOPBACK = "127.0.0.1"
CPU_MESH = (4, 2)
STOPPED = 128 + signal.SIGTERM  # The exit status that a shell reports for SIGTERM.
# Heads and the MLP's hidden features are split over "model"; other weights are replicated.
# The optimizer's moments have their weights' names, so they are split alike.
SPLITS = {
    r"/(query|key|value|up)/kernel": jax.P(None, "model"),
    r"/(query|key|value|up)/bias": jax.P("model"),
    r"/(out|down)/kernel": jax.P("model"),
}


def mesh_shape(text: str) -> tuple[int, int]:
    if not (sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"must be two sizes such as 4x2, got {text!r}")
    return int(sizes[1]), int(sizes[2])


def address(text: str) -> str:
    if not re.fullmatch(r".+:\d+", text):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, got {text!r}")
    return text


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = training.make_parser(__doc__, steps=100)
    add = parser.add_argument
    add(
        "--mesh",
        type=mesh_shape,
        metavar="DATAxMODEL",
        help="mesh shape (4x2 simulated CPU devices, or every accelerator on the data axis)",
    )
    add("--checkpoints", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--save-every", type=positive, default=20, metavar="STEPS", help="between saves (20)")
    add("--processes", type=positive, default=1, help="processes that share the mesh (1)")
    add("--coordinator", type=address, metavar="HOST:PORT", help="where to reach process 0")
    add("--process-id", type=int, help="this process's number, from 0; goes with --coordinator")
    add("--bind", default=LOOPBACK, metavar="HOST", help=f"where process 0 listens ({LOOPBACK})")
    return parser.parse_args(arguments)


def check_processes(options: argparse.Namespace) -> None:
    if (options.coordinator is None) != (options.process_id is None):
        raise UsageError("--coordinator and --process-id go together. Pass both or neither.")
    if not 0 <= (options.process_id or 0) < options.processes:
        raise UsageError(
            f"--process-id must be from 0 to {options.processes - 1} with --processes "
            f"{options.processes}, got {options.process_id}."
        )
    if options.mesh or not options.coordinator:
        data, model = options.mesh or CPU_MESH
        if data * model % options.processes:
            raise UsageError(
                f"--mesh {data}x{model} has {data * model} devices, which {options.processes} "
                "processes cannot share equally. Change --mesh or --processes."
            )


def listen_for_sigterm() -> threading.Event:
    received = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: received.set())
    return received


def launch(arguments: list[str], processes: int) -> int:
    """Runs this script in several processes on this machine, until all end or one fails."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        coordinator = f"{LOOPBACK}:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, *arguments, "--coordinator", coordinator, "--process-id"]
    # Processes on one machine would each claim all of its accelerators.
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    workers, stop = [], listen_for_sigterm()
    try:
        for index in range(processes):
            workers.append(subprocess.Popen([*command, str(index)], env=environment))
        while True:
            codes = {worker.poll() for worker in workers}
            if codes - {None, 0, STOPPED}:
                return STOPPED if -signal.SIGTERM in codes else 1
            if None not in codes:
                return max(codes)
            if stop.is_set():
                stop.clear()
                workers[0].terminate()  # It tells the others.
            time.sleep(0.1)
    finally:
        for worker in reversed(workers):  # The coordinator last, or the others report its loss.
            worker.kill()
            worker.wait()


def start_jax(options: argparse.Namespace) -> None:
    """Sets up devices and joins the other processes. It must come before any array is made."""
    simulated = math.prod(options.mesh or CPU_MESH) // options.processes
    jax.config.update("jax_num_cpu_devices", max(simulated, 1))
    if options.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            cluster_detection_method="deactivate",
            # JAX's default listens on every interface.
            coordinator_bind_address=f"{options.bind}:{options.coordinator.rpartition(':')[2]}",
        )
        if jax.default_backend() == "cpu":
            # Processes that find their step in JAX's cache on disk hang in its collectives.
            jax.config.update("jax_enable_compilation_cache", False)


def make_mesh(options: argparse.Namespace) -> Mesh:
    platform, devices = jax.default_backend(), jax.device_count()
    data, model = options.mesh or (CPU_MESH if platform == "cpu" else (devices, 1))
    if data * model != devices:
        raise UsageError(
            f"--mesh {data}x{model} needs {data * model} devices, but JAX has {devices} "
            f"({platform}). Pass a mesh such as {devices}x1, or simulate with JAX_PLATFORMS=cpu."
        )
    for name, size, parts in [("--batch", options.batch, data), ("--heads", options.heads, model)]:
        if size % parts:
            raise UsageError(
                f"--mesh {data}x{model} splits {name} {size} into {parts} parts. "
                f"Make {name} a multiple of {parts}, or change --mesh."
            )
    return jax.make_mesh((data, model), ("data", "model"), (AxisType.Auto,) * 2)


def shardings_of(state: Any, mesh: Mesh) -> Any:
    def sharding(path: Any, _: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        specs = (spec for pattern, spec in SPLITS.items() if re.search(pattern, name))
        return NamedSharding(mesh, next(specs, jax.P()))

    return jax.tree.map_with_path(sharding, state)


def place(array: np.ndarray, mesh: Mesh, *spec: str | None) -> jax.Array:
    """Gives each of this process's devices its part of an array that every process has."""
    sharding = NamedSharding(mesh, jax.P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


def open_checkpoints(options: argparse.Namespace, vocabulary: int) -> ocp.CheckpointManager:
    sizes = {name: getattr(options, name) for name in ("context", "width", "heads", "layers")}
    sizes |= {"vocabulary": vocabulary, "dropout": options.rate > 0}
    try:
        options.checkpoints.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--checkpoints must be a directory that can be made: {error}") from None
    manager = ocp.CheckpointManager(
        options.checkpoints.resolve(),
        options=ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False),
        metadata=sizes,
    )
    if manager.latest_step() and (saved := manager.metadata().custom_metadata) != sizes:
        raise UsageError(
            f"{options.checkpoints} holds a model with {saved}, but this run has {sizes}. "
            "Pass the same options and text, or another --checkpoints."
        )
    return manager


def train(options: argparse.Namespace, text: training.Text) -> None:
    # After start_jax, since jax.distributed installs a handler that only takes note of SIGTERM.
    stop = listen_for_sigterm()
    mesh = make_mesh(options)
    say(
        f"mesh {mesh.shape['data']}x{mesh.shape['model']} of {jax.default_backend()} devices, "
        f"processes: {jax.process_count()}"
    )
    adamw = training.make_optimizer(options.steps)

    def create() -> tuple[nnx.Module, nnx.Optimizer]:
        model = training.make_model(options, text.vocabulary, "jdrop")
        return model, nnx.Optimizer(model, adamw, wrt=nnx.Param)

    # Creating the state under jit means that no device ever holds all of it.
    shardings = shardings_of(jax.eval_shape(create), mesh)
    model, optimizer = jax.jit(create, out_shardings=shardings)()
    train_step = jax.jit(
        training.train_step,
        out_shardings=(*shardings, NamedSharding(mesh, jax.P())),
        donate_argnums=(0, 1),
    )

    def state() -> dict[str, Any]:
        # It includes each dropout stream's key and count, which fix all later masks.
        return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}

    manager = options.checkpoints and open_checkpoints(options, text.vocabulary)
    with manager or contextlib.nullcontext():
        if done := (manager and manager.latest_step()) or 0:
            saved = manager.restore(done, args=ocp.args.StandardRestore(state()))
            nnx.update(model, saved["model"])
            nnx.update(optimizer, saved["optimizer"])
            say(f"resumed after step {done}")
        for step in range(done + 1, options.steps + 1):
            windows = place(text.training_batch(step), mesh, "data")
            model, optimizer, loss = train_step(model, optimizer, windows)
            say(f"step {step} loss {float(loss):.6f}")
            # Saving needs every process, so all of them stop when one is told to.
            stopping = multihost_utils.process_allgather(np.array(stop.is_set())).any()
            if manager and (stopping or step % options.save_every == 0 or step == options.steps):
                manager.save(step, args=ocp.args.StandardSave(state()))
                say(f"saved step {step}")
            if stopping:
                say(f"stopped after step {step}")
                sys.exit(STOPPED)
    batches = place(text.validation_batches(), mesh, None, "data")
    say(f"validation loss {float(training.validation_loss(model, batches)):.6f}")


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    try:
        training.check_model(options)
        check_processes(options)
        text = training.Text(options.text, options.batch, options.context)
        if options.processes > 1 and not options.coordinator:
            sys.exit(launch(arguments, options.processes))
        start_jax(options)
        train(options, text)
    except UsageError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main(sys.argv[1:])
