"""Combine several readings into one set of gauges, counts and histograms."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from apps.incidents.metrics import histograms
from apps.incidents.models import Reading

QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}


@dataclass
class Aggregate:
    """The metrics of one subject: gauges in `levels`, counters in `counts`, and a histogram for each phase."""

    levels: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    phases: dict[str, Counter[str]] = field(default_factory=dict)

    @classmethod
    def from_readings(cls, readings: Sequence[Reading]) -> Self:
        """Combine readings, taking the median of each gauge and the sum of each counter and histogram."""
        gauges: dict[str, list[float]] = defaultdict(list)
        aggregate = cls()
        for reading in readings:
            aggregate.counts.update(reading.counts)
            for name, value in reading.levels.items():
                gauges[name].append(value)
            for phase, histogram in reading.phases.items():
                aggregate.phases.setdefault(phase, Counter()).update(histogram)
        aggregate.levels = {name: statistics.median(values) for name, values in gauges.items()}
        return aggregate

    def to_reading(self, scope: str, subject: str, at: datetime, span_s: float, *, is_summary: bool) -> Reading:
        metrics = {"levels": self.levels, "counts": self.counts, "phases": self.phases}
        return Reading(scope=scope, subject=subject, at=at, span_s=span_s, is_summary=is_summary, **metrics)

    def add_duration(self, phase: str, ms: float) -> None:
        self.phases.setdefault(phase, Counter())[histograms.get_bucket(ms)] += 1

    def get_percentile_s(self, phase: str, share: float) -> float | None:
        return histograms.get_percentile_s(self.phases.get(phase, {}), share)

    def get_percentiles_s(self) -> dict[str, dict[str, float | None]]:
        return {
            phase: {name: self.get_percentile_s(phase, share) for name, share in QUANTILES.items()}
            for phase in sorted(self.phases)
        }


AggregatesBySubject = dict[tuple[str, str], Aggregate]
