"""What both training scripts share: their options, the text and the step."""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from flax import nnx
from transformer import Transformer

VALIDATION_BATCHES = 8


class UsageError(Exception):
    """A fault in the options or the text, which a script reports without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, got {text!r}")
    return int(text)


def make_parser(description: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text (default: from Python's manual)"
    )
    for name, kind, default, meaning in [
        ("--steps", positive, steps, "training steps"),
        ("--rate", float, 0.1, "dropout rate"),
        ("--batch", positive, 16, "windows of text in a step"),
        ("--context", positive, 64, "characters in a window"),
        ("--width", positive, 128, "features of each character"),
        ("--heads", positive, 4, "attention heads"),
        ("--layers", positive, 2, "transformer blocks"),
    ]:
        parser.add_argument(name, type=kind, default=default, help=f"{meaning} (%(default)s)")
    return parser


def check_model(options: argparse.Namespace) -> None:
    if not 0 <= options.rate < 1:
        raise UsageError(f"--rate must be at least 0 and below 1, got {options.rate}.")
    if options.width % options.heads:
        raise UsageError(f"--width {options.width} must be a multiple of --heads {options.heads}.")


def read(path: Path | None, excerpt: int | None) -> str:
    if path is None:
        # Some topics quote others, and a repeated paragraph would leak into validation.
        paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
        if excerpt is None:
            return "\n\n".join(paragraphs)
        random.Random(0).shuffle(paragraphs)
        return " ".join(" ".join(paragraphs).split())[:excerpt]
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"--text: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(
            f"--text: {path} is not UTF-8 at byte {error.start}. Pass plain text saved as UTF-8."
        ) from None


class Text:
    """A text as batches of token windows. Its last tenth is held out for validation.

    With no `path` it is Python's language manual, or an `excerpt` of that many characters.
    """

    def __init__(self, path: Path | None, batch: int, context: int, excerpt: int | None = None):
        text = read(path, excerpt)
        self.batch, self.window = batch, np.arange(context + 1)
        if len(text) < (least := 10 * len(self.window)):
            raise UsageError(
                f"{path or 'The default text'} has {len(text)} characters, but --context "
                f"{context} needs {least}. Pass a longer --text or a smaller --context."
            )
        alphabet, tokens = np.unique(
            np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True
        )
        self.vocabulary = len(alphabet)
        self.training, self.validation = np.split(tokens.astype(np.int32), [-(len(text) // 10)])

    def training_batch(self, step: int) -> np.ndarray:
        """Random windows. The step alone fixes them, so a resumed run sees the same text."""
        last = len(self.training) - len(self.window)
        starts = np.random.default_rng(step).integers(last + 1, size=(self.batch, 1))
        return self.training[starts + self.window]

    def validation_batches(self) -> np.ndarray:
        """Windows spread evenly over the held-out text."""
        last = len(self.validation) - len(self.window)
        starts = np.linspace(0, last, VALIDATION_BATCHES * self.batch).astype(int)
        return self.validation[starts.reshape(-1, self.batch, 1) + self.window]


def make_optimizer(steps: int) -> optax.GradientTransformation:
    warmup = steps // 10
    return optax.adamw(optax.warmup_cosine_decay_schedule(1e-4, 6e-3, warmup, steps), b2=0.99)


def make_model(options: argparse.Namespace, vocabulary: int, dropout: str) -> Transformer:
    return Transformer(
        vocabulary,
        context=options.context,
        width=options.width,
        heads=options.heads,
        layers=options.layers,
        dropout=dropout,
        rate=options.rate,
        rngs=nnx.Rngs(params=0, dropout=1),
    )


def train_step(
    model: Transformer, optimizer: nnx.Optimizer, windows: jax.Array
) -> tuple[Transformer, nnx.Optimizer, jax.Array]:
    """One update, for `jax.jit`. The model's dropout streams advance with it."""
    loss, gradients = nnx.value_and_grad(Transformer.loss)(model, windows)
    optimizer.update(model, gradients)
    return model, optimizer, loss


@jax.jit
def validation_loss(model: Transformer, batches: jax.Array) -> jax.Array:
    """The mean loss over a stack of batches, with dropout off."""
    return jax.lax.map(nnx.view(model, deterministic=True).loss, batches).mean()
