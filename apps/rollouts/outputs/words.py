"""Compares texts by the words that every baseline run has."""

import re
from collections import Counter
from collections.abc import Sequence

from apps.rollouts.outputs.variation import Finding, beyond_chance, left_out

LONGEST = 500_000
_WORD = re.compile(r"[^\s<>,\"]+")
_DIGIT = re.compile(r"\d")
# Different sentences have a few words in common by chance.
_COMMON_WORDS = 4


def words_of(text: str) -> Counter[str]:
    return Counter(_WORD.findall(text[:LONGEST]))


def lost(baseline: Sequence[Counter[str]], run: Counter[str]) -> set[str]:
    """Words of every baseline run that this one lacks, or has fewer of when their number is constant."""
    return {
        word
        for word, count in baseline[0].items()
        if run[word] < count and all(other[word] == count if run[word] else other[word] for other in baseline)
    }


def compare_words(baseline: Sequence[Counter[str]], candidate: Sequence[Counter[str]], note: str = "") -> Finding:
    constant = set(baseline[0]).intersection(*baseline[1:])
    varying = set().union(*baseline) - constant
    if varying and not constant:
        return Finding("text", False, f"Nothing can be told: every word varies between baseline runs{note}.")
    totals = [run.total() for run in baseline]
    floor = 3 * (max(totals) - min(totals)) + _COMMON_WORDS * any(not _DIGIT.search(word) for word in varying)
    faults = [lost(baseline, run) for run in candidate]
    if all(run == baseline[0] for run in baseline):
        faults = [fault | set(run - baseline[0]) for fault, run in zip(faults, candidate, strict=True)]
    differs = beyond_chance(faults, left_out(baseline, lost), floor) or (
        min(totals) > _COMMON_WORDS and sum(not run for run in candidate) > 1
    )
    summary = (
        f"Words that differ: {max(map(len, faults)):,}, against {len(constant):,} that every baseline run has "
        f"and {len(varying):,} that vary{note}."
    )
    return Finding("text", differs, summary, [min(1, len(fault) / max(len(constant), 1)) for fault in faults])
