"""The desired number of hosts, and whether one may be removed."""

from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from apps.capacity.limits import services as limit_services
from apps.capacity.planner import recent_activity
from apps.identities.models import Identity
from apps.jobs import controls
from apps.jobs.controls import Control
from apps.jobs.models import Attempt, Job
from apps.jobs.scheduling.claims import claim_job
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from apps.policies.models import ClassRelease, Release, Route, WorkloadClass
from tests.apps.capacity.planner.test_plans_and_peaks import schedule
from tests.support.factories.evidence import approved
from tests.support.factories.records import Api, add_class, add_group, add_host, finish, submit


@pytest.fixture
def api(admin):
    return Api(admin)


@pytest.fixture
def default(admin):
    return WorkloadClass.objects.get(name="default")


def advice(api, query=""):
    answer = api.call("GET", f"capacity/autoscale?{query}")
    assert answer.status_code == 200, answer.text
    return answer.json()


def removal(api, name="one"):
    result = api.call("GET", f"capacity/hosts/{name}/removal").json()
    assert result["safe"] == (not result["obstacles"])
    return [obstacle["code"] for obstacle in result["obstacles"]]


def copy(job, times):
    fields = Job.objects.filter(pk=job.pk).values().get()
    del fields["id"]
    Job.objects.bulk_create(Job(**fields) for _ in range(times))


def busy(host, **job):
    """100 jobs of 30 s in five minutes, of which 99 wait: 12 slots with the reserve, and 9.9 for the backlog."""
    submit(**job)
    finish(claim_job(add_group(host)))
    waiting = submit(**job)
    Attempt.objects.update(started_at=F("finished_at") - timedelta(seconds=30))
    copy(waiting, 98)


def test_an_unmeasured_class_scales_by_its_provisional_limit_and_observed_time(api, host):
    assert (advice(api)["desired_hosts"], advice(api, "min_hosts=0")["desired_hosts"]) == (1, 0)
    busy(host)
    result = advice(api)
    assert (result["desired_hosts"], result["serving_hosts"], result["classes"][0]["slots"]) == (6, 1, 21.9)
    assert advice(api, "reserve=0")["desired_hosts"] == 5
    assert advice(api, "max_hosts=3&region=local")["desired_hosts"] == 3
    assert "connections" in advice(api, "reserve=10")["reasons"][-1]


@pytest.mark.parametrize("cause", ["identity", "route", "starts", "ceiling", "pause"])
def test_no_host_is_asked_for_that_would_not_help(api, admin, host, default, cause):
    Identity.objects.create(name="shop", workload_class=default)
    busy(host, **{"identity": "shop"} if cause == "identity" else {})
    Route.objects.update(**{"route": {"max_jobs": 4}, "starts": {"max_starts_per_minute": 8}}.get(cause, {}))
    if cause == "ceiling":
        limit_services.lower_limits(admin, default, ceiling=4)
    if cause == "pause":
        controls.apply(admin, default, Control.PAUSE)
    result = advice(api)
    assert (result["desired_hosts"], result["classes"][0]["held_by"]) == (1, "route" if cause == "starts" else cause)


def test_trial_jobs_and_those_for_later_do_not_count(api, host, default):
    copy(trials.submit_startup_job(host, default), 50)
    copy(submit(not_before=(timezone.now() + timedelta(hours=1)).isoformat()), 50)
    assert advice(api, "min_hosts=0")["desired_hosts"] == 0


def test_a_region_whose_hosts_have_gone_asks_for_them_again(api, admin, host):
    busy(host)
    controls.apply(admin, host, Control.RETIRE)
    result = advice(api, "min_hosts=0")
    assert (result["desired_hosts"], result["serving_hosts"]) == (6, 0)


def test_a_class_with_hosts_of_its_own_is_counted_apart(api, host):
    add_class("payments", isolation="host")
    add_host("own", dedicated_to="payments")
    copy(submit("payments"), 149)
    result = advice(api)
    assert (result["desired_hosts"], result["serving_hosts"], result["dedicated_hosts"]) == (1, 1, {"payments": 2})


def test_a_peak_counts_once_it_is_within_its_lead_time(api, host, default):
    mean_s = approved(default, host, limit=6, rate=12).measurement.evidence.recommendation.mean_s
    schedule(api, "default", 18 / mean_s, in_s=3600)
    assert advice(api)["desired_hosts"] == 1
    schedule(api, "default", 18 / mean_s, in_s=3600, provisioning_s=3600)
    assert advice(api)["desired_hosts"] == 4


def test_the_number_of_queries_and_rows_is_bounded(api, host, monkeypatch, django_assert_max_num_queries):
    monkeypatch.setattr(recent_activity, "MAX_QUEUED_COUNTED", 20)
    busy(host)
    for number in range(5):
        add_class(f"class-{number}")
        add_host(f"host-{number}")
        submit(f"class-{number}")
    with django_assert_max_num_queries(20):
        assert "at least 20 queued" in " ".join(advice(api)["reasons"])


def test_bad_parameters_are_refused_by_name(api):
    for query in ("reserve=nan", "reserve=-1", "reserve=1e308", "max_hosts=2&min_hosts=3", "region=moon", "most=1"):
        answer = api.call("GET", f"capacity/autoscale?{query}")
        assert (answer.status_code, answer.json()["field"]) == (400, query.partition("=")[0])
    assert api.call("GET", "capacity/hosts/no%00ne/removal").status_code == 404


def test_the_obstacles_to_removing_a_host(api, admin, host, default):
    assert removal(api) == ["last_host"]
    add_host("two")
    assert removal(api) == []

    submit()
    running = claim_job(add_group(host))
    assert (removal(api), removal(api, "two")) == (["running_jobs"], [])
    finish(running)

    release = Release.objects.create(name="next", version="157", digest="next", state="canary")
    ClassRelease.objects.create(
        workload_class=default, region=host.region, release=release, state="canary", canary_hosts=[host.pk]
    )
    reservations.reserve(admin, host, release, "a comparison", 60)
    assert (removal(api), removal(api, "two")) == (["canary", "reserved"], ["last_host"])


def test_a_host_stays_while_demand_needs_it(api, admin, host, default):
    add_host("two")
    busy(host)
    assert removal(api) == ["demand"]
    controls.apply(admin, default, Control.PAUSE)
    assert removal(api) == []


def test_a_host_stays_for_a_near_peak(api, host, default):
    approved(default, host, limit=6, rate=12)
    add_host("two")
    schedule(api, "default", 20, in_s=86_400)
    schedule(api, "default", 12, in_s=600)
    assert removal(api) == []
    schedule(api, "default", 20, in_s=1800)
    assert removal(api) == ["peak"]
