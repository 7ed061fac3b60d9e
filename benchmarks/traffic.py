"""Compiles for an H100 without one, and counts the program's traffic. It times nothing.

Traffic is the bytes that each kernel reads and writes, summed. Loops are multiplied out, slices
and in-place updates count at their own size, a conditional counts as its dearest branch, and a
custom call as its operands and results. Caches are ignored.

    cost = traffic.measure(function, key, jax.ShapeDtypeStruct((4096, 64), "bfloat16"))
    print(cost.traffic, cost.temporaries, cost.breakdown())

Compiling needs `pip install "jax[cuda13]==0.11.2"`, about 5 GB.
Without a GPU, set `JAX_PLATFORMS=cpu`. `kernels` reads any compiled program's text.
"""

import functools
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")

_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "partition-id", "replica-id"),
}
_SLICES = {"slice", "dynamic-slice", "gather"}
# For each operation that works in place, the operand that holds the new values.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}


class Kernel(NamedTuple):
    """One kernel, with the bytes that one run of it moves."""

    name: str
    result: str
    source: str
    """The JAX operation that XLA names it after."""
    read: float
    written: float
    runs: int = 1

    @property
    def traffic(self):
        return self.runs * (self.read + self.written)


class Cost(NamedTuple):
    """What a compiled program moves and holds, in bytes."""

    kernels: list[Kernel]
    temporaries: int
    text: str

    @property
    def traffic(self):
        return _total(self.kernels)

    def breakdown(self, most=20):
        """A table of the kernels that move most."""
        lines = ["      MB  runs  read MB  written MB  kernel"]
        for kernel in sorted(self.kernels, key=lambda kernel: -kernel.traffic)[:most]:
            lines.append(
                f"{kernel.traffic / 1e6:8.1f} {kernel.runs:5} {kernel.read / 1e6:8.2f} "
                f"{kernel.written / 1e6:11.2f}  {kernel.name} {kernel.result} {kernel.source}"
            )
        return "\n".join(lines)


class _Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list["_Instruction"]
    attributes: str

    @property
    def arrays(self):
        """The bytes of each array in the result."""
        return [
            math.prod(int(n) for n in shape.split(",") if n) * int(bits or 8) / 8
            for _, bits, shape in _ARRAY.findall(self.result)
        ]

    @property
    def size(self):
        return sum(self.arrays)

    def attribute(self, pattern):
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


def _total(kernels):
    return sum(kernel.traffic for kernel in kernels)


def _parse(body):
    """A computation's instructions, operands first, and its root."""
    instructions, root = {}, None
    for is_root, name, result, opcode, arguments, attributes in _INSTRUCTION.findall(body):
        operands = [instructions[operand] for operand in re.findall(r"%([\w.-]+)", arguments)]
        instructions[name] = _Instruction(name, result, opcode, operands, attributes)
        if is_root:
            root = instructions[name]
    return list(instructions.values()), root


def _outputs(root):
    """The instructions whose values a kernel stores."""
    if root.opcode in ("tuple", "bitcast"):
        return [output for operand in root.operands for output in _outputs(operand)]
    return [root]


def _bytes_moved(instructions, root, inputs):
    """The bytes that a kernel of these instructions reads from `inputs`, and writes."""
    outputs = _outputs(root)
    in_place = {output.name for output in outputs if output.opcode in _UPDATES}
    written = sum(
        (output.operands[_UPDATES[output.opcode]] if output.name in in_place else output).size
        for output in outputs
    )
    # For each value, the share of it that each slice needs. Two paths to one slice count once.
    shares = defaultdict(dict, {root.name: {"whole": 1}})
    for instruction in reversed(instructions):
        needed = shares[instruction.name]
        for number, operand in enumerate(instruction.operands):
            wanted = needed
            if number == 0 and instruction.opcode in _SLICES:
                part = instruction.size / max(operand.size, 1)
                wanted = {(instruction.name, by): part * share for by, share in needed.items()}
            elif number == 0 and instruction.name in in_place:
                # A scatter may add to what it overwrites.
                old = instruction.operands[2].size if instruction.opcode == "scatter" else 0
                wanted = {instruction.name: old / max(operand.size, 1)}
            shares[operand.name] |= wanted
    read = sum(value.size * min(sum(shares[value.name].values()), 1) for value in inputs)
    return read, written


def kernels(text, unknown_trips=None):
    """The kernels of a compiled program. A loop of unknown length makes `unknown_trips` trips."""
    found = _COMPUTATION.findall(text)
    computations = {name: _parse(body) for _, name, body in found}

    def kernel(instruction):
        if instruction.opcode == "fusion":
            inside, root = computations[instruction.attribute(r"calls=%([\w.-]+)")]
            parameters = [value for value in inside if value.opcode == "parameter"]
            read, written = _bytes_moved(inside, root, parameters)
        else:
            inputs = {operand.name: operand for operand in instruction.operands}.values()
            read, written = _bytes_moved([instruction], instruction, inputs)
        if instruction.attribute(r'target="(__cublas)') and len(instruction.arrays) > 1:
            written -= instruction.arrays[-1]  # Its workspace.
        result = ",".join(array[0] for array in _ARRAY.finditer(instruction.result))
        source = instruction.attribute(r'op_name="([^"]*)"').rpartition("/")[2]
        return Kernel(instruction.name, result, source, read, written)

    def launched_by(instruction):
        if instruction.opcode in _NO_KERNEL or instruction.opcode.endswith("-done"):
            return []
        if instruction.opcode == "while":
            trips = instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"') or unknown_trips
            if trips is None:
                raise ValueError(f"{instruction.name} has no known length. Pass unknown_trips.")
            body = run(instruction.attribute(r"body=%([\w.-]+)"))
            return [kernel._replace(runs=kernel.runs * int(trips)) for kernel in body]
        named = re.findall(r"%([\w.-]+)", instruction.attributes)
        called = [name for name in named if name in computations]
        if called and instruction.opcode.endswith(("conditional", "-start")):
            return max(map(run, called), key=_total)
        return run(called[0]) if instruction.opcode == "call" else [kernel(instruction)]

    def run(name):
        return [kernel for step in computations[name][0] for kernel in launched_by(step)]

    return run(next(name for is_entry, name, _ in found if is_entry))


@functools.cache
def _h100():
    target = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compile_for_h100(function, *args):
    """`function`, compiled. The arguments are trees of arrays or of `jax.ShapeDtypeStruct`s."""
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_h100()), args)
    return jax.jit(function).lower(*args).compile()


def measure(function, *args, unknown_trips=None):
    """The `Cost` of `function(*args)` on an H100."""
    compiled = compile_for_h100(function, *args)
    text = compiled.as_text()
    return Cost(kernels(text, unknown_trips), compiled.memory_analysis().temp_size_in_bytes, text)
