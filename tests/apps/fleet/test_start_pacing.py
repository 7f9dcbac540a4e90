"""Slowing and stopping job starts under resource pressure, and retiring groups."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.core.local_lease import ContextPhase, LocalLease
from apps.core.units import MB
from apps.fleet import group_planning, start_pacing
from apps.fleet.start_pacing import HostSample
from apps.machine.resources import Pids, Resources
from apps.runner.worker.leak_detector import ContextLeakDetector


def pace(available=0.9, disk_mb=10_000, latency_s=0, before=""):
    return start_pacing.compute_pace(
        HostSample(Resources(2, 1000 * MB, int(available * 1000 * MB)), disk_mb * MB, latency_s), 0.1, before
    )


def test_a_healthy_host_spaces_its_starts_but_is_not_slowed():
    assert pace() == pace(available=0.21, latency_s=0.4) == start_pacing.StartPace("", 0.01)


def test_starts_slow_down_before_they_stop():
    assert [round(pace(share).interval_s, 2) for share in (0.19, 0.15, 0.11)] == [0.2, 1, 1.8]
    assert [pace(share).shortage for share in (0.11, 0.09)] == ["", "memory"]
    assert [pace(latency_s=latency_s).interval_s for latency_s in (0.75, 1, 3)] == [0.125, 0.25, 1.25]


def test_a_shortage_ends_only_with_some_room_to_spare():
    assert [pace(share, before="memory").shortage for share in (0.11, 0.13)] == ["memory", ""]
    assert [pace(disk_mb=mb, before=before).shortage for mb, before in ((500, ""), (550, ""), (550, "disk"))] == [
        *("disk", "", "disk")
    ]


@given(st.lists(st.floats(0, 1), min_size=2, max_size=2), st.lists(st.floats(0, 100), min_size=2, max_size=2))
def test_more_pressure_never_makes_starts_faster(shares, latencies):
    worse, better = pace(min(shares), latency_s=max(latencies)), pace(max(shares), latency_s=min(latencies))
    assert start_pacing.MAX_INTERVAL_S >= worse.interval_s >= better.interval_s > 0


def test_a_context_that_is_still_opening_counts_towards_start_latency(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    permit = LocalLease(200)
    assert permit.opening_s(5) is None
    permit.enter(ContextPhase.STARTING)
    now[0] += 7
    assert permit.opening_s(5) == 7
    permit.enter(ContextPhase.ACTIVE)
    permit.enter(ContextPhase.STARTING)
    now[0] += 4
    assert (permit.phase, permit.opening_s(5), permit.opening_s(3)) == (ContextPhase.ACTIVE, 7, None)


@pytest.mark.parametrize(
    ("age_s", "jobs", "residual_mb", "reason"),
    [
        (3599, 999, 1023, None),
        (3600, 0, 1, "age"),
        (1, 1000, 1, "job_count"),
        (1, 1, 1024, "residual_memory"),
        (1, 0, 1024, None),
    ],
)
def test_retirement(age_s, jobs, residual_mb, reason):
    assert group_planning.get_retirement_reason(age_s, jobs, residual_mb * MB) == reason


def test_a_context_is_stray_only_if_it_outlasts_every_lease_that_could_own_it():
    census = ContextLeakDetector()
    rounds = [({"a", "b"}, {1, 2}), ({"a", "c"}, {1, 3, 4}), ({"a", "d"}, {1, 4}), ({"a", "e"}, {5})]
    assert [census.has_leak(contexts, leases) for contexts, leases in rounds] == [False, False, False, True]


@pytest.mark.parametrize(
    ("limit", "available", "before", "expected"),
    [
        (512, 200, "", ("", 0.01)),
        (512, 150, "", ("", 1)),
        (512, 99, "", ("processes", 2)),
        (512, 110, "processes", ("processes", 1.8)),
        (512, 125, "processes", ("", 1.5)),
        (4000, 399, "", ("processes", 2)),
        (100_000, 1000, "", ("", 0.01)),
    ],
)
def test_starts_slow_and_then_stop_near_pids_max(limit, available, before, expected):
    resources = Resources(2, 8000 * MB, 8000 * MB, Pids(limit, available))
    result = start_pacing.compute_pace(start_pacing.HostSample(resources, 10_000 * MB), 0.1, before)
    assert (result.shortage, round(result.interval_s, 2)) == expected
