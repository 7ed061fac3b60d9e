"""Trains a character-level transformer three times: with jdrop, Flax's dropout and none."""

import argparse
import itertools
import math
import statistics
import time
from pathlib import Path

import jax
import training
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm
from transformer import KINDS

STEPS = 800
# The default text is so short that a model with no dropout learns it by heart.
EXCERPT = 12_000
POINTS_ON_A_CURVE = 16


class Run:
    """One model in training, with its losses and the time that each of its steps took."""

    def __init__(self, dropout: str, options: argparse.Namespace, text: training.Text):
        self.model = training.make_model(options, text.vocabulary, dropout)
        self.optimizer = nnx.Optimizer(
            self.model, training.make_optimizer(options.steps), wrt=nnx.Param
        )
        # Compiling ahead keeps the compiler out of the step times.
        step = jax.jit(training.train_step, donate_argnums=(0, 1))
        self.compiled = step.lower(self.model, self.optimizer, text.training_batch(0)).compile()
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.validation: dict[int, float] = {}

    def step(self, windows: jax.Array) -> None:
        start = time.perf_counter()
        result = jax.block_until_ready(self.compiled(self.model, self.optimizer, windows))
        self.seconds.append(time.perf_counter() - start)
        self.model, self.optimizer, loss = result
        self.losses.append(float(loss))

    def validate(self, text: training.Text) -> None:
        loss = training.validation_loss(self.model, text.validation_batches())
        self.validation[len(self.losses)] = float(loss)


def save_curves(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for kind, run in runs.items():
        steps = list(run.validation)
        spans = itertools.pairwise([0, *steps])
        training_losses = [statistics.mean(run.losses[start:end]) for start, end in spans]
        (line,) = axes.plot(steps, list(run.validation.values()), label=f"{kind}, validation")
        axes.plot(steps, training_losses, ":", color=line.get_color(), label=f"{kind}, training")
    axes.set(xlabel="step", ylabel="loss, nats a character", ylim=0)
    axes.legend(title="dropout", ncols=3, fontsize="small", loc="lower left")
    figure.savefig(path, format="png")


def train(options: argparse.Namespace) -> None:
    training.check_model(options)
    if options.plot.is_dir() or not options.plot.parent.is_dir():
        raise training.UsageError(
            f"--plot must name a file in a folder that exists, got {options.plot}."
        )
    text = training.Text(options.text, options.batch, options.context, EXCERPT)
    print(
        f"{len(text.training):,} characters to train on, {len(text.validation):,} held out, "
        f"{text.vocabulary} distinct. Device: {jax.devices()[0].device_kind}.",
        flush=True,
    )
    runs = {kind: Run(kind, options, text) for kind in tqdm(KINDS, "compiling", unit="model")}

    # The models take turns, in rotating order, so a busy moment slows them all alike.
    order = list(runs)
    progress = tqdm(range(options.steps), "training", unit="step")
    for step in progress:
        windows = jax.block_until_ready(jax.device_put(text.training_batch(step)))
        for kind in order:
            runs[kind].step(windows)
            if (options.steps - 1 - step) % math.ceil(options.steps / POINTS_ON_A_CURVE) == 0:
                runs[kind].validate(text)
        order.append(order.pop(0))
        progress.set_postfix(
            {kind: f"{run.losses[-1]:.2f}" for kind, run in runs.items()}, refresh=False
        )

    print(f"\n{'dropout':8}{'validation loss':>17}{'median step':>14}{'against none':>15}")
    for kind, run in runs.items():
        loss = run.validation[options.steps]
        seconds = statistics.median(run.seconds)
        ratio = seconds / statistics.median(runs["none"].seconds)
        print(f"{kind:8}{loss:17.3f}{1000 * seconds:11.1f} ms{ratio:14.2f}x")
    save_curves(runs, options.plot)
    print(f"\nThe loss curves are in {options.plot}.")


def main(arguments: list[str] | None = None) -> None:
    parser = training.make_parser(__doc__, STEPS)
    parser.add_argument(
        "--plot",
        type=Path,
        default="curves.png",
        metavar="FILE",
        help="a PNG of the losses (curves.png)",
    )
    parser.set_defaults(rate=0.2, batch=32, context=32)
    options = parser.parse_args(arguments)
    try:
        train(options)
    except training.UsageError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
