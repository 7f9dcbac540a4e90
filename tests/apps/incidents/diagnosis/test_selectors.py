"""Diagnosing backlogs that are staged as database rows. The end-to-end tests stage them with browsers."""

import pytest

from apps.egress.traffic import Traffic
from apps.fleet.models import Host
from apps.identities.models import Identity
from apps.incidents import services as incident_services
from apps.incidents.diagnosis import selectors as diagnosis_selectors
from apps.jobs import controls
from apps.policies.models import Route, WorkloadClass
from tests.apps.capacity.support import default_class, queue_jobs
from tests.apps.incidents.support import SHORT, TIMEOUT, go_silent, move_time_back, report_resources
from tests.support.entries import save_entry
from tests.support.factories.records import add_class, add_group, claim_all, finish, submit

LOADING = {"navigation": 9900, "work": 0}


def why():
    move_time_back(10)
    return diagnosis_selectors.get_diagnosis(default_class())


def with_identities(count, jobs_each):
    names = [
        Identity.objects.create(name=f"shop-{number}", workload_class=default_class()).name for number in range(count)
    ]
    for name in names * jobs_each:
        submit(identity=name)


@pytest.mark.parametrize(
    ("outcome", "cpu_busy", "has_proxy", "cause"),
    [
        ({}, 0.2, False, "slots"),
        ({}, 0.97, False, "cpu"),
        ({"traffic": Traffic(connected=1, connect_ms=9000, waited_ms=9500)}, 0.2, False, "site"),
        ({"traffic": Traffic(connected=1, connect_ms=9000, waited_ms=9500)}, 0.2, True, "route"),
        ({"traffic": Traffic(connected=1), "timings_ms": LOADING, "failure": TIMEOUT}, 0.2, False, "site"),
        ({"traffic": Traffic(), "timings_ms": LOADING, "failure": TIMEOUT}, 0.2, True, "route"),
        ({"timings_ms": {"close": 9000}}, 0.2, False, "cleanup"),
        ({"timings_ms": {"context": 9000}}, 0.2, False, "launch"),
    ],
)
def test_a_wait_for_a_slot_is_for_what_its_holders_wait_for(admin, host, outcome, cpu_busy, has_proxy, cause):
    if has_proxy:
        save_entry("routes", admin, {"name": "default", "proxy": "http://proxy.example:3128"})
    WorkloadClass.objects.update(attempts=1)
    Host.objects.update(cpu_busy=cpu_busy)
    queue_jobs(10)
    running = claim_all(group := add_group(host))
    move_time_back(10)
    for claimed in running:
        finish(claimed, **outcome)
    claim_all(group)
    assert why().cause == cause


def test_an_identity_is_the_cause_also_between_two_of_its_jobs(host):
    with_identities(1, 5)
    [running] = claim_all(add_group(host))
    move_time_back(600)
    assert why().headline == "100% of the wait is for identity shop-0; more hosts would not help."
    finish(running)
    assert diagnosis_selectors.get_diagnosis(default_class()).cause == "identity"


def test_identities_that_outnumber_the_slots_are_not_the_cause(host):
    with_identities(16, 3)
    claim_all(add_group(host))
    result = why()
    assert (result.cause, result.more_hosts_help) == ("slots", True)


@pytest.mark.parametrize("ceiling", [{"max_jobs": 1}, {"max_starts_per_minute": 2}])
def test_a_routes_ceiling(host, ceiling):
    Route.objects.update(**ceiling)
    queue_jobs(4)
    claim_all(add_group(host))
    assert why().headline == "100% of the wait is for route default; more hosts would not help."


def test_another_class(host):
    queue_jobs(4, add_class("bulk").name)
    claim_all(add_group(host))
    submit()
    assert why().headline == "100% of the wait is for slots that the class bulk holds; more hosts would help."


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        (lambda admin, host: None, "launch"),
        (lambda admin, host: report_resources(host, SHORT), "memory"),
        (lambda admin, host: (add_group(host), report_resources(host, 0.15)), "memory"),
        (lambda admin, host: go_silent(host), "hosts"),
        (lambda admin, host: host.releases.clear(), "hosts"),
        (lambda admin, host: controls.apply(admin, host, controls.Control.PAUSE), "pause"),
        (lambda admin, host: controls.apply(admin, default_class(), controls.Control.PAUSE), "pause"),
        (lambda admin, host: incident_services.declare(admin, host, "Smoke."), "incident"),
    ],
)
def test_what_keeps_jobs_from_starting(admin, host, stage, cause):
    queue_jobs(2)
    stage(admin, host)
    assert why().cause == cause
