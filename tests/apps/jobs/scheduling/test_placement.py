"""Weighted fair sharing of a host's slots."""

import heapq
import itertools
import json
import math
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.fleet.limits import EffectiveLimit, build_provisional
from apps.jobs.scheduling.placement import (
    MAX_DEBT_S,
    AvailableGroup,
    FairShares,
    UsedSlot,
    WaitingClass,
    count_slots_by_class,
    rank,
)

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)
RELEASE = 1
POOLS = st.sampled_from(["", *"abcdefghij"])


def waiting_class(class_id, pool="a", *, weight=1, waited_s=0, needs_sandbox=False, allowed=None):
    since = NOON - timedelta(seconds=waited_s)
    return WaitingClass(class_id, pool, needs_sandbox, weight, since, {RELEASE: allowed or build_provisional(8)})


def simulate(limit, classes, seconds, reachable=None, allowed=None, groups=1):
    """Simulate classes, as (weight, seconds per job), that always have work. Return slot times and longest waits."""
    allowed = allowed or [build_provisional(limit)] * len(classes)
    waiting = [waiting_class(at, weight=weight, allowed=allowed[at]) for at, (weight, _) in enumerate(classes)]
    available = [AvailableGroup(at, RELEASE, "a", True) for at in range(groups)]
    shares, now, running, order = FairShares.from_json({}), 0, [], itertools.count()
    time, last_start, longest_wait = Counter(), Counter(), Counter()
    while now < seconds:
        while len(running) < (reachable or math.inf):
            taken = [slot for _, _, slot in running]
            shares = FairShares.from_json(json.loads(json.dumps(shares.to_json())))
            shares = shares.advance_to(now, waiting, count_slots_by_class(taken, limit))
            if not (ranked := rank(waiting, available, taken, shares, limit, 0)):
                break
            (chosen, group), own = ranked[0], allowed[ranked[0][0]]
            if all(slot.class_id != chosen for slot in taken):
                longest_wait[chosen] = max(longest_wait[chosen], now - last_start[chosen])
            taken.append(UsedSlot(chosen, RELEASE, group, 1 / own.carried, 1 / own.per_group))
            assert sum(slot.host_share for slot in taken) <= 1 + 1e-6
            assert sum(slot.group_share for slot in taken if slot.group_id == group) <= 1 + 1e-6
            assert sum(slot.class_id == chosen for slot in taken) <= own.per_host
            shares = replace(shares, running=count_slots_by_class(taken, limit))
            heapq.heappush(running, (now + classes[chosen][1], next(order), taken[-1]))
            time[chosen] += classes[chosen][1]
        now, _, ended = heapq.heappop(running)
        last_start[ended.class_id] = now
    return time, longest_wait


@settings(max_examples=40)
@given(st.integers(1, 8), st.lists(st.tuples(st.integers(1, 5), st.floats(0.5, 3)), min_size=2, max_size=4))
def test_classes_share_slot_time_by_weight_whatever_the_limit_and_the_length_of_their_jobs(limit, classes):
    time, _ = simulate(limit, classes, 300)
    weights = sum(weight for weight, _ in classes)
    for at, (weight, _) in enumerate(classes):
        assert time[at] / time.total() == pytest.approx(weight / weights, abs=0.04)


@settings(max_examples=40)
@given(st.integers(1, 3), st.lists(st.tuples(st.integers(1, 5), st.floats(0.5, 1)), min_size=2, max_size=3))
def test_weights_hold_when_a_ceiling_or_pacing_keeps_a_host_below_its_limit(reachable, classes):
    time, longest_wait = simulate(8, classes, 600, reachable)
    weights = sum(weight for weight, _ in classes)
    for at, (weight, _) in enumerate(classes):
        assert time[at] / time.total() == pytest.approx(weight / weights, abs=0.04)
        assert longest_wait[at] < 20


@pytest.mark.parametrize("limit", [1, 2, 4])
def test_a_heavy_class_and_a_stream_of_light_jobs_do_not_starve_each_other(limit):
    _, longest_wait = simulate(limit, [(1, 600), (1, 0.5)], 2000)
    assert longest_wait[0] <= MAX_DEBT_S + 1
    assert longest_wait[1] <= (600 if limit == 1 else 0)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 8), st.floats(0.5, 2)), min_size=2, max_size=3))
def test_classes_of_any_size_share_a_host_by_fractions_and_none_starves(sizes):
    allowed = [EffectiveLimit(carried, min(carried, per_group), carried) for carried, per_group, _ in sizes]
    time, longest_wait = simulate(4, [(1, job_s) for *_, job_s in sizes], 300, allowed=allowed, groups=12)
    of_host = [time[at] / limit.carried for at, limit in enumerate(allowed)]
    assert min(of_host) / sum(of_host) > 0.5 / len(sizes)
    assert max(longest_wait.values()) < 20


def test_room_in_a_shared_browser_is_kept_for_a_class_that_needs_all_of_it():
    _, longest_wait = simulate(8, [(1, 1), (1, 0.7)], 300, allowed=[EffectiveLimit(2, 1, 8), build_provisional(8)])
    assert len(longest_wait) == 2
    assert max(longest_wait.values()) < 20


def test_a_class_that_a_site_holds_back_takes_only_its_measured_part_of_the_host():
    time, _ = simulate(4, [(1, 1), (1, 1)], 100, allowed=[EffectiveLimit(3, 3, 12), build_provisional(4)], groups=2)
    assert (time[0], time[1]) == pytest.approx((300, 300), rel=0.02)


@given(st.lists(st.tuples(POOLS, st.booleans()), max_size=6), st.lists(st.tuples(POOLS, st.booleans()), max_size=6))
def test_a_class_is_placed_exactly_when_a_group_of_its_pool_and_sandbox_has_room(wanted, offered):
    waiting = [waiting_class(at, pool, needs_sandbox=needs) for at, (pool, needs) in enumerate(wanted)]
    shares = FairShares(dict.fromkeys(range(len(wanted)), 0), {}, 0)
    placed = dict(
        rank(
            waiting,
            [AvailableGroup(at, RELEASE, *group) for at, group in enumerate(offered)],
            [],
            shares,
            4,
            claiming_group_id=0,
        )
    )
    for at, (pool, needs) in enumerate(wanted):
        allowed = {(pool, True), (pool, needs)}
        assert (offered[placed[at]] in allowed) if at in placed else not allowed & set(offered)
