"""Compiles each operation and its peer for an H100 without one. It times nothing.

    JAX_PLATFORMS=cpu python -m benchmarks.h100

It needs `pip install "jax[cuda13]==0.11.2" flax optax`, about 5 GB.
"""

import argparse
import functools
import re
from pathlib import Path

import jax
import optax

import jdrop
from benchmarks import attention, peers, traffic
from benchmarks.timing import COMPILED_ONLY, KEY, RATE, both_passes, row, table


def half(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


def in_a_layer(dropout):
    """Dropout between a bias and activation, and a residual add."""
    return lambda key, bias, residual, x: residual + dropout(key, jax.nn.gelu(x + bias))


def ours_and_peer(name, *options):
    function = getattr(jdrop, name)
    return lambda key, *inputs: function(key, *inputs, RATE, *options)[0], getattr(peers, name)


def programs():
    """Each program's name, jdrop's function and the peer's, and their arguments after the key."""
    x, image, heads = half(32, 1024, 1024), half(64, 56, 56, 256), half(4, 4096, 16, 64)
    yield "dropout, forward only", ours_and_peer("dropout"), [x]
    layers = map(in_a_layer, ours_and_peer("dropout"))
    yield "bias, GELU, dropout, add; forward only", layers, [half(1024), x, x]
    for name in ("dropout", "drop_path", "recurrent_dropout", "alpha_dropout", "gaussian_dropout"):
        yield name, map(both_passes, ours_and_peer(name)), [x, x]
    yield "channel_dropout", map(both_passes, ours_and_peer("channel_dropout")), [image, image]
    yield "drop_block", map(both_passes, ours_and_peer("drop_block", peers.BLOCK)), [image, image]
    shorter = half(32, round(1024 * peers.KEEP), 1024)
    yield "token_dropout", map(both_passes, ours_and_peer("token_dropout")), [x, shorter]
    zoneouts = [lambda key, pair, f=f: f(key, *pair) for f in ours_and_peer("zoneout")]
    yield "zoneout", map(both_passes, zoneouts), [(x, x), x]

    losses = (
        lambda _, labels, logits: jdrop.softmax_output(logits, labels, reduction="none")[1],
        lambda _, labels, logits: optax.softmax_cross_entropy_with_integer_labels(
            logits.astype("float32"), labels
        ),
    )
    labels, cotangent = (jax.ShapeDtypeStruct((4096,), kind) for kind in ("int32", "float32"))
    yield "softmax_output's loss", map(both_passes, losses), [labels, half(4096, 32000), cotangent]
    fused = (
        lambda _, labels, pair: jdrop.linear_softmax_loss(*pair, labels),
        lambda key, labels, pair: losses[1](key, labels, pair[0] @ pair[1]).mean(),
    )
    arrays = [labels, (half(4096, 768), half(768, 32000)), jax.ShapeDtypeStruct((), "float32")]
    yield "linear_softmax_loss", map(both_passes, fused), arrays
    attends = (attention.ours, attention.flaxs)
    passes = [both_passes(functools.partial(f, broadcast_dropout=False)) for f in attends]
    yield "attention, 4x4096x16x64", passes, [[heads] * 3, heads]


def ciphers(text):
    """How many of a compiled program's kernels run a cipher."""
    bodies = re.findall(r"^%?\S*fus\S* \(.*?^}", text, re.DOTALL | re.MULTILINE)
    return sum(body.count(" xor(") > 16 for body in bodies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the programs' names")
    parser.add_argument("--dump", type=Path, help="a folder for each program's kernels and HLO")
    args = parser.parse_args()
    table(
        "Both passes in bfloat16: jdrop / its peer",
        *("program", "kernels", "with a cipher", "traffic MB", "temporary MB"),
        device=COMPILED_ONLY,
    )
    for name, functions, arrays in programs():
        if args.only not in name:
            continue
        costs = [traffic.measure(function, KEY, *arrays) for function in functions]
        figures = [
            (len(cost.kernels), ciphers(cost.text), cost.traffic / 1e6, cost.temporaries / 1e6)
            for cost in costs
        ]
        row(name, *(f"{ours:.0f} / {peer:.0f}" for ours, peer in zip(*figures, strict=True)))
        if args.dump:
            args.dump.mkdir(parents=True, exist_ok=True)
            for side, cost in zip(("jdrop", "peer"), costs, strict=True):
                (args.dump / f"{name}, {side}.txt").write_text(f"{cost.breakdown()}\n\n{cost.text}")


if __name__ == "__main__":
    main()
