"""Durations as counts in buckets that each grow by a tenth, so that any of them can be added up. Pure."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

_GROWTH = 1.1
"""A percentile is off by 5.5% at most, with its rounding, above 1 ms."""

Histogram = Mapping[str, int]


def get_bucket(ms: float) -> str:
    return str(round(math.log(max(ms, 1), _GROWTH)))


def merge(sketches: Iterable[Histogram]) -> Counter[str]:
    total: Counter[str] = Counter()
    for sketch in sketches:
        total.update(sketch)
    return total


def get_percentile_s(sketch: Histogram, share: float) -> float | None:
    left = max(1, math.ceil(share * sum(sketch.values())))
    for name in sorted(sketch, key=int):
        if (left := left - sketch[name]) <= 0:
            return float(f"{_GROWTH ** int(name) / 1000:.3g}")
    return None
