"""Mergeable histograms of durations. Each bucket is 10% wider than the one before."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

_GROWTH = 1.1
"""Above 1 ms, a percentile is within 5.5% of the true value, including its rounding."""

Histogram = Mapping[str, int]


def get_bucket(ms: float) -> str:
    return str(round(math.log(max(ms, 1), _GROWTH)))


def merge(histograms: Iterable[Histogram]) -> Counter[str]:
    return sum(map(Counter, histograms), Counter())


def get_percentile_s(histogram: Histogram, share: float) -> float | None:
    remaining = max(1, math.ceil(share * sum(histogram.values())))
    for name in sorted(histogram, key=int):
        if (remaining := remaining - histogram[name]) <= 0:
            return float(f"{_GROWTH ** int(name) / 1000:.3g}")
    return None
