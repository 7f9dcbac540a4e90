"""The decisions of an incident. Pure."""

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
"""Recovery needs this many times the emergency threshold to stay available."""
CLOSE_SLACK_S = 0.5


def get_restraint_level(cause: str, state: str, *, is_host: bool, is_present: bool, is_last: bool) -> Level | None:
    """How far the incident holds its scope back. `is_last`: some class has no other host."""
    if state == IncidentState.CLOSED:
        return None
    # To run fewer at once would bring a backlog back.
    lowered = Level.RATIONED if cause == Cause.BACKLOG and not is_host else Level.REDUCED
    if cause == Cause.LEAK:  # its scope is the group, which is drained. The other hosts run the same pages
        return lowered
    if state == IncidentState.HELD and is_host:
        return (Level.STOPPED if is_present else lowered) if is_last else Level.OUT
    return Level.STOPPED if state == IncidentState.CONTAINING else lowered


def has_worsened(share_then: float, share_now: float, *, has_had_time: bool) -> bool:
    """For a host that is still short. `has_had_time`: its browsers have been gone for long enough to have helped."""
    return has_had_time or share_now < share_then / 2


class AttemptSummary(NamedTuple):
    succeeded: bool
    held_s: float
    close_s: float
    released_slot: bool
    """It closed its own context, and returned its slot."""


@dataclass(frozen=True)
class RecoveryCriteria:
    success_rate: float
    p95_s: float | None
    emergency_memory: float


def find_recovery_faults(
    runs: Sequence[AttemptSummary], least_memory_share: float | None, demands: RecoveryCriteria
) -> list[str]:
    """Why representative work does not show a recovery. `runs` are in the order of their starts."""
    found = []
    failed = sum(not it.succeeded for it in runs)
    if failed > math.floor(round((1 - demands.success_rate) * len(runs), 6)) or failed == len(runs):
        found.append(f"{failed} of {len(runs)} jobs did not succeed.")
    if runs and demands.p95_s and (p95_s := percentile([it.held_s for it in runs], 0.95)) > demands.p95_s:
        found.append(f"p95 was {format_duration(p95_s)}, against an objective of {format_duration(demands.p95_s)}.")
    if least_memory_share is None:
        found.append("The host's memory was not read meanwhile.")
    elif least_memory_share < (
        needed := min(demands.emergency_memory * RECOVERY_MEMORY_FACTOR, (1 + demands.emergency_memory) / 2)
    ):
        found.append(f"Available memory fell to {least_memory_share:.0%}, and the margin is {needed:.0%}.")
    if stuck := sum(not it.released_slot for it in runs):
        found.append(f"{stuck} of {len(runs)} contexts were not closed by their jobs.")
    if half := len(runs) // 2:
        first, last = (statistics.median(it.close_s for it in part) for part in (runs[:half], runs[half:]))
        if last > max(2 * first, first + CLOSE_SLACK_S):
            found.append(f"Closing a context slowed from {format_duration(first)} to {format_duration(last)}.")
    return found
