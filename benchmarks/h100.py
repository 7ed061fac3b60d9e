"""Compiles for an H100 without one, and counts kernels and temporary memory. It times nothing.

It needs Python 3.12 or later and `pip install "jax[cuda13]==0.11.2" flax`, about 5 GB.
"""

import argparse
import functools
import math
import re
from pathlib import Path

import jax
from jax.experimental import topologies

jax.config.update("jax_platforms", "cpu")

import jdrop  # noqa: E402
from benchmarks import attention, core  # noqa: E402
from benchmarks.timing import KEY, RATE, both_passes, row, table  # noqa: E402


def in_a_layer(dropout):
    """Dropout between a bias and activation, and a residual add."""
    return lambda key, bias, residual, x: residual + dropout(key, jax.nn.gelu(x + bias))


def variant(function, **options):
    return both_passes(lambda key, x: function(key, x, RATE, **options)[0])


def programs():
    """Each program's name, function and array shapes. The key comes first."""
    x, image, heads = (32, 1024, 1024), (64, 56, 56, 256), (4, 4096, 16, 64)
    for name, dropout in {"jdrop": core.ours, "Flax": core.flaxs}.items():
        yield f"{name} dropout, forward", dropout, [x]
        yield f"{name} dropout, both passes", both_passes(dropout), [x, x]
        yield f"{name} bias, GELU, dropout, add", in_a_layer(dropout), [x[-1:], x, x]
    yield "jdrop alpha_dropout", variant(jdrop.alpha_dropout), [x, x]
    yield "jdrop gaussian_dropout", variant(jdrop.gaussian_dropout), [x, x]
    yield "jdrop drop_block", variant(jdrop.drop_block, block_size=7), [image, image]
    for name, attend in {"jdrop": attention.ours, "Flax": attention.flaxs}.items():
        passes = both_passes(functools.partial(attend, broadcast_dropout=False))
        yield f"{name} attention, 4x4096x16x64", passes, [[heads] * 3, heads]


def kernels(text):
    """How many kernels a compiled program holds, and how many of those run a cipher."""
    launches = re.findall(r" (?:fusion|custom-call)\(", text)
    bodies = re.findall(r"^%?\S*fus\S* \(.*?^}", text, re.DOTALL | re.MULTILINE)
    return len(launches), sum(body.count(" xor(") > 16 for body in bodies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dump", type=Path, help="a folder for each program's compiled HLO")
    dump = parser.parse_args().dump
    target = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    on_h100 = functools.partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(topology.devices[0])
    )
    table(
        "Compiled for an H100, bfloat16",
        *("program", "kernels", "with a cipher", "temporary MB", "bytes an element"),
    )
    for name, function, shapes in programs():
        arrays = jax.tree.map(
            lambda shape: on_h100(shape, "bfloat16"), shapes, is_leaf=lambda s: type(s) is tuple
        )
        compiled = jax.jit(function).lower(on_h100((), KEY.dtype), *arrays).compile()
        size = compiled.memory_analysis().temp_size_in_bytes
        each = size / math.prod(shapes[-1])
        row(name, *kernels(compiled.as_text()), f"{size / 1e6:.0f}", f"{each:.3f}")
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
            (dump / f"{name}.txt").write_text(compiled.as_text())


if __name__ == "__main__":
    main()
