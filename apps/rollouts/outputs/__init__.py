"""Compares what jobs gave on two releases, allowing for what varies between baseline runs."""

from apps.rollouts.outputs.samples import Difference, OutputDiff, OutputFile, OutputSample

__all__ = ["Difference", "OutputDiff", "OutputFile", "OutputSample"]
