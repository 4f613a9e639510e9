"""Benchmarks and the demo. Run them through make, or with `python -m benchmarks.NAME`."""
