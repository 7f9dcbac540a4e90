"""Which groups a host opens and drains."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from apps.fleet import group_planning
from apps.fleet.group_planning import ClassJobs, GroupKind, GroupLoad, GroupPhase, count_groups_needed
from apps.fleet.limits import EffectiveLimit, build_provisional

RELEASE = 1
STARTING, SERVING, RETIRING, PAUSED, LEAVING = GroupPhase
POOLS = st.sampled_from(["", *"abcdefghij"])


def plan(waiting, groups, limit, **options):
    """Plan groups for pools whose classes have the provisional limit."""
    needed = {}
    for pool, jobs in waiting.items():
        allowed = build_provisional(limit) if pool else EffectiveLimit(limit, 1, limit)
        running = sum(group.busy for group in groups if pool and group.kind == pool)
        needed[GroupKind(RELEASE, pool)] = count_groups_needed([ClassJobs(jobs + running, allowed)])
    loads = [replace(group, kind=GroupKind(RELEASE, group.kind)) for group in groups]
    decided = group_planning.plan_groups(needed, loads, group_planning.get_max_groups(limit), **options)
    return group_planning.GroupPlan([kind.pool for kind in decided.open], decided.drain)


def test_groups_are_counted_by_each_class_s_own_part_of_one():
    assert count_groups_needed([ClassJobs(99, EffectiveLimit(12, 4, 12))]) == 3
    assert count_groups_needed([ClassJobs(2, EffectiveLimit(12, 4, 12)), ClassJobs(4, EffectiveLimit(16, 8, 16))]) == 1
    assert (
        count_groups_needed([ClassJobs(99, EffectiveLimit(12, 4, 12)), ClassJobs(99, EffectiveLimit(16, 8, 16))]) == 3
    )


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
