"""Fair sharing of a host, group planning and the retry rules, without a database."""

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

from apps.core.failures import ErrorKind, Failure
from apps.core.units import MB
from apps.fleet import group_planning
from apps.fleet.group_planning import ClassDemand, GroupKind, GroupLoad, GroupPhase, count_groups_needed
from apps.fleet.limits import EffectiveLimit, build_provisional, provisional_limit
from apps.jobs.lifecycle import retries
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
STARTING, SERVING, RETIRING, PAUSED, LEAVING = GroupPhase
POOLS = st.sampled_from(["", *"abcdefghij"])


@pytest.mark.parametrize(
    ("cpus", "available_mb", "limit"), [(2, 24_000, 4), (16, 64_000, 32), (16, 2048, 6), (0.25, 8000, 1), (4, 100, 1)]
)
def test_the_provisional_limit_is_two_per_core_and_fewer_where_memory_is_short(cpus, available_mb, limit):
    assert provisional_limit(cpus, available_mb * MB) == limit


def contender(class_id, pool="a", *, weight=1, waited_s=0, needs_sandbox=False, allowed=None):
    since = NOON - timedelta(seconds=waited_s)
    return WaitingClass(class_id, pool, needs_sandbox, weight, since, {RELEASE: allowed or build_provisional(8)})


def simulate(limit, classes, seconds, reachable=None, allowed=None, groups=1):
    """Simulate classes, as (weight, seconds per job), that always have work. Return slot times and longest waits."""
    allowed = allowed or [build_provisional(limit)] * len(classes)
    contenders = [contender(at, weight=weight, allowed=allowed[at]) for at, (weight, _) in enumerate(classes)]
    openings = [AvailableGroup(at, RELEASE, "a", True) for at in range(groups)]
    shares, now, running, order = FairShares.from_json({}), 0, [], itertools.count()
    time, last_start, longest_wait = Counter(), Counter(), Counter()
    while now < seconds:
        while len(running) < (reachable or math.inf):
            taken = [slot for _, _, slot in running]
            shares = FairShares.from_json(json.loads(json.dumps(shares.to_json())))
            shares = shares.advance_to(now, contenders, count_slots_by_class(taken, limit))
            if not (ranked := rank(contenders, openings, taken, shares, limit, 0)):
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


def plan(waiting, groups, limit, **options):
    """Plan groups for pools whose classes have the provisional limit."""
    needed = {}
    for pool, jobs in waiting.items():
        allowed = build_provisional(limit) if pool else EffectiveLimit(limit, 1, limit)
        running = sum(group.busy for group in groups if pool and group.kind == pool)
        needed[GroupKind(RELEASE, pool)] = count_groups_needed([ClassDemand(jobs + running, allowed)])
    loads = [replace(group, kind=GroupKind(RELEASE, group.kind)) for group in groups]
    decided = group_planning.plan_groups(needed, loads, group_planning.get_max_groups(limit), **options)
    return group_planning.GroupPlan([kind.pool for kind in decided.open], decided.drain)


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


def test_groups_are_counted_by_each_class_s_own_part_of_one():
    assert count_groups_needed([ClassDemand(99, EffectiveLimit(12, 4, 12))]) == 3
    assert (
        count_groups_needed([ClassDemand(2, EffectiveLimit(12, 4, 12)), ClassDemand(4, EffectiveLimit(16, 8, 16))]) == 1
    )
    assert (
        count_groups_needed([ClassDemand(99, EffectiveLimit(12, 4, 12)), ClassDemand(99, EffectiveLimit(16, 8, 16))])
        == 3
    )


@given(st.lists(st.tuples(POOLS, st.booleans()), max_size=6), st.lists(st.tuples(POOLS, st.booleans()), max_size=6))
def test_a_class_is_placed_exactly_when_a_group_of_its_pool_and_sandbox_has_room(wanted, offered):
    contenders = [contender(at, pool, needs_sandbox=needs) for at, (pool, needs) in enumerate(wanted)]
    shares = FairShares(dict.fromkeys(range(len(wanted)), 0), {}, 0)
    placed = dict(
        rank(
            contenders,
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


def test_an_idle_host_warms_a_group_for_each_pool_and_a_spare():
    assert sorted(plan({"a": 0, "": 0}, [], 4).open) == ["", "a"]
    assert plan({"a": 0}, [GroupLoad(1, "a", SERVING, 0, 9999)], 4) == group_planning.GroupPlan()


def test_a_spare_is_replaced_as_soon_as_a_job_takes_it():
    assert plan({"": 0}, [GroupLoad(1, "", LEAVING, 1, 5)], 4).open == [""]


def test_groups_grow_with_the_queue_up_to_the_limit_and_shrink_when_idle():
    assert plan({"a": 1000}, [GroupLoad(1, "a", SERVING, 8, 5)], 20).open == ["a", "a"]
    idle = [GroupLoad(at, "a", SERVING, 0, group_planning.MIN_IDLE_GROUP_AGE_S) for at in range(3)]
    assert plan({"a": 0}, idle, 20).drain == {0: "idle", 1: "idle"}


def test_a_group_of_a_pool_that_the_host_no_longer_serves_drains():
    assert plan({}, [GroupLoad(1, "a", SERVING, 1, 5)], 4).drain == {1: "unused"}


def test_a_retiring_group_serves_until_its_successor_is_warm():
    old = GroupLoad(1, "a", RETIRING, 3, 4000)
    assert plan({"a": 5}, [old], 4) == group_planning.GroupPlan(open=["a"])
    assert plan({"a": 5}, [old, GroupLoad(2, "a", STARTING, 0, 1)], 4) == group_planning.GroupPlan()
    assert plan({"a": 5}, [old, GroupLoad(2, "a", SERVING, 0, 2)], 4) == group_planning.GroupPlan(drain={1: ""})


def test_a_host_that_is_short_launches_nothing_and_lets_a_retiring_group_go():
    assert plan({"a": 5}, [GroupLoad(1, "a", RETIRING, 0, 9)], 4, may_launch=False) == group_planning.GroupPlan(
        drain={1: ""}
    )


def test_a_paused_group_is_left_alone_and_another_serves():
    assert plan({"a": 0}, [GroupLoad(1, "a", PAUSED, 0, 9999)], 4) == group_planning.GroupPlan(open=["a"])


@given(st.dictionaries(POOLS, st.integers(0, 30)), st.lists(POOLS, max_size=5), st.integers(1, 6))
def test_every_pool_with_work_gets_a_group_and_no_plan_outgrows_the_workers(waiting, existing, limit):
    groups = [GroupLoad(at, pool, SERVING, 0, 0) for at, pool in enumerate(existing)]
    unserved = {pool for pool, jobs in waiting.items() if jobs}
    for turn in range(1, 30):
        unserved -= {group.kind for group in groups}
        # Those that have gone longest without a group have waited longest.
        decided = plan(dict(sorted(waiting.items(), key=lambda item: item[0] not in unserved)), groups, limit)
        assert len(groups) + len(decided.open) <= group_planning.get_max_groups(limit)
        groups = [
            GroupLoad(group.id, group.kind, SERVING, 0, group.age_s + 5)
            for group in groups
            if group.id not in decided.drain
        ]
        groups += [GroupLoad(turn * 100 + at, pool, SERVING, 0, 0) for at, pool in enumerate(decided.open)]
    assert not unserved


@pytest.mark.parametrize(
    ("kind", "permanent", "attempt", "acted", "repeatable", "ends_as"),
    [
        ("infrastructure", False, 1, False, False, None),
        ("network", False, 2, False, False, None),
        ("network", False, 3, False, False, "cause"),
        ("network", True, 1, False, False, "cause"),
        ("application", False, 1, True, False, "cause"),
        ("timeout", False, 1, True, True, "cause"),
        ("infrastructure", False, 1, True, True, None),
        ("infrastructure", False, 1, True, False, "outcome_unknown"),
        ("infrastructure", False, 3, True, False, "outcome_unknown"),
        ("network", False, 1, True, False, "outcome_unknown"),
    ],
)
def test_retry_rules(kind, permanent, attempt, acted, repeatable, ends_as):
    failure = Failure(ErrorKind(kind), "cause", "It failed.", permanent=permanent)
    rules = retries.RetryRules(3, ["infrastructure", "network"], repeatable)
    final = retries.get_final_failure(failure, attempt=attempt, may_have_acted=acted, rules=rules)
    assert (final and final.code) == ends_as


@given(st.floats(0.1, 60), st.integers(1, 100))
def test_back_off_is_bounded(first_s, attempt):
    assert first_s / 2 <= retries.get_backoff_s(first_s, attempt) <= retries.MAX_BACKOFF_S
