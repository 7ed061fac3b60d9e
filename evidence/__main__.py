"""Prints the tables of docs/evidence.md, and exits with 1 if any check goes wrong."""

import argparse
import sys
from collections.abc import Iterable, Sequence

import jax

PARTS = ("dieharder", "correlation", "training")


def print_table(header: Sequence[str], rows: Iterable[tuple[Sequence[object], bool]]) -> bool:
    """Prints Markdown rows as they arrive. Gives whether all were as they should be."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    all_good = True
    for cells, good in rows:
        print(f"| {' | '.join(map(str, cells))} |{'' if good else ' UNEXPECTED'}", flush=True)
        all_good &= good
    return all_good


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m evidence", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--full", action="store_true", help="run all of dieharder (many hours)")
    parser.add_argument("--seeds", type=int, default=20, help="training runs for each dropout")
    args = parser.parse_args()
    parts = args.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(sorted(unknown))}. Choose from {', '.join(PARTS)}.")
    if args.seeds < 2:
        parser.error(f"--seeds must be at least 2, got {args.seeds}.")

    jax.config.update("jax_num_cpu_devices", 8)
    print(f"JAX {jax.__version__}, {jax.default_backend()}")
    good = True
    # Each part is imported when asked for, so that it alone needs its dependencies.
    if "dieharder" in parts:
        from evidence import dieharder

        good &= print_table(dieharder.HEADER, dieharder.rows(args.full))
    if "correlation" in parts:
        from evidence import correlation

        good &= print_table(correlation.HEADER, correlation.rows())
    if "training" in parts:
        from evidence import training

        good &= print_table(training.HEADER, training.rows(args.seeds))
    sys.exit(0 if good else 1)


if __name__ == "__main__":
    main()
