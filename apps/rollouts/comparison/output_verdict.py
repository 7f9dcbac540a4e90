"""Whether a comparison's outputs differ. Only its task imports this, and with it what reads pictures and PDFs."""

import json
from collections import defaultdict
from collections.abc import Sequence

from apps.rollouts.comparison.output_samples import MARKED_SIDE, MIN_SAMPLES, SAMPLES_PER_SET, open_file, store_file
from apps.rollouts.evidence import Side
from apps.rollouts.models import Comparison
from apps.rollouts.output_diff import Difference, OutputDiff, OutputFile, OutputSample, compare


def _load_samples(comparison: Comparison, side: Side) -> list[OutputSample]:
    files: dict[int, dict[str, OutputFile]] = defaultdict(dict)
    for row in comparison.files.filter(side=side):
        with open_file(row) as stored:
            files[row.sample][row.name] = compare.read_file(row.content_type, row.bytes, stored)
    return [OutputSample(values=json.loads(its.pop("").data), files=its) for its in files.values()]


def _has_differences(judged: OutputDiff) -> bool:
    return any(it.differs for it in judged.differences)


def compare_with_confirmation(
    baseline: Sequence[OutputSample], candidate: Sequence[OutputSample], *, is_last: bool
) -> OutputDiff | None:
    """A page with a rare variant, such as a rotating banner, can show it to two candidate jobs and to no other."""
    judged = compare.compare_samples(baseline, candidate)
    if not _has_differences(judged):
        return judged
    halves = (
        compare.compare_samples(baseline, half)
        for half in (candidate[: len(candidate) // 2], candidate[len(candidate) // 2 :])
    )
    if len(candidate) >= 2 * SAMPLES_PER_SET:
        return compare.compare_samples(baseline, candidate[SAMPLES_PER_SET:])
    return judged if is_last or all(map(_has_differences, halves)) else None


def compare_outputs(comparison: Comparison, *, is_last: bool) -> list[Difference] | None:
    """None while it cannot tell. Once it can, it chooses the pair to keep."""
    baseline, candidate = (_load_samples(comparison, side) for side in Side)
    if min(len(baseline), len(candidate)) < MIN_SAMPLES:
        return None
    if (judged := compare_with_confirmation(baseline, candidate, is_last=is_last)) is None:
        return None
    for side, its, shown in ((Side.BASELINE, baseline, judged.baseline), (Side.CANDIDATE, candidate, judged.candidate)):
        comparison.files.filter(side=side, sample=its.index(shown)).update(is_shown=True)
    for name, file in judged.marked.items():
        store_file(comparison, MARKED_SIDE, 0, name, file, is_shown=True)
    return judged.differences
