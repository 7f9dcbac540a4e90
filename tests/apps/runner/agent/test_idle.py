"""An idle fleet polls the database less often, and still notices each thing that it must."""

import math
import os
from datetime import timedelta

import pytest
from django.db import connection
from django.db.models.functions import Now
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.core.events.event_log import PgNotification
from apps.core.events.pg_listener import PgListener
from apps.core.system.processes import ProcessRef
from apps.core.units import MB
from apps.fleet.models import Group, Host, Peak
from apps.fleet.start_pacing import HostSample
from apps.incidents import monitor
from apps.incidents.models import Reading, Watch
from apps.jobs.models import Job
from apps.machine.resources import Resources
from apps.notifications.queue import dispatch
from apps.policies.models import WorkloadClass
from apps.runner.agent import group_scaler, resource_usage
from apps.runner.agent.loop import Agent
from apps.runner.djangoq.cluster import Cluster
from tests.support.factories.records import add_class, add_group, add_host, claim_all, finish, submit


def count_statements(work):
    with CaptureQueriesContext(connection) as queries:
        work()
    return sum("SAVEPOINT" not in query["sql"] for query in queries)


class IdleAgent:
    """An agent with one warm group. The test runs its ticks, no time passes, and its cluster never begins."""

    def __init__(self, host):
        self.available_mb = 60_000
        self.notifications = []
        self.waits = 0
        add_group(host)
        Group.objects.update(processes=[ProcessRef.of(os.getpid())])
        self.agent = Agent(host, [], [])

    def sample(self, groups):
        return HostSample(Resources(2, 64_000 * MB, self.available_mb * MB), 10_000 * MB)

    def wait(self, timeout_s):
        self.waits += 1
        return self.notifications

    def tick(self):
        """Run one tick, and return how many seconds it would have waited for the next."""
        self.waits = 0
        self.agent._tick(serving=True)
        return self.waits


@pytest.fixture
def idle(host, monkeypatch):
    monkeypatch.setattr(Cluster, "begin", lambda _: None)
    monkeypatch.setattr(group_scaler, "MEMORY_CHECK_INTERVAL_S", math.inf)
    idle = IdleAgent(host)
    monkeypatch.setattr(PgListener, "wait", idle.wait)
    monkeypatch.setattr(resource_usage.HostSampler, "sample", idle.sample)
    yield idle
    for cluster in idle.agent._scaler.clusters:
        cluster.kill()


def get_pending_pools():
    return list(Group.objects.filter(state="pending").values_list("pool", flat=True))


def submit_for_later(**fields):
    submit(not_before=(timezone.now() + timedelta(hours=1)).isoformat(), **fields)


def test_an_idle_tick_takes_twelve_statements(idle):
    assert [count_statements(idle.tick) for _ in range(2)] == [12, 12]


def test_the_agent_waits_longer_only_while_the_fleet_has_no_job(idle):
    assert idle.tick() == 3
    submit_for_later()
    assert idle.tick() == 1


@pytest.mark.parametrize("field", ["queued_at", "start_by"])
def test_a_fleet_is_idle_until_shortly_before_a_scheduled_job_falls_due_or_expires(idle, field):
    submit_for_later()
    Job.objects.update(created_at=Now() - timedelta(minutes=1))
    assert idle.tick() == 3
    Job.objects.update(**{field: Now() + timedelta(seconds=8)})
    assert idle.tick() == 1


def test_a_notification_or_a_stop_request_ends_the_wait(idle):
    idle.notifications = [PgNotification("job.queued", "any")]
    assert idle.tick() == 1
    idle.notifications, idle.agent.stop_requests = [], 1
    assert idle.tick() == 1


def test_an_idle_host_notices_a_change_of_policy(idle):
    idle.tick()
    add_class("alone", isolation="instance")
    assert idle.tick() == 1
    assert get_pending_pools() == [""]


def test_an_idle_host_notices_a_job_that_falls_due_without_an_event(idle):
    add_class("alone", isolation="instance")
    for _ in range(2):
        submit_for_later(**{"class": "alone"})
    idle.tick()
    assert get_pending_pools() == [""]
    Job.objects.update(queued_at=Now(), due_at=Now())
    idle.tick()
    assert get_pending_pools() == ["", ""]


def test_an_idle_host_notices_a_peak_that_begins_without_an_event(idle, host):
    add_class("alone", isolation="instance")
    times = dict.fromkeys(("warm_from", "starts_at", "ends_at"), Now() + timedelta(hours=1))
    Peak.objects.create(workload_class=WorkloadClass.objects.get(name="alone"), region=host.region, rate=1, **times)
    idle.tick()
    assert get_pending_pools() == [""]
    Peak.objects.update(warm_from=Now())
    idle.tick()
    assert get_pending_pools() == ["", ""]


def test_an_idle_host_notices_a_shortage(idle):
    idle.tick()
    idle.available_mb = 100
    assert idle.tick() == 1
    assert Host.objects.filter(shortage="memory", short_since__isnull=False).exists()


def test_an_idle_host_expires_a_job(idle):
    submit_for_later()
    idle.tick()
    Job.objects.update(start_by=Now())
    idle.tick()
    assert Job.objects.get().state == "expired"


def test_an_idle_monitoring_cycle_does_not_grow_with_the_fleet(host):
    def run_cycle():
        Watch.objects.update(read_at=Now() - timedelta(seconds=5), summed_up_at=Now())
        return count_statements(monitor.run_cycle_if_due)

    run_cycle()
    alone = run_cycle()
    for name in ("two", "three"):
        add_group(add_host(name))
    run_cycle()
    assert run_cycle() == alone <= 16
    assert Reading.objects.filter(subject="three").count() == 2


def test_dispatching_events_without_a_subscriber_takes_three_statements(host):
    submit()
    finish(*claim_all(add_group(host)))
    assert count_statements(dispatch.dispatch_events) == 3
