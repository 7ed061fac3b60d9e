"""Times dropout from small to large arrays, and draws docs/speed.png."""

import math
from pathlib import Path

import jax
import matplotlib.pyplot as plt

from benchmarks.core import measure

SHAPES = [(2**power, 512) for power in range(3, 16)]
LINES = {
    "flax": ("Flax, default key", "tab:red", "-"),
    "fastest": ("Flax, fastest key", "tab:orange", "-"),
    "jdrop": ("jdrop", "tab:blue", "-"),
    "floor": ("bare multiply", "gray", "--"),
}


def main():
    sizes = [math.prod(shape) for shape in SHAPES]
    results = [measure(shape, "float32", backward=True) for shape in SHAPES]
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, (label, colour, style) in LINES.items():
        milliseconds = [1e3 * seconds[name] for seconds in results]
        axes.loglog(sizes, milliseconds, style, color=colour, marker=".", label=label)
    title = f"Dropout, float32, forward plus backward (JAX {jax.__version__})"
    axes.set(xlabel="elements", ylabel="milliseconds (lower is better)", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(Path(__file__).parent.parent / "docs" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
