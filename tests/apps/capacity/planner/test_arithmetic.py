import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.capacity.planner import arithmetic, demand, host_sharing, plans
from apps.capacity.planner.arithmetic import ExistingHost, PlanInputs
from apps.capacity.planner.demand import ClassWorkload, JobCounts, RouteLimits
from apps.capacity.planner.host_sharing import ClassLoad, HostCapacity

RATES = st.floats(0.0001, 1_000_000)
MEMBERS = st.lists(st.builds(ExistingHost, st.integers(1, 500), st.sampled_from("abc")), max_size=8)


def plan(**typed):
    return plans.build_plan(plans.PlanRequest.model_validate({"per_host_rate": 220, "peak_rate": 440} | typed))


@pytest.mark.parametrize(
    ("hosts", "left", "ratio", "verdict", "expected"),
    [
        (2, 220, 0.5, "short", "short of the peak"),
        (3, 440, 1, "no reserve", "no reserve over the peak"),
        (4, 660, 1.5, "reserve", "1.5 times the peak"),
    ],
)
def test_losing_one_host(hosts, left, ratio, verdict, expected):
    result = plan(hosts=hosts, lose_hosts=1)
    assert (result.nominal_rate, result.surviving_rate, result.headroom_ratio, result.verdict) == (
        hosts * 220,
        left,
        ratio,
        verdict,
    )
    assert (result.hosts_for_peak, result.hosts_needed) == (2, 3)
    assert expected in result.summary
    assert "estimate" in result.estimate


def test_binary_fractions_cost_no_host():
    result = plan(per_host_rate=0.7, peak_rate=2.1, lose_hosts=0)
    assert (result.hosts, result.headroom_ratio, result.verdict) == (3, 1, "no reserve")


def test_slots_memory_and_lead_time():
    memory = {"slot_memory_mb": 100, "shared_memory_mb": 500}
    result = plan(peak_rate=200, mean_s=0.15, hosts=1, lose_hosts=0, stages_s=[60, 90, 30, 30], **memory)
    assert (result.busy_slots, result.memory_mb, result.lead_time_s) == (30, 3500, 210)
    result = plan(peak_rate=200, mean_s=0.15, hosts=3, stages_s=[60, 90], provisioning_s=40, **memory)
    assert (result.memory_per_host_mb, result.memory_mb, result.lead_time_s) == (2000, 4000, 190)


def test_the_slow_case_is_each_stages_own():
    assert arithmetic.get_slowest_stages([{"join": 9, "browser": 1}, {}, {"join": 2, "browser": 5}]) == {
        "join": 9,
        "browser": 5,
    }


def test_the_largest_domain_is_the_one_that_carries_most():
    members = [ExistingHost(10, "a"), ExistingHost(10, "a"), ExistingHost(50, "b")]
    result = arithmetic.compute_plan(PlanInputs(20, 10, 1, 3, members))
    assert (result.surviving_rate, result.largest_domain.name, result.largest_domain.surviving_rate) == (20, "b", 20)
    typed = plan(hosts=4, hosts_per_domain=3).largest_domain
    assert (typed.surviving_rate, typed.verdict) == (220, "short")


@pytest.mark.parametrize(
    ("typed", "first", "rate"),
    [
        ({"route_max_jobs": 50}, "route", 100),
        ({"route_max_starts_per_minute": 600}, "route", 10),
        ({"identities": 20}, "identities", 40),
        ({"class_ceiling": 8}, "class", 16),
        ({"database_connections": 29, "connections_per_host": 10}, "database", 220),
        ({"max_hosts": 2}, "max_hosts", 220),
    ],
)
def test_the_lowest_ceiling_comes_first_and_caps_what_survives(typed, first, rate):
    result = plan(**{"hosts": 4, "mean_s": 0.5, "identities": 5000, "max_hosts": 90} | typed)
    assert (result.first_ceiling, result.surviving_rate, result.nominal_rate, result.verdict) == (
        first,
        rate,
        880,
        "short",
    )
    assert "More hosts do not help" in result.summary


@given(RATES, RATES, st.integers(0, 1000), MEMBERS)
def test_the_hosts_needed_are_enough_and_one_fewer_is_not(peak, rate, lost, members):
    figures = PlanInputs(peak, rate, lost, members=members)
    enough = arithmetic.compute_plan(figures)
    assert enough.verdict != "short"
    assert arithmetic.compute_fleet_rate(figures, enough.hosts_needed - 1, lost) < arithmetic.round_off(peak)


@given(MEMBERS, st.integers(0, 8))
def test_no_loss_is_worse_than_the_one_planned_for(members, lost):
    result = arithmetic.compute_plan(PlanInputs(100, 10, lost, len(members), members))
    assert result.surviving_rate <= sum(member.rate for member in members[lost:]) <= result.nominal_rate


def test_classes_share_hosts_by_fractions():
    light, heavy = HostCapacity(20, 20), HostCapacity(4, 4)
    assert host_sharing.compute_spare_capacity({"a": light, "b": light}, [ClassLoad(2, {"a": heavy, "b": heavy})]) == 30
    assert host_sharing.compute_spare_capacity({"a": light}, [ClassLoad(5, {"a": heavy, "own": heavy})]) == 15
    assert host_sharing.count_hosts_needed([(10, light), (2, heavy)]) == 1
    assert host_sharing.count_hosts_needed([(11, light), (2, heavy)]) == 2
    assert host_sharing.count_hosts_needed([(5, HostCapacity(2, 20))]) == 3


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 30)), min_size=1, max_size=5))
def test_the_hosts_asked_for_have_room_for_every_class(classes):
    count = host_sharing.count_hosts_needed((amount, HostCapacity(limit, limit)) for amount, limit in classes)

    def fits(hosts):
        own, *rivals = (
            ClassLoad(amount, dict.fromkeys(range(hosts), HostCapacity(limit, limit))) for amount, limit in classes
        )
        return host_sharing.compute_spare_capacity(own.capacities, rivals) >= own.amount - 1e-6

    assert fits(count)
    assert not fits(count - 1)


WORK = ClassWorkload(mean_s=2, clear_s=100, route=RouteLimits("r"), traffic={None: JobCounts(rate=5, queued=500)})


@pytest.mark.parametrize(
    ("changes", "slots", "held_by"),
    [
        ({}, 22, None),
        ({"peak_rate": 50}, 120, None),
        ({"is_paused": True, "peak_rate": 50}, 0, "pause"),
        ({"ceiling": 3}, 3, "ceiling"),
        ({"route": RouteLimits("r", max_jobs=4)}, 4, "route"),
        ({"route": RouteLimits("r", starts_per_s=1)}, 2, "route"),
        ({"traffic": {1: JobCounts(5, 9000), 2: JobCounts(5, 9000)}}, 2, "identity"),
        ({"traffic": {}, "peak_rate": 50, "identity_slots": 7}, 7, "identity"),
        ({"traffic": {None: JobCounts(running=9)}, "mean_s": 3000}, 9, None),
    ],
)
def test_what_a_class_can_use(changes, slots, held_by):
    assert demand.compute_slot_demands([replace(WORK, **changes)], 0.2) == [(pytest.approx(slots), held_by)]


@given(
    st.lists(st.tuples(st.floats(0, 1000), st.integers(0, 10_000)), max_size=5), st.integers(1, 50), st.floats(0, 10)
)
def test_classes_on_one_route_never_want_more_than_it_allows(classes, most, reserve):
    route = RouteLimits("r", most, math.inf)
    works = [replace(WORK, route=route, traffic={None: JobCounts(*counts)}) for counts in classes]
    assert sum(wanted.slots for wanted in demand.compute_slot_demands(works, reserve)) <= most + 1e-9


def test_an_observed_figure_has_two_digits():
    figures = (0, 0.003333, 0.1, 0.6667, 1.04, 9.96, 1234.5)
    assert list(map(arithmetic.format_roughly, figures)) == ["0", "under 0.1", "0.1", "0.67", "1", "10", "1,234"]
