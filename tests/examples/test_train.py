"""The main example, on a tiny model."""

import importlib
import math
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from examples.transformer import KINDS, Transformer
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def train(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("train")


def test_a_copy_outside_the_checkout_learns_the_users_text(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "copy")
    text = "Zwölf Boxkämpfer jagen Viktor quer über den großen Sylter Deich.\n"
    (tmp_path / "mine.txt").write_text(20 * text, encoding="utf-8")
    options = "--text mine.txt --steps 150 --layers 1 --width 32 --heads 2 --context 16"
    command = [sys.executable, "copy/train.py", *options.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    assert f"{len(set(text))} distinct" in result.stdout
    assert "150/150" in result.stderr

    rows = [line.split() for line in result.stdout.splitlines()[-5:-2]]
    assert [row[0] for row in rows] == ["jdrop", "flax", "none"]
    losses = [float(row[1]) for row in rows]
    assert max(losses) < math.log(len(set(text))) / 4
    assert len(set(losses)) > 1
    assert all(float(row[2]) > 0 for row in rows)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_kinds_are_one_causal_model_that_differs_only_in_training(standard_promotion):
    tokens = np.array([[1, 2, 3, 4, 5, 6], [1, 2, 3, 0, 0, 0]])

    @jax.jit(static_argnums=0)
    def outputs(kind):
        rngs = nnx.Rngs(params=0, dropout=1)
        model = Transformer(7, context=6, width=8, heads=2, layers=1, dropout=kind, rngs=rngs)
        return nnx.view(model, deterministic=True)(tokens), model(tokens)

    results = {kind: outputs(kind) for kind in KINDS}
    for kind, (evaluating, training) in results.items():
        np.testing.assert_allclose(evaluating, results["none"][0], atol=1e-5)
        np.testing.assert_allclose(evaluating[0, :3], evaluating[1, :3], atol=1e-5)
        assert np.allclose(evaluating, training, atol=1e-5) == (kind == "none")


def test_the_default_text_needs_no_file(train):
    text = train.training.Text(None, batch=4, context=16)
    assert len(text.training) > 8 * len(text.validation) > 100_000
    assert text.training_batch(0).shape == text.validation_batches().shape[1:] == (4, 17)
    assert (text.training_batch(0) != text.training_batch(1)).any()


@pytest.mark.parametrize(
    "options, message",
    [
        ("--text absent.txt", "cannot read absent.txt: No such file"),
        ("--text .", "cannot read .: Is a directory"),
        ("--text binary.txt", "binary.txt is not UTF-8 at byte 2"),
        ("--text short.txt", "short.txt has 5 characters, but --context 32 needs 330"),
        ("--plot absent/a.png", "--plot must name a file in a folder that exists"),
        ("--rate 10", "--rate must be at least 0 and below 1, got 10"),
        ("--width 30", "--width 30 must be a multiple of --heads 4"),
    ],
)
def test_bad_input_is_named(train, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    Path("binary.txt").write_bytes(b"ab\xff")
    Path("short.txt").write_text("short")
    with pytest.raises(SystemExit, match=message):
        train.main(options.split())
