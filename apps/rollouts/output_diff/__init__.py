"""Comparing the output of jobs on two releases, allowing for what varies between baseline runs."""

from apps.rollouts.output_diff.samples import Difference, OutputDiff, OutputFile, OutputSample

__all__ = ["Difference", "OutputDiff", "OutputFile", "OutputSample"]
