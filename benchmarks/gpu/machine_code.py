"""Compiles the attention kernels for an H100 without one, and reads their machine code.

    JAX_PLATFORMS=cpu python -m benchmarks.gpu.machine_code

It needs `pip install "jax[cuda13]" nvidia-cuda-nvdisasm`. It times nothing.
"""

import collections
import functools
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

import jdrop
from benchmarks import traffic

KERNELS = ("forward", "queries", "keys")
SHAPES = [
    (64, 128, 12, 64),
    (64, 197, 12, 64),
    (32, 256, 8, 128),
    (32, 512, 12, 64),
    (8, 1024, 16, 128),
    (4, 3072, 8, 128),
    (4, 4096, 16, 64),
]


class Kernel(NamedTuple):
    registers: int
    """For each thread at launch, before the warpgroups share them out."""
    spilled_bytes: int
    warnings: list[str]
    """What the assembler says of its speed, such as that it made products wait for each other."""
    loops: list[collections.Counter]
    """How often each instruction occurs in each innermost loop that computes, in program order."""


def _computing_loops(listing):
    """A loop is a backward branch. Those that wait or copy have no exponential."""
    names, labels, spans = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(names)
        elif instruction := re.search(r"/\*\w+\*/\s+(?:@\S+\s+)?(\w+)", line):
            names.append(instruction[1])
            target = re.search(r"BRA.*(\.L_\w+)", line)
            if target and target[1] in labels:
                spans.append(range(labels[target[1]], len(names)))
    # A barrier's retry sits after the exit, and jumps back into the middle of a loop.
    spans = [span for span in spans if {names[i] for i in span} & {"MUFU", "EXIT"} == {"MUFU"}]
    innermost = [a for a in spans if not any(b != a and b[0] in a and b[-1] in a for b in spans)]
    return [collections.Counter(names[i] for i in span) for span in innermost]


def _read(report):
    text = report.read_text()
    (listing,) = report.parent.glob(f"{report.stem}.sass*")
    spilled = max(map(int, re.findall(r"(\d+) bytes spill", text)))
    registers = int(re.search(r"Used (\d+) registers", text)[1])
    warnings = re.findall(r"\(C7\d+\).*", text)
    return Kernel(registers, spilled, warnings, _computing_loops(listing.read_text()))


def h100s(count):
    """Devices that can be compiled for, but not run on."""
    target = Path(__file__).parents[1].joinpath("h100.txtpb").read_text()
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=target, topology=shape
    ).devices


def kernels_of(function, *args):
    """The attention kernels in `function`, by name. A process compiles each kernel only once."""
    sharding = jax.sharding.SingleDeviceSharding(h100s(1)[0])
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    lowered = jax.jit(function).lower(*args)  # With dumps on, this step would take minutes.
    with tempfile.TemporaryDirectory() as folder:
        dumps = {"TO": folder, "PTXAS": "1", "SASS": "1"}
        with mock.patch.dict(os.environ, {f"MOSAIC_GPU_DUMP_{k}": v for k, v in dumps.items()}):
            lowered.compile()
        reports = Path(folder).glob("jdrop_attention_*.ptxas")
        return {report.stem.split("_")[2]: _read(report) for report in reports}


def both_passes(key, operands, cotangent, **options):
    attend = functools.partial(
        jdrop.dot_product_attention, dropout_key=key, implementation="mosaic_gpu", **options
    )
    out, pull_back = jax.vjp(attend, *operands)
    return out, pull_back(cotangent)


def plain_kernels(depth, rate):
    """The kernels for 1,024 tokens of bfloat16 with nothing hidden."""
    x = jax.ShapeDtypeStruct((2, 1024, 4, depth), "bfloat16")
    passes = functools.partial(both_passes, dropout_rate=rate)
    return kernels_of(passes, jax.random.key(0), [x, x, x], x)


def beside_flax(shape):
    """The `Cost` of `attention_fn` by default, with the kernels, and of Flax's."""
    from flax import linen

    import jdrop.linen

    def cost(attention_fn):
        def passes(key, operands, cotangent):
            attend = functools.partial(attention_fn, dropout_rng=key, dropout_rate=0.1)
            out, pull_back = jax.vjp(attend, *operands)
            return out, pull_back(cotangent)

        x = jax.ShapeDtypeStruct(shape, "bfloat16")
        return traffic.measure(passes, jax.random.key(0), [x, x, x], x)

    kernels = functools.partial(jdrop.linen.attention_fn, implementation="mosaic_gpu")
    return cost(jdrop.linen.attention_fn), cost(kernels), cost(linen.dot_product_attention)


def main():
    from benchmarks.timing import COMPILED_ONLY, dims, row, table

    columns = "depth", "kernel", "without dropout", "with", "added", "spilled bytes"
    table("Instructions in each kernel's loop", *columns, device=COMPILED_ONLY)
    for depth in (64, 128):
        plain, dropping = plain_kernels(depth, 0.0), plain_kernels(depth, 0.1)
        for name in KERNELS:
            before, after = (kernels[name].loops[0].total() for kernels in (plain, dropping))
            spilled = plain[name].spilled_bytes + dropping[name].spilled_bytes
            row(depth, name, before, after, f"{after / before - 1:.0%}", spilled)
    shares = "default", "kernel"
    columns = "B x T x H x D", "Flax's GB", *shares, "Flax's temporary MB", *shares
    table("Both passes. jdrop's figures are shares of Flax's", *columns, device=COMPILED_ONLY)
    for shape in SHAPES:
        *ours, flaxs = beside_flax(shape)
        moved = [f"{cost.traffic / flaxs.traffic:.2f}" for cost in ours]
        held = [f"{cost.temporaries / flaxs.temporaries:.2f}" for cost in ours]
        row(
            dims(shape),
            f"{flaxs.traffic / 1e9:.2f}",
            *moved,
            f"{flaxs.temporaries / 1e6:.0f}",
            *held,
        )


if __name__ == "__main__":
    main()
