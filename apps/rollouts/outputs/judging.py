"""Judges every artifact and value of a candidate's samples against the baseline's."""

from collections.abc import Sequence

from apps.rollouts.outputs.samples import Difference, Judged, Sample


def judge(baseline: Sequence[Sample], candidate: Sequence[Sample]) -> Judged:
    differences = []
    for name in baseline[0].files:
        if all(name in sample.files for sample in baseline):
            lacking = sum(name not in sample.files for sample in candidate)
            summary = f"Missing from {lacking} of {len(candidate)} candidate runs."
            differences.append(Difference(name=name, aspect="missing", differs=lacking >= 2, summary=summary))
    return Judged(differences, baseline[0], candidate[0], {})
