"""Benchmarks. Run one with `python -m benchmarks.NAME`, on an otherwise idle machine."""
