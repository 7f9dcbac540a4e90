"""Counters, the history of readings, and /metrics."""

import itertools
import subprocess
import sys
from datetime import timedelta

import pytest
from django.db import transaction
from django.db.models import F
from django.db.models.functions import Now
from django.test import Client
from prometheus_client.parser import text_string_to_metric_families

from apps.core.db import clock
from apps.core.errors import AdmissionPaused, QueueFull
from apps.core.failures import ErrorKind, Failure
from apps.core.units import MB
from apps.egress.traffic import Traffic
from apps.fleet import groups
from apps.fleet.models import Group, Host
from apps.identities.models import Identity
from apps.incidents import monitor, periods
from apps.incidents.metrics import counters as metric_counters
from apps.incidents.metrics import history
from apps.incidents.metrics.aggregates import Aggregate
from apps.incidents.models import Reading, Total, Watch
from apps.jobs.admission import refusal_counts
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job
from apps.jobs.scheduling import claims
from apps.jobs.trials import services as trials
from apps.policies.models import WorkloadClass
from tests.apps.capacity.support import default_class, queue_jobs
from tests.apps.incidents.support import NOT_FOUND, TIMEOUT, go_silent, group_on, move_time_back, run_cycles, run_trials
from tests.support.factories.records import Api, add_class, add_group, add_host, claim_all, finish, submit
from tests.support.racing import race
from tests.support.system import CHECKOUT

RESET = Failure(ErrorKind.NETWORK, "connection_reset", "The connection was reset.")
TIMINGS = {"context": 100, "navigation": 2000, "work": 300, "close": 40}
REFUSE_ELSEWHERE = """
import django; django.setup()
from contextlib import suppress
from apps.core.errors import QueueFull
from apps.incidents.metrics import counters
from apps.jobs.admission import refusal_counts
for _ in range(50):
    with suppress(QueueFull), refusal_counts.count_refusals("default"):
        raise QueueFull("Full.")
    counters.flush_refusal_counts()
"""


def totals(scope="class", subject="default"):
    rows = Total.objects.filter(scope=scope, subject=subject).exclude(name__startswith="phase_")
    return dict(rows.values_list("name", "value"))


def in_readings(scope="class", subject="default", *, is_summary=False):
    return Aggregate.from_readings(Reading.objects.filter(scope=scope, subject=subject, is_summary=is_summary)).counts


def refuse():
    with pytest.raises(QueueFull), refusal_counts.count_refusals("default"):
        raise QueueFull("Full.")


@pytest.fixture
def worked(admin, host):
    """Cause one of each kind of counted event, and return the group."""
    group = add_group(host)
    Identity.objects.create(name="shop", workload_class=default_class())
    WorkloadClass.objects.update(retry_backoff_s=0, retry_on=["network"])
    submit()
    finish(claims.claim_job(group), failure=RESET, traffic=Traffic(failed=1))
    finish(claims.claim_job(group), timings_ms=TIMINGS, traffic=Traffic(connected=2, denied=1, connect_ms=60))
    for failure, fields in ((NOT_FOUND, {}), (TIMEOUT, {"identity": "shop"})):
        submit(**fields)
        finish(claims.claim_job(group), failure=failure)
    job_transitions.cancel(admin, submit())
    Job.objects.filter(pk=submit().pk).update(start_by=Now())
    job_transitions.expire_overdue()
    WorkloadClass.objects.update(mode="paused")
    with pytest.raises(AdmissionPaused):
        submit()
    WorkloadClass.objects.update(mode="serving")
    groups.drain(worn := add_group(host), "age")
    attempt_finish.close_group(worn)
    return group


def test_each_thing_counts_once(worked):
    run_cycles(periods.SUMMARY)
    attempts = {"attempts:succeeded": 1, "attempts:network": 1, "attempts:application": 1, "attempts:timeout": 1}
    of_class = attempts | {
        "admitted": 5,
        "retries": 1,
        "overruns": 1,
        "refused:admission_paused": 1,
        "completed:succeeded": 1,
        "completed:failed": 2,
        "completed:cancelled": 1,
        "completed:expired": 1,
        "failed:application": 1,
        "failed:timeout": 1,
        "failed:capacity": 1,
    }
    assert totals() == in_readings() == in_readings(is_summary=True) == of_class
    assert totals("host", "one") == attempts | {"launches:succeeded": 2, "replaced:age": 1}
    assert totals("route") == attempts | {"connections:connected": 2, "connections:failed": 1, "connections:denied": 1}
    assert (in_readings("group", worked.pk), totals("group", worked.pk)) == (attempts, {})


def test_trial_jobs_never_count(host):
    trials.submit_startup_job(host, default_class())
    trials.submit_to_host(
        host, trials.build_workload(default_class()), [trials.TrialJobSpec(clock.now(), 60, 30, None)] * 3
    )
    run_cycles()
    assert run_trials(host, failure=TIMEOUT) == 4
    run_cycles()
    assert list(Total.objects.exclude(name__contains="launch")) == []
    assert not Reading.objects.filter(scope="class").exists()


def test_a_turn_that_fails_loses_and_doubles_nothing(host):
    queue_jobs(2)
    refuse()
    with pytest.raises(ConnectionError), refusal_counts.take_counts():
        raise ConnectionError
    metric_counters.flush_refusal_counts()
    with transaction.atomic():
        run_cycles()
        transaction.set_rollback(True)
    run_cycles(2)
    assert totals() == in_readings() == {"admitted": 2, "refused:queue_full": 1}


@pytest.mark.django_db(transaction=True)
def test_refusals_of_several_processes_add_up_while_watchers_race(host):
    def watch_twice_at_once():
        refuse()
        submit()
        move_time_back(periods.to_seconds(1))
        assert race(monitor.run_cycle_if_due, monitor.run_cycle_if_due) == [None, None]

    others = [subprocess.Popen([sys.executable, "-c", REFUSE_ELSEWHERE], cwd=CHECKOUT) for _ in range(2)]
    turns = 0
    while turns < 2 or any(process.poll() is None for process in others):
        watch_twice_at_once()
        turns += 1
    watch_twice_at_once()
    assert [process.returncode for process in others] == [0, 0]
    assert totals() == in_readings() == {"admitted": turns + 1, "refused:queue_full": 100 + turns + 1}
    spans_s = Reading.objects.filter(scope="host", is_summary=False).values_list("span_s", flat=True)
    assert min(spans_s) > periods.to_seconds(1 / 2)


def test_the_history_is_bounded(host):
    Group.objects.filter(pk=add_group(host).pk).update(residual_bytes=200 * MB)
    run_cycles(periods.SUMMARY)

    def kept_after(time):
        Reading.objects.update(at=F("at") - time)
        run_cycles(readings=periods.SUMMARY)
        return set(Reading.objects.filter(at__lt=Now() - time).values_list("scope", "is_summary"))

    assert kept_after(timedelta(minutes=50)) == {
        (scope, is_summary) for scope in ("host", "group") for is_summary in (True, False)
    }
    assert kept_after(timedelta(hours=1)) == {("host", True), ("group", True)}
    assert kept_after(timedelta(days=1)) == {("host", True)}
    assert kept_after(timedelta(days=7)) == set()


def test_browsers_of_one_job_leave_no_readings(host):
    add_class("alone", isolation="instance")
    submit("alone")
    claimed = claims.claim_job(add_group(host, pool=""))
    Group.objects.update(residual_bytes=200 * MB)
    finish(claimed)
    run_cycles()
    assert set(Reading.objects.values_list("scope", flat=True)) == {"class", "host", "route"}


def test_a_long_span_is_drawn_from_few_points_that_lose_no_count(admin):
    now, fields = clock.now(), {"scope": "class", "subject": "default", "span_s": 5, "counts": {"admitted": 1}}
    Reading.objects.bulk_create(Reading(at=now - periods.to_timedelta(index), **fields) for index in range(600))
    points = history.get_readings_between("class", "default", now - periods.to_timedelta(650), now)
    assert (len(points) <= history.MAX_POINTS, sum(point.counts["admitted"] for point in points)) == (True, 600)


def scrape(user, accept="text/plain"):
    response = Api(user).get("/metrics", headers={"Accept": accept})
    assert (response.status_code, response["Content-Type"].split(";")[0]) == (200, "text/plain")
    samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    values = {
        (sample.name.removeprefix("loadline_"), *sorted(sample.labels.values())): sample.value for sample in samples
    }
    assert len(values) == len(samples)
    return values, {name for sample in samples for name in sample.labels}, response.text


def test_metrics_need_a_token(admin):
    assert Client().get("/metrics").status_code == 401


def test_metrics_have_every_signal_and_name_no_job(admin, worked):
    queue_jobs(6)
    claim_all(worked)
    Host.objects.update(cpu_busy=0.5, cpu_pressure=0.25, memory_available_bytes=32_000 * MB)
    Group.objects.update(residual_bytes=200 * MB)
    run_cycles()
    values, labels, text = scrape(admin, "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5")
    exact = {
        ("queue_depth", "default"): 2,
        ("jobs_admitted_total", "default"): 11,
        ("jobs_active", "default"): 4,
        ("jobs_completed_total", "default", "succeeded"): 1,
        ("jobs_completed_total", "cancelled", "default"): 1,
        ("jobs_refused_total", "admission_paused", "default"): 1,
        ("job_failures_total", "application", "default"): 1,
        ("job_retries_total", "default"): 1,
        ("phase_seconds_sum", "default", "navigation"): 2,
        ("phase_seconds_count", "default", "identity_wait"): 1,
        ("phase_seconds_count", "default", "identity_hold"): 1,
        ("identity_overruns_total", "default"): 1,
        ("browser_launches_total", "one", "succeeded"): 2,
        ("group_replacements_total", "age", "one"): 1,
        ("route_attempts_total", "default", "network"): 1,
        ("route_connections_total", "default", "denied"): 1,
        ("host_memory_margin_ratio", "one"): 0.4,
        ("group_residual_bytes", str(worked.pk), "one"): 200 * MB,
        ("host_cpu_pressure_ratio", "one"): 0.25,
        ("hosts_available", "local"): 1,
        ("groups", "active", "one"): 1,
    }
    assert {key: values.get(key) for key in exact} == pytest.approx(exact)
    assert values["queue_age_seconds", "default"] > 0
    for quantile in ("0.5", "0.95", "0.99"):
        assert values["phase_seconds", quantile, "default", "navigation"] == pytest.approx(2, rel=0.055)
        assert all(("phase_seconds", quantile, *sorted(["default", phase])) in values for phase in ("queued", *TIMINGS))
    assert labels == {
        *[
            "class",
            "host",
            "group",
            "route",
            "region",
            "state",
            "kind",
            "code",
            "outcome",
            "reason",
            "phase",
            "quantile",
            "cause",
        ]
    }
    assert not [job_id for job_id in Job.objects.values_list("pk", flat=True) if str(job_id) in text]
    manual = (CHECKOUT / "docs/on-call.md").read_text()
    assert not [family.name for family in text_string_to_metric_families(text) if f"`{family.name[9:]}" not in manual]


def test_a_silent_host_has_no_figures(admin, host):
    go_silent(add_host("two"))
    Watch.objects.update(read_at=Now() - timedelta(minutes=5))
    values = scrape(admin)[0]
    assert [key for key in values if "two" in key] == []
    assert (values["hosts", "lost"], values["hosts_available", "local"]) == (1, 1)
    assert values["reading_age_seconds",] >= 300


def test_a_class_that_is_idle_between_two_jobs_reads_as_zero_and_not_as_unknown(host):
    for _ in range(2):
        submit()
        run_cycles()
        finish(claims.claim_job(group_on(host)))
        run_cycles(5)
    now = clock.now()
    points = [
        history.to_chart_point(reading)
        for reading in history.get_readings_between("class", "default", now - periods.to_timedelta(60), now)
    ]
    assert [point["queued"] for point in points] == [1, 0, 0, 0, 1, 0]
    assert all(after["at"] - before["at"] < 1.5 * after["span_s"] for before, after in itertools.pairwise(points))
