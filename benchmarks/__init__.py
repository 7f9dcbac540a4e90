"""The figures in the docs, measured on real processes: `python -m benchmarks --help`."""
