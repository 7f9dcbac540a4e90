"""Compare texts by the words that every baseline run has."""

import re
from collections import Counter
from collections.abc import Sequence

from apps.rollouts.output_diff.variation import AspectResult, is_beyond_chance

MAX_TEXT_LENGTH = 500_000
_WORD = re.compile(r"[^\s<>,\"]+")
_DIGIT = re.compile(r"\d")
# Unrelated sentences share a few words by chance.
_COMMON_WORDS = 4


def list_words(text: str) -> list[str]:
    return _WORD.findall(text[:MAX_TEXT_LENGTH])


def count_words(text: str) -> Counter[str]:
    return Counter(list_words(text))


def find_missing_words(baseline: Sequence[Counter[str]], run: Counter[str]) -> set[str]:
    """Return the words of every baseline run that this run lacks, or has fewer of when their count is constant."""
    return {
        word
        for word, count in baseline[0].items()
        if run[word] < count and all(other[word] == count if run[word] else other[word] for other in baseline)
    }


def compare_words(baseline: Sequence[Counter[str]], candidate: Sequence[Counter[str]], note: str = "") -> AspectResult:
    constant = set(baseline[0]).intersection(*baseline[1:])
    varying = set().union(*baseline) - constant
    if varying and not constant:
        return AspectResult("text", False, f"Nothing can be told: every word varies between baseline runs{note}.")
    totals = [run.total() for run in baseline]
    has_varying_prose = any(not _DIGIT.search(word) for word in varying)
    floor = 3 * (max(totals) - min(totals)) + (_COMMON_WORDS if has_varying_prose else 0)
    faults = [find_missing_words(baseline, run) for run in candidate]
    if all(run == baseline[0] for run in baseline):
        faults = [fault | set(run - baseline[0]) for fault, run in zip(faults, candidate, strict=True)]
    is_emptied = min(totals) > _COMMON_WORDS and sum(not run for run in candidate) > 1
    differs = is_emptied or is_beyond_chance(faults, baseline, find_missing_words, floor)
    summary = (
        f"Words that differ: {max(map(len, faults)):,}, against {len(constant):,} that every baseline run has "
        f"and {len(varying):,} that vary{note}."
    )
    return AspectResult("text", differs, summary, [min(1, len(fault) / max(len(constant), 1)) for fault in faults])
