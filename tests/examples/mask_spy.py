"""Runs examples/train_sharded.py, and prints a digest of each mask that its steps draw.

Usage: mask_spy.py N [OPTIONS]. It kills itself at mask N, or never if N is 0.
"""

import hashlib
import itertools
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jdrop.nnx

numbers = itertools.count(1)


def record(mask):
    if next(numbers) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    os.write(1, f"mask {hashlib.sha256(np.packbits(mask)).hexdigest()}\n".encode())


class Dropout(jdrop.nnx.Dropout):
    def __call__(self, x):
        y, mask = super().__call__(x, return_mask=True)
        if not self.deterministic:
            jax.debug.callback(record, mask)
        return y


def attention_fn(query, key, value, **options):
    if not options["deterministic"]:
        # With one-hot values, the output is the attention weights after dropout.
        one_hot = jnp.zeros_like(value) + jnp.eye(value.shape[1], value.shape[3])[:, None]
        weights = jdrop.nnx.attention_fn(query, key, one_hot, **options)
        jax.debug.callback(record, weights != 0)
    return jdrop.nnx.attention_fn(query, key, value, **options)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import train_sharded
    import transformer

    transformer.KINDS["jdrop"] = Dropout, attention_fn
    train_sharded.main(sys.argv[2:])
