"""The measurements in docs/benchmarks.md: `python -m benchmarks --help`."""
