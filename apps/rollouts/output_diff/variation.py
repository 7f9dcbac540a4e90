"""Tests of whether candidate runs differ from baseline runs by more than baseline runs differ from each other."""

from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass
from itertools import combinations
from typing import TypeVar

T = TypeVar("T")

# One differing run proves nothing: the last run may be the only one to see a new minute or a new day.
MIN_DIFFERING_RUNS = 2
# A few runs show only part of a number's true range.
_RANGE_MULTIPLIER = 4


@dataclass(frozen=True)
class AspectResult:
    aspect: str
    differs: bool
    summary: str
    distances: Sequence[float] = ()
    """For each candidate run, how different it is, from 0 to 1."""


def compare_by_count(aspect: str, wrong: Sequence[bool], description: str) -> AspectResult:
    summary = f"{description} in {sum(wrong)} of {len(wrong)} candidate runs."
    return AspectResult(aspect, sum(wrong) >= MIN_DIFFERING_RUNS, summary, wrong)


def find_outliers(baseline: Sequence[float], candidate: Sequence[float], floor: float) -> list[bool]:
    """Return, for each candidate run, whether it is well outside the baseline's range, by at least `floor`."""
    low, high = min(baseline), max(baseline)
    slack = floor + _RANGE_MULTIPLIER * (high - low)
    return [not low - slack <= figure <= high + slack for figure in candidate]


def format_range(figures: Sequence[float]) -> str:
    low, high = f"{min(figures):,.0f}", f"{max(figures):,.0f}"
    return low if low == high else f"{low} to {high}"


def compare_numbers(
    aspect: str, unit: str, baseline: Sequence[float], candidate: Sequence[float], floor: float
) -> AspectResult:
    wrong = find_outliers(baseline, candidate, floor)
    summary = f"{unit}: {format_range(candidate)} in candidate runs, {format_range(baseline)} in baseline runs."
    return AspectResult(aspect, sum(wrong) >= MIN_DIFFERING_RUNS, summary, wrong)


def is_beyond_chance(
    faults: Sequence[Set[Hashable]], baseline: Sequence[T], find: Callable[[list[T], T], Set[Hashable]], floor: float
) -> bool:
    """Return true if candidate runs share their faults. Random faults fall in different places in each run."""
    if len(faults) < MIN_DIFFERING_RUNS:
        return False
    # The number of faults that each baseline run has when it is compared with the other baseline runs.
    by_chance = [len(find([*baseline[:index], *baseline[index + 1 :]], run)) for index, run in enumerate(baseline)]
    in_all = set(faults[0]).intersection(*faults[1:])
    in_two = max(len(one & other) for one, other in combinations(faults, 2))
    return len(in_all) > floor + min(by_chance) or in_two > floor + 2 * max(by_chance)
