"""Alert rules, as pure functions. Each looks at all four quarters of a window, so a spike or a step triggers none."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from apps.core.rendering.formats import format_duration
from apps.core.units import MB
from apps.incidents.metrics import histograms
from apps.incidents.models import Reading

QUEUE_AGE_FLOOR = 1 / 4
"""As a share of the age at which the class's jobs expire. A younger queue is normal."""
MIN_CLOSE_RISE_S = 0.5
MIN_LEAK_BYTES = 128 * MB
MIN_MEMORY_FALL = 0.05
MIN_ATTEMPTS = 8
_MIN_STEP_SHARE = 0.1
"""The share of the total rise that each quarter must contribute."""
_MIN_TAU = 0.6
_MIN_DEVIATIONS = 3.3
_FRESH_SPANS = 3

ValueGetter = Callable[[Reading], float | None]


@dataclass(frozen=True)
class Window:
    readings: Sequence[Reading]
    """One subject's readings, the oldest first. They may begin before the window does."""
    end: datetime
    length: timedelta

    def quarters(self) -> list[list[Reading]]:
        """Split the readings, without those taken during trial jobs or while the class was suspended."""
        edges = [self.end - self.length * (4 - index) / 4 for index in range(5)]
        usable = [row for row in self.readings if not row.levels.keys() & {"on_trial", "told_to_wait"}]
        return [[row for row in usable if start < row.at <= end] for start, end in itertools.pairwise(edges)]

    def values(self, value: ValueGetter) -> list[list[float]]:
        return [[number for number in map(value, quarter) if number is not None] for quarter in self.quarters()]

    def medians(self, value: ValueGetter) -> list[float] | None:
        """Return each quarter's median and then the newest value, or None if values are too few or have stopped."""
        if min(map(len, values := self.values(value))) < 2:
            return None
        newest = next(reading for reading in reversed(self.quarters()[-1]) if value(reading) is not None)
        if (self.end - newest.at).total_seconds() > _FRESH_SPANS * newest.span_s:
            return None
        return [*map(statistics.median, values), values[-1][-1]]

    def __str__(self) -> str:
        return format_duration(self.length.total_seconds())


def _gauge(name: str) -> ValueGetter:
    return lambda reading: reading.levels.get(name)


def _phase_median(phase: str) -> ValueGetter:
    return lambda reading: histograms.get_percentile_s(reading.phases.get(phase, {}), 0.5)


def _has_more_running_jobs(window: Window) -> bool:
    """Return true if concurrency has risen, which raises memory use without a leak."""
    running = window.medians(_gauge("running"))
    return running is not None and running[3] > max(running[0] * 1.5, running[0] + 1)


def get_growth(window: Window, value: ValueGetter, min_rise: float) -> tuple[float, float] | None:
    """Return the first and last quarter's medians, if the value rose in every quarter and has not fallen back."""
    if not (values := window.medians(value)):
        return None
    *medians, newest = values
    rise = medians[-1] - medians[0]
    is_steady = all(after - before >= rise * _MIN_STEP_SHARE for before, after in itertools.pairwise(medians))
    if rise < min_rise or not is_steady or newest < medians[-2]:
        return None
    return (medians[0], medians[-1]) if _is_significant_trend([*itertools.chain(*window.values(value))]) else None


def _is_significant_trend(values: Sequence[float]) -> bool:
    """Apply the Mann-Kendall trend test. Pure noise produces four rising medians every few minutes."""
    count = len(values)
    score = sum((after > before) - (after < before) for before, after in itertools.combinations(values, 2))
    deviation = math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
    return score >= max(_MIN_TAU * math.comb(count, 2), _MIN_DEVIATIONS * deviation)


def _is_mostly_set(window: Window, name: str) -> bool:
    medians = window.medians(lambda reading: reading.levels.get(name, 0))
    return medians is not None and min(medians) >= 1 / 2


def check_queue_age(
    window: Window, max_age_s: float, count_started: Callable[[float], int] = lambda _: 0
) -> str | None:
    """Alert if the queue keeps ageing and will not drain in time.

    `count_started(seconds)` returns how many jobs have started in the last so many seconds.
    """
    grown = get_growth(window, _gauge("queue_age_s"), min_rise=window.length.total_seconds() / 50)
    if not grown or grown[1] < max_age_s * QUEUE_AGE_FLOOR or not (depths := window.medians(_gauge("queued"))):
        return None
    # A burst keeps ageing while it is being worked off, and long jobs leave the queue only a few at a time.
    quarter_s = window.length.total_seconds() / 4
    falling_per_s = max((depths[index] - depths[3]) / (3 - index) / quarter_s for index in range(3))
    if depths[3] <= depths[0]:  # jobs longer than the window may not have ended within it
        falling_per_s = max(falling_per_s, count_started(grown[1]) / grown[1])
    if falling_per_s > 0 and grown[1] + depths[3] / falling_per_s < max_age_s:
        return None
    return (
        f"The oldest job's wait has grown from {format_duration(grown[0])} to {format_duration(grown[1])} in {window}. "
        f"Jobs expire after {format_duration(max_age_s)}."
    )


def check_monopoly(window: Window) -> str | None:
    if _is_mostly_set(window, "keeps_out"):
        return f"For {window} it has held every slot, while another class could start nothing."
    return None


def _count_timeouts(readings: Sequence[Reading]) -> tuple[int, int]:
    counts = histograms.merge(reading.counts for reading in readings)
    ended = sum(times for name, times in counts.items() if name.startswith("attempts:"))
    return counts["attempts:timeout"], ended - counts["attempts:cancelled"]


def is_mostly_timeouts(readings: Sequence[Reading]) -> bool:
    timed_out, ended = _count_timeouts(readings)
    return timed_out > 0 and timed_out >= ended / 2


def check_timeouts(window: Window) -> str | None:
    quarters = [_count_timeouts(quarter) for quarter in window.quarters()]
    timed_out, ended = map(sum, zip(*quarters, strict=True))
    rates = [timeouts / attempts for timeouts, attempts in quarters if attempts]
    if ended < MIN_ATTEMPTS or len(rates) < 3 or not quarters[-1][1] or min(rates) < 1 / 2:
        return None
    return f"{timed_out} of {ended} attempts in {window} ended in a timeout."


def check_close_time(window: Window) -> str | None:
    grown = get_growth(window, _phase_median("close"), MIN_CLOSE_RISE_S)
    if not grown:
        return None
    # On a host that is only getting busier, opening a context slows down as much as closing one.
    opening = window.medians(_phase_median("context"))
    if grown[1] >= 2 * grown[0] * (max(1, opening[3] / opening[0]) if opening else 1):
        before, after = map(format_duration, grown)
        return f"Closing a context took {before}, and takes {after} {window} later."
    return None


def check_residual_memory(window: Window) -> str | None:
    grown = get_growth(window, _gauge("residual_bytes"), MIN_LEAK_BYTES)
    if not grown or _has_more_running_jobs(window):
        return None
    return f"Memory that belongs to no job has grown from {grown[0] / MB:.0f} to {grown[1] / MB:.0f} MB in {window}."


def check_memory_margin(window: Window) -> str | None:
    if _is_mostly_set(window, "is_short"):
        return f"For most of {window} it has been past its emergency threshold."
    used = get_growth(window, lambda row: 1 - row.levels["memory_share"] if row.levels else None, MIN_MEMORY_FALL)
    if used and (thresholds := window.medians(_gauge("emergency_memory"))):
        before, left, threshold = 1 - used[0], 1 - used[1], thresholds[-1]
        fall = f"Available memory has fallen from {before:.0%} to {left:.0%} in {window}"
        if left < threshold:
            return f"{fall}, past the emergency threshold of {threshold:.0%}."
        if left - threshold < before - left and not _has_more_running_jobs(window):
            return f"{fall}. At that rate it passes the emergency threshold of {threshold:.0%} within as long again."
    return None
