"""Combine several readings into one set of gauges, counts and histograms."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from apps.incidents.metrics import histograms
from apps.incidents.models import Reading

QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}


@dataclass
class Aggregate:
    levels: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    phases: dict[str, Counter[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, readings: Sequence[Reading]) -> Self:
        names = {name for reading in readings for name in reading.levels}
        levels = {
            name: statistics.median(reading.levels[name] for reading in readings if name in reading.levels)
            for name in names
        }
        if "on_trial" in names:
            levels["on_trial"] = 1
        phases = {name for reading in readings for name in reading.phases}
        return cls(
            levels,
            histograms.merge(reading.counts for reading in readings),
            {name: histograms.merge(reading.phases.get(name, {}) for reading in readings) for name in phases},
        )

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
