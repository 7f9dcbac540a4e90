"""Commands that wait for work to end keep waiting when their database connection is lost."""

import time
from functools import partial
from types import SimpleNamespace

import pytest

from apps.capacity.management.commands import measure
from apps.capacity.measurement import services as measurement_services
from apps.core.db import raw_sql
from apps.jobs import controls, reaper, waiters
from apps.jobs.models import JobState
from apps.notifications.management.commands import notifications
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.management.polling import wait_for_comparisons
from tests.apps.capacity.support import default_class
from tests.apps.notifications.support import allow, send_due, subscribe
from tests.support.commands import command
from tests.support.factories import evidence, rollouts
from tests.support.factories.records import add_group, claim_all, finish, submit

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def after_an_outage(monkeypatch, caplog):
    """Return a function that takes a callback, which ends the work once the waiting loop has lost its connection.

    The loop must call `end_overdue` in each pass.
    """

    def arrange(end_the_work):
        steps = iter([partial(raw_sql.execute, "SELECT pg_terminate_backend(pg_backend_pid())"), end_the_work])
        monkeypatch.setattr(reaper, "end_overdue", lambda: next(steps, lambda: None)())

    yield arrange
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert "stopped on a database error" in messages[0] and "has resumed" in messages[1]


def test_waiting_for_a_job(host, after_an_outage, monkeypatch):
    monkeypatch.setattr(waiters, "POLL_INTERVAL_S", 0.05)
    job = submit()
    [claim] = claim_all(add_group(host))
    after_an_outage(partial(finish, claim))
    assert waiters.wait_for_end(job, 60)
    assert job.state == JobState.SUCCEEDED


def test_following_a_measurement(host, after_an_outage):
    measurement = evidence.begun(default_class(), host)
    followed = type(measurement).objects.get(pk=measurement.pk)
    after_an_outage(
        lambda: measurement_services.conclude(measurement, evidence.evidence(begun=measurement.evidence), "")
    )
    measure.Command()._follow(followed)
    assert followed.has_ended


def test_following_a_comparison(host, after_an_outage):
    [comparison] = rollouts.comparing(rollouts.candidate("157.0.1", host), default_class())
    comparison_services.advance_queue()
    comparison.refresh_from_db()
    after_an_outage(partial(rollouts.conclude, comparison))
    lines = []
    wait_for_comparisons([comparison], lines.append)
    comparison.refresh_from_db()
    assert lines[-1].endswith(f": {comparison.state}")


def test_waiting_for_a_drain(admin, host, after_an_outage):
    job = submit()
    [claim] = claim_all(add_group(host))
    after_an_outage(partial(finish, claim))
    controls.apply(admin, job.workload_class, controls.Control.DRAIN)
    controls.wait_until_empty(job.workload_class)
    assert controls.is_empty(job.workload_class)


def test_waiting_for_a_test_notification(admin, host, site, after_an_outage, monkeypatch):
    allow(site)
    subscribe("pager", webhook=site.add("/pager", ""))
    after_an_outage(send_due)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: reaper.end_overdue())
    monkeypatch.setattr(notifications, "time", clock)
    assert command("notifications", "test", "pager").startswith("Delivered")
