"""Decide whether a comparison's outputs differ. Only the task imports this, because it loads Pillow and pypdf."""

import json
from collections import defaultdict
from collections.abc import Sequence

from apps.rollouts.comparison.output_samples import MARKED_SIDE, MIN_SAMPLES, SAMPLES_PER_SET, open_file, store_file
from apps.rollouts.evidence import Side
from apps.rollouts.models import Comparison
from apps.rollouts.output_diff import compare
from apps.rollouts.output_diff.samples import Difference, OutputDiff, OutputFile, OutputSample


def _load_samples(comparison: Comparison, side: Side) -> list[OutputSample]:
    files: dict[int, dict[str, OutputFile]] = defaultdict(dict)
    for row in comparison.files.filter(side=side):
        with open_file(row) as stored:
            files[row.sample][row.name] = compare.read_file(row.content_type, row.bytes, stored)
    return [OutputSample(values=json.loads(by_name.pop("").data), files=by_name) for by_name in files.values()]


def _has_differences(diff: OutputDiff) -> bool:
    return any(difference.differs for difference in diff.differences)


def compare_with_confirmation(
    baseline: Sequence[OutputSample], candidate: Sequence[OutputSample], *, is_last: bool
) -> OutputDiff | None:
    """Compare the samples, or return None if a difference needs a second set of samples to confirm it.

    A rare variant of a page, such as a rotating banner, can appear in two candidate jobs and in no others.
    """
    diff = compare.compare_samples(baseline, candidate)
    if not _has_differences(diff):
        return diff
    if len(candidate) >= 2 * SAMPLES_PER_SET:
        return compare.compare_samples(baseline, candidate[SAMPLES_PER_SET:])
    middle = len(candidate) // 2
    halves = (compare.compare_samples(baseline, half) for half in (candidate[:middle], candidate[middle:]))
    return diff if is_last or all(map(_has_differences, halves)) else None


def compare_outputs(comparison: Comparison, *, is_last: bool) -> list[Difference] | None:
    """Return the differences and mark the pair of samples to show, or return None if more samples are needed."""
    baseline, candidate = (_load_samples(comparison, side) for side in Side)
    if min(len(baseline), len(candidate)) < MIN_SAMPLES:
        return None
    if (diff := compare_with_confirmation(baseline, candidate, is_last=is_last)) is None:
        return None
    for side, samples, shown in ((Side.BASELINE, baseline, diff.baseline), (Side.CANDIDATE, candidate, diff.candidate)):
        comparison.files.filter(side=side, sample=samples.index(shown)).update(is_shown=True)
    for name, file in diff.marked.items():
        store_file(comparison, file, side=MARKED_SIDE, sample=0, name=name, is_shown=True)
    return diff.differences
