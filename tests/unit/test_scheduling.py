from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.browser.order import MB
from apps.browser.outcome import ErrorKind, Failure
from apps.fleet import planning
from apps.fleet.limits import provisional_limit
from apps.fleet.planning import GroupLoad, plan
from apps.jobs import retries
from apps.jobs.placement import Contender, Opening, rank

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)
POOLS = st.sampled_from(["", *"abcdefghij"])


@pytest.mark.parametrize(
    ("cpus", "available_mb", "limit"), [(2, 24_000, 4), (16, 64_000, 32), (16, 2048, 6), (0.25, 8000, 1), (4, 100, 1)]
)
def test_the_provisional_limit_is_two_per_core_and_fewer_where_memory_is_short(cpus, available_mb, limit):
    assert provisional_limit(cpus, available_mb * MB) == limit


def contender(class_id, pool="a", *, weight=1, waited_s=0, needs_sandbox=False):
    return Contender(class_id, pool, needs_sandbox, weight, NOON - timedelta(seconds=waited_s))


def test_a_slot_goes_to_the_least_running_for_its_weight_then_to_the_longest_wait():
    openings = [Opening(1, "a", True)]
    heavy, light = contender(1, weight=3), contender(2, waited_s=9)
    assert rank([heavy, light], openings, {}, 1)[0] == (2, 1)
    assert rank([heavy, light], openings, {1: 2, 2: 1}, 1)[0] == (1, 1)
    assert rank([heavy, light], openings, {1: 4, 2: 1}, 1)[0] == (2, 1)


@given(st.lists(st.tuples(POOLS, st.booleans()), max_size=6), st.lists(st.tuples(POOLS, st.booleans()), max_size=6))
def test_a_class_is_placed_exactly_when_a_group_of_its_pool_and_sandbox_has_room(wanted, offered):
    contenders = [contender(at, pool, needs_sandbox=needs) for at, (pool, needs) in enumerate(wanted)]
    placed = dict(rank(contenders, [Opening(at, *group) for at, group in enumerate(offered)], {}, asking=0))
    for at, (pool, needs) in enumerate(wanted):
        allowed = {(pool, True), (pool, needs)}
        assert (offered[placed[at]] in allowed) if at in placed else not allowed & set(offered)


def test_an_idle_host_warms_a_group_for_each_pool_and_a_spare():
    assert sorted(plan({"a": 0, "": 0}, [], 4).open) == ["", "a"]
    assert plan({"a": 0}, [GroupLoad(1, "a", True, 0, 9999)], 4) == planning.Plan()


def test_a_spare_is_replaced_as_soon_as_a_job_takes_it():
    assert plan({"": 0}, [GroupLoad(1, "", False, 1, 5)], 4).open == [""]


def test_groups_grow_with_the_queue_up_to_the_limit_and_shrink_when_idle():
    assert plan({"a": 1000}, [GroupLoad(1, "a", True, 8, 5)], 20).open == ["a", "a"]
    idle = [GroupLoad(at, "a", True, 0, planning.SURPLUS_AGE_S) for at in range(3)]
    assert plan({"a": 0}, idle, 20).drain == {0: "idle", 1: "idle"}


def test_a_group_of_a_pool_that_the_host_no_longer_serves_drains():
    assert plan({}, [GroupLoad(1, "a", True, 1, 5)], 4).drain == {1: "unused"}


@given(st.dictionaries(POOLS, st.integers(0, 30)), st.lists(POOLS, max_size=5), st.integers(1, 6))
def test_every_pool_with_work_gets_a_group_and_no_plan_outgrows_the_workers(waiting, existing, limit):
    groups = [GroupLoad(at, pool, True, 0, 0) for at, pool in enumerate(existing)]
    unserved = {pool for pool, jobs in waiting.items() if jobs}
    for turn in range(1, 30):
        unserved -= {group.pool for group in groups}
        # Those that have gone longest without a group have waited longest.
        decided = plan(dict(sorted(waiting.items(), key=lambda it: it[0] not in unserved)), groups, limit)
        assert len(groups) + len(decided.open) <= planning.most_groups(limit)
        groups = [GroupLoad(it.id, it.pool, True, 0, it.age_s + 5) for it in groups if it.id not in decided.drain]
        groups += [GroupLoad(turn * 100 + at, pool, True, 0, 0) for at, pool in enumerate(decided.open)]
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
    rules = retries.Rules(3, ["infrastructure", "network"], repeatable)
    final = retries.final_failure(failure, attempt=attempt, may_have_acted=acted, rules=rules)
    assert (final and final.code) == ends_as


@given(st.floats(0.1, 60), st.integers(1, 100))
def test_back_off_is_bounded(first_s, attempt):
    assert first_s / 2 <= retries.backoff_s(first_s, attempt) <= retries.LONGEST_BACKOFF_S
