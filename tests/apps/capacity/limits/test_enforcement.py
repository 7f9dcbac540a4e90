"""Claims, forecasts and groups under approved and lowered limits."""

from datetime import timedelta
from functools import partial

import pytest
from django.db.models import F

from apps.capacity.limits import services as limit_services
from apps.capacity.limits import staleness
from apps.core import errors
from apps.fleet import hosts, limits_in_force
from apps.fleet.models import Limit
from apps.jobs.models import Attempt, Lease
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import Region, Route
from apps.runner.agent import group_demand
from tests.apps.capacity.support import default_class, in_force, logged, queue_jobs
from tests.support.factories.evidence import approved
from tests.support.factories.records import (
    add_class,
    add_group,
    add_host,
    add_user,
    claim_all,
    finish,
    submit,
    waits_for,
)
from tests.support.racing import race


def test_an_approved_limit_holds_for_each_group_and_for_the_host(host):
    approved(default_class(), host, limit=7, per_group=3)
    jobs = queue_jobs(9)
    assert [len(claim_all(add_group(host))) for _ in range(4)] == [3, 3, 1, 0]
    assert waits_for(jobs[-1]) == "slot"


def test_a_class_with_a_browser_for_each_job_keeps_its_limit_too(host):
    approved(add_class("alone", isolation="instance"), host, limit=6, per_group=1)
    queue_jobs(8, "alone")
    assert [len(claim_all(add_group(host, ""))) for _ in range(7)] == [1] * 6 + [0]


@pytest.mark.parametrize(("heavy_jobs", "light_jobs"), [(0, 8), (1, 4), (2, 0)])
def test_classes_share_a_host_by_fractions_of_their_own_limits(host, heavy_jobs, light_jobs):
    approved(add_class("heavy"), host, limit=2)
    approved(add_class("light"), host, limit=8)
    group = add_group(host)
    queue_jobs(heavy_jobs, "heavy")
    assert len(claim_all(group)) == heavy_jobs
    queue_jobs(9, "light")
    assert len(claim_all(group) + claim_all(add_group(host))) == light_jobs


def test_a_large_job_has_room_kept_for_it_among_small_ones(host):
    approved(add_class("heavy"), host, limit=2)
    approved(add_class("light"), host, limit=8)
    group = add_group(host)
    queue_jobs(16, "light")
    running, heavy = claim_all(group), submit("heavy")
    for claimed in running[:3]:
        finish(claimed)
        assert claim_job(group) is None
    finish(running[3])
    assert [claimed.lease.job for claimed in claim_all(group)] == [heavy]


@pytest.mark.django_db(transaction=True)
def test_a_ceiling_holds_across_hosts_that_race(host):
    approved(default_class(), host, limit=3, bottleneck="site")
    racers = [add_group(member) for member in (host, *(add_host(f"other-{at}") for at in range(5)))]
    jobs = queue_jobs(16)
    for _ in range(4):
        claims = [claimed for taken in race(*(partial(claim_all, racer) for racer in racers)) for claimed in taken]
        assert len(claims) == Lease.objects.filter(ended_at=None).count() == 3
        assert waits_for(jobs[-1]) == "ceiling"
        for claimed in claims:
            finish(claimed)


def test_a_ceiling_does_not_make_a_job_look_expensive(host):
    request = approved(add_class("gentle"), host, limit=2, bottleneck="site")
    assert request.limit.carried >= 8
    queue_jobs(3, "gentle")
    assert len(claim_all(add_group(host))) == 2
    queue_jobs(4)
    assert len(claim_all(add_group(host))) == 3


@pytest.mark.parametrize(("limit", "provisional", "started"), [(3, 6, 3), (8, 6, 6), (8, 2, 2)])
def test_an_unmeasured_shape_runs_at_the_lower_of_the_limit_and_its_own(host, limit, provisional, started):
    approved(default_class(), host, limit=limit)
    other = add_host("other", limit=provisional)
    queue_jobs(9)
    assert (len(claim_all(add_group(other))), in_force(other).basis) == (started, "provisional")


def test_a_stale_limit_stays_in_force(host):
    approved(default_class(), host, limit=7)
    Route.objects.update(max_jobs=100)
    staleness.update_staleness()
    queue_jobs(9)
    assert (len(claim_all(add_group(host))), in_force(host).basis) == (7, "stale")


@pytest.mark.parametrize("is_approved", [True, False])
def test_lowering_stops_no_job_and_holds_from_the_next_claim(admin, host, is_approved):
    if is_approved:
        approved(default_class(), host, limit=4)
    group = add_group(host)
    queue_jobs(8)
    running = claim_all(group)
    limit_services.lower_limits(add_user("on-call", "operator"), default_class(), per_host=2, reason="The site is slow")
    starts = []
    for claimed in running:
        assert finish(claimed).state == "succeeded"
        starts.append(len(claim_all(group)))
    assert starts == [0, 0, 1, 1]
    [event] = logged("class.limit_lowered")
    assert (event["changes"]["per_host"], event["reason"]) == ({"from": 4, "to": 2}, "The site is slow")


def test_a_lowered_class_leaves_the_rest_of_the_host_to_others(admin, host):
    limit_services.lower_limits(admin, add_class("slowed"), per_host=1)
    queue_jobs(4, "slowed")
    assert len(claim_all(add_group(host))) == 1
    queue_jobs(4)
    assert need(host)[0] == {"context": (2, 4)}
    assert len(claim_all(add_group(host))) == 3


def test_a_ceiling_can_be_set_without_a_measurement_and_only_approval_lifts_it(admin, host):
    other = add_host("other")
    limit_services.lower_limits(admin, default_class(), ceiling=5)
    queue_jobs(9)
    assert [len(claim_all(add_group(member))) for member in (host, other)] == [4, 1]
    with pytest.raises(errors.Conflict, match="takes a measurement"):
        limit_services.lower_limits(admin, default_class(), ceiling=6)
    approved(default_class(), host, limit=4)
    assert len(claim_all(add_group(other))) == 3


def test_lowering_one_figure_does_not_pull_a_region_down_to_a_smaller_one(admin, host):
    Route.objects.create(name="far", region=Region.objects.create(name="far"))
    large, both = add_host("large", limit=32, region="far"), add_class("both", routes=("default", "far"))
    limit_services.lower_limits(admin, both, per_group=2)
    assert [(limit.per_host, limit.per_group) for limit in (in_force(host, both), in_force(large, both))] == [
        (4, 2),
        (32, 2),
    ]


@pytest.mark.parametrize("figures", [{}, {"per_host": 0}, {"per_group": -1}, {"ceiling": 2**40}])
def test_lowering_refuses_what_is_no_limit(admin, host, figures):
    with pytest.raises(errors.Invalid):
        limit_services.lower_limits(admin, default_class(), **figures)
    assert not Limit.objects.exists()


def test_a_submitter_cannot_lower(host):
    with pytest.raises(errors.Forbidden):
        limit_services.lower_limits(add_user("app", submits_to=["default"]), default_class(), per_host=1)


def accepted_within(seconds):
    for count in range(100):
        try:
            submit(start_within_s=seconds)
        except errors.CannotStartInTime:
            return count
    return None


@pytest.mark.parametrize(("bottleneck", "slots"), [("cpu", 6), ("site", 3)])
@pytest.mark.parametrize("is_busy", [False, True])
def test_the_forecast_counts_the_slots_that_the_limit_gives(host, bottleneck, slots, is_busy):
    approved(default_class(), host, limit=3, bottleneck=bottleneck)
    groups = [add_group(host), add_group(add_host("other"))]
    for _ in range(6):
        submit()
        finish(claim_job(groups[0]))
    if is_busy:
        queue_jobs(slots)
        assert sum(len(claim_all(group)) for group in groups) == slots
    # Include the running jobs, or the mean would depend on this machine's speed.
    Attempt.objects.update(finished_at=F("started_at") + timedelta(seconds=2))
    # 90% of five seconds drains 2.25 jobs a slot, and the last to be accepted waits for those.
    assert accepted_within(5) == (0 if is_busy else slots) + int(2.25 * slots) + 1


def need(host):
    found = group_demand.calculate(host, hosts.get_eligible_classes(host), limits_in_force.load(host.region_id), None)
    return {kind.pool: (count, found.limits[kind]) for kind, count in found.groups.items()}, found.max_groups


def test_a_host_opens_the_groups_that_the_limits_call_for(admin, host):
    approved(default_class(), host, limit=12, per_group=2)
    approved(add_class("alone", isolation="instance"), host, limit=10, per_group=1)
    queue_jobs(13)
    queue_jobs(3, "alone")
    assert need(host) == ({"context": (6, 2), "": (3, 1)}, 14)
    limit_services.lower_limits(admin, default_class(), ceiling=3)
    assert need(host)[0]["context"] == (2, 2)
