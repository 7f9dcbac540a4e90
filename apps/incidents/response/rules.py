"""The rules for restraining a host or a class and for passing a recovery round, as pure functions."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from apps.capacity.loadtest.step_statistics import percentile
from apps.core.rendering.formats import format_duration
from apps.fleet.models import Level
from apps.incidents.models import Cause, IncidentState

RECOVERY_MEMORY_FACTOR = 1.5
"""During a recovery, available memory must stay above this multiple of the emergency threshold."""
CLOSE_SLACK_S = 0.5


def get_restraint_level(cause: str, state: str, *, is_host: bool, is_present: bool, is_last: bool) -> Level | None:
    """Return how far the incident restrains its host or class. `is_last` means that some class has no other host."""
    if state == IncidentState.CLOSED:
        return None
    # Running fewer jobs at once would bring a backlog back.
    lowered = Level.RATIONED if cause == Cause.BACKLOG and not is_host else Level.REDUCED
    if cause == Cause.LEAK:  # draining the group is enough, and other hosts run the same pages
        return lowered
    if state == IncidentState.HELD and is_host:
        return (Level.STOPPED if is_present else lowered) if is_last else Level.OUT
    return Level.STOPPED if state == IncidentState.CONTAINING else lowered


def has_worsened(share_then: float, share_now: float, *, has_had_time: bool) -> bool:
    """Return true if the available share of memory has halved, or if draining has had time to help and has not."""
    return has_had_time or share_now < share_then / 2


class AttemptSummary(NamedTuple):
    succeeded: bool
    held_s: float
    close_s: float
    released_slot: bool
    """The attempt closed its own context and released its slot."""


@dataclass(frozen=True)
class RecoveryCriteria:
    success_rate: float
    p95_s: float | None
    emergency_memory: float


def find_recovery_faults(
    runs: Sequence[AttemptSummary], least_memory_share: float | None, criteria: RecoveryCriteria
) -> list[str]:
    """Return the reasons why a recovery round fails. `runs` must be ordered by start time."""
    faults = []
    failed = sum(not run.succeeded for run in runs)
    if failed > math.floor(round((1 - criteria.success_rate) * len(runs), 6)) or failed == len(runs):
        faults.append(f"{failed} of {len(runs)} jobs did not succeed.")
    if runs and criteria.p95_s and (p95_s := percentile([run.held_s for run in runs], 0.95)) > criteria.p95_s:
        faults.append(f"p95 was {format_duration(p95_s)}, against an objective of {format_duration(criteria.p95_s)}.")
    needed = min(criteria.emergency_memory * RECOVERY_MEMORY_FACTOR, (1 + criteria.emergency_memory) / 2)
    if least_memory_share is None:
        faults.append("The host's memory was not read meanwhile.")
    elif least_memory_share < needed:
        faults.append(f"Available memory fell to {least_memory_share:.0%}, and the margin is {needed:.0%}.")
    if stuck := sum(not run.released_slot for run in runs):
        faults.append(f"{stuck} of {len(runs)} contexts were not closed by their jobs.")
    if half := len(runs) // 2:
        first, last = (statistics.median(run.close_s for run in part) for part in (runs[:half], runs[half:]))
        if last > max(2 * first, first + CLOSE_SLACK_S):
            faults.append(f"Closing a context slowed from {format_duration(first)} to {format_duration(last)}.")
    return faults
