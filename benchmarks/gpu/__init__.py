"""Checks, tunes and times jdrop on a GPU: `python -m benchmarks.gpu`."""
