"""The benchmarks behind the figures in the docs, run on real processes: `python -m benchmarks --help`."""
