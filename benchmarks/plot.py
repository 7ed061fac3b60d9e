"""Draws each plot in docs/performance.md from the table below it. It times nothing."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
PLOT_AND_TABLE = re.compile(r"!\[(.*?)\]\((.*?)\)\n\n((?:\|.*\n)+)")


def draw(title, table, path):
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]
    columns = [number for number, name in enumerate(header) if "/ jdrop" in name]
    figure = Figure(figsize=(8, 1.4 + 0.17 * len(rows) * (len(columns) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(columns) + 1)
    for turn, column in enumerate(columns):
        ratios = [float(row[column].rstrip("\N{MULTIPLICATION SIGN}")) for row in rows]
        bars = axes.barh(np.arange(len(rows)) + turn * height, ratios, height, label=header[column])
        axes.bar_label(bars, [row[column] for row in rows], padding=2, fontsize="x-small")
    middles = np.arange(len(rows)) + (len(columns) - 1) * height / 2
    axes.set_yticks(middles, [row[0].replace("`", "") for row in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel="times as fast as the peer; the line is a tie")
    axes.margins(x=0.08)
    figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main():
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    for title, name, table in PLOT_AND_TABLE.findall(page):
        draw(title, table.splitlines(), DOCS / name)


if __name__ == "__main__":
    main()
