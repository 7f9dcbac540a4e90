"""Judge each capture against its reference, save the mismatches, and summarise the run."""

import shutil
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.corpus import comparison
from benchmarks.corpus.captures import Capture, Target
from benchmarks.corpus.references import References

RIGHT, WARNED, SILENTLY_WRONG, FAILED = "right", "wrong_with_warning", "silently_wrong", "failed"


class _Result(NamedTuple):
    series: str
    target: Target
    verdict: str
    has_warning: bool
    time_s: float | None


class Results:
    """The results by series. A series is a contender, or Loadline under one condition, such as `loadline_busy`."""

    def __init__(self, references: References, mismatches: Path) -> None:
        self._references = references
        self._mismatches = mismatches
        self._results: list[_Result] = []

    def add(self, series: str, tool: str, target: Target, capture: Capture, *, is_timed: bool) -> None:
        # A warning that the reference also has says nothing about why this capture differs from it.
        warnings = capture.warnings - self._references.read_warnings(tool, target)
        if problem := capture.error:
            verdict = FAILED
        elif problem := self._compare(series, tool, target, capture):
            verdict = WARNED if warnings else SILENTLY_WRONG
        else:
            verdict = RIGHT
        if problem or warnings:
            details = "; ".join(filter(None, [problem, *sorted(warnings)]))
            print(f"  {series} {target.name}: {verdict} ({details})", file=sys.stderr)
        self._results.append(_Result(series, target, verdict, bool(warnings), capture.time_s if is_timed else None))

    def summarise(self) -> dict[str, Any]:
        """Return a row for each page and format, and then one for each series."""
        all_series = sorted({result.series for result in self._results})
        rows: dict[str, Any] = {}
        for target in dict.fromkeys(result.target for result in self._results):
            rows[target.name] = {series: _count(self._select(series, target)) for series in all_series}
        for series in all_series:
            results = self._select(series)
            right = [result for result in results if result.verdict == RIGHT]
            rows[series] = {
                "percent_right": 100 * len(right) / len(results),
                **_count(results, always=(RIGHT, WARNED, SILENTLY_WRONG, FAILED)),
                "right_with_warning": sum(result.has_warning for result in right),
            }
        return rows

    def _select(self, series: str, target: Target | None = None) -> list[_Result]:
        return [result for result in self._results if result.series == series and target in (None, result.target)]

    def _compare(self, series: str, tool: str, target: Target, capture: Capture) -> str | None:
        image = comparison.to_image(capture.content)
        if difference := self._references.describe_difference(tool, target, image):
            folder = self._mismatches / series
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{target.name}-round-{len(self._select(series, target)) + 1}.png")
            shutil.copy(self._references.get_path(tool, target), folder / f"{target.name}-reference.png")
        return difference


def _count(results: Sequence[_Result], always: Iterable[str] = ()) -> dict[str, int]:
    counts = dict.fromkeys(always, 0) | Counter(result.verdict for result in results)
    times_s = [result.time_s for result in results if result.time_s is not None]
    return counts | {"median_ms": round(1000 * statistics.median(times_s))} if times_s else counts
