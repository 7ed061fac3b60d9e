"""Trains a character-level transformer three times: with jdrop, Flax's dropout and none."""

import argparse
import statistics
import time

import jax
import training
from flax import nnx
from tqdm import tqdm
from transformer import KINDS

STEPS = 800


class Run:
    """One model in training, with the time that each of its steps took."""

    def __init__(self, dropout: str, options: argparse.Namespace, text: training.Text):
        self.model = training.make_model(options, text.vocabulary, dropout)
        self.optimizer = nnx.Optimizer(
            self.model, training.make_optimizer(options.steps), wrt=nnx.Param
        )
        # Compiling ahead keeps the compiler out of the step times.
        step = jax.jit(training.train_step, donate_argnums=(0, 1))
        self.compiled = step.lower(self.model, self.optimizer, text.training_batch(0)).compile()
        self.seconds: list[float] = []

    def step(self, windows: jax.Array) -> float:
        start = time.perf_counter()
        result = jax.block_until_ready(self.compiled(self.model, self.optimizer, windows))
        self.seconds.append(time.perf_counter() - start)
        self.model, self.optimizer, loss = result
        return float(loss)


def train(options: argparse.Namespace) -> None:
    training.check_model(options)
    text = training.Text(options.text, options.batch, options.context)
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
        losses = {kind: runs[kind].step(windows) for kind in order}
        order.append(order.pop(0))
        progress.set_postfix({kind: f"{losses[kind]:.2f}" for kind in runs}, refresh=False)

    print(f"\n{'dropout':8}{'validation loss':>17}{'median step':>14}{'against none':>15}")
    for kind, run in runs.items():
        loss = training.validation_loss(run.model, text.validation_batches())
        seconds = statistics.median(run.seconds)
        ratio = seconds / statistics.median(runs["none"].seconds)
        print(f"{kind:8}{loss:17.3f}{1000 * seconds:11.1f} ms{ratio:14.2f}x")


def main(arguments: list[str] | None = None) -> None:
    options = training.make_parser(__doc__, STEPS).parse_args(arguments)
    try:
        train(options)
    except training.UsageError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
