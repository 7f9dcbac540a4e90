"""What an idle fleet asks of the database, and that it still notices each thing that it must."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection
from django.db.models.functions import Now
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.core.db.compiled import Compiled, ExistsQuery, affirmed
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
from apps.runner import periodic
from apps.runner.agent import group_scaler, idle, resource_usage
from apps.runner.agent.loop import Agent
from apps.runner.djangoq.cluster import Cluster
from apps.runner.models import Turn
from apps.runner.periodic import Every
from controlplane import periodic_tasks
from tests.support.factories.records import add_class, add_group, add_host, claim_all, finish, submit


def statements(work):
    with CaptureQueriesContext(connection) as made:
        work()
    return sum("SAVEPOINT" not in it["sql"] for it in made)


class Idler:
    """An agent with one warm group, whose ticks the test makes. No time passes for it, and its cluster never begins."""

    def __init__(self, host):
        self.available_mb = 60_000
        self.group = add_group(host)
        Group.objects.update(processes=[ProcessRef.of(os.getpid())])
        self.agent = Agent(host, {}, {})

    def tick(self):
        return statements(lambda: self.agent._tick(serving=True))


@pytest.fixture
def idler(host, monkeypatch):
    monkeypatch.setattr(Cluster, "begin", lambda _: None)
    monkeypatch.setattr(PgListener, "wait", lambda *_: [])
    monkeypatch.setattr(idle, "LONGEST_S", math.inf)
    monkeypatch.setattr(group_scaler, "MEMORY_CHECK_INTERVAL_S", math.inf)
    it = Idler(host)
    monkeypatch.setattr(
        resource_usage.HostSampler,
        "sample",
        lambda *_: HostSample(Resources(2, 64_000 * MB, it.available_mb * MB), 10_000 * MB),
    )
    yield it
    for cluster in it.agent._scaler.clusters:
        cluster.kill()


def pending():
    return list(Group.objects.filter(state="pending").values_list("pool", flat=True))


def test_an_idle_tick_is_four_statements_and_a_full_one_ten(idler):
    assert [idler.tick() for _ in range(3)] == [10, 4, 4]


def waits_in_a_tick(idler, monkeypatch, meanwhile=list):
    waits = []
    monkeypatch.setattr(PgListener, "wait", lambda *_: waits.append(None) or meanwhile() or [])
    idler.tick()
    return len(waits)


def test_the_agent_dozes_only_while_the_fleet_has_no_job(idler, monkeypatch):
    assert [waits_in_a_tick(idler, monkeypatch) for _ in range(2)] == [1, 3]
    submit(not_before=(timezone.now() + timedelta(hours=1)).isoformat())
    assert [waits_in_a_tick(idler, monkeypatch) for _ in range(2)] == [1, 1]


def test_a_hint_or_a_shortage_ends_a_doze(idler, monkeypatch):
    idler.tick()
    assert waits_in_a_tick(idler, monkeypatch, lambda: [PgNotification("job.queued", "any")]) == 1
    assert waits_in_a_tick(idler, monkeypatch, lambda: setattr(idler, "available_mb", 100)) == 1


def test_a_change_of_policy_ends_the_rest(idler):
    idler.tick()
    add_class("alone", isolation="instance")
    idler.tick()
    assert pending() == [""]


def test_a_job_whose_time_comes_ends_the_rest_without_an_event(idler):
    submit(not_before=(timezone.now() + timedelta(hours=1)).isoformat())
    assert [idler.tick(), idler.tick()] == [10, 4]
    Job.objects.update(queued_at=Now(), due_at=Now())
    assert idler.tick() == 10


def test_so_does_a_peak(idler, host):
    later = Now() + timedelta(hours=1)
    times = dict.fromkeys(("warm_from", "starts_at", "ends_at"), later)
    Peak.objects.create(workload_class=WorkloadClass.objects.get(), region=host.region, rate=1, **times)
    assert [idler.tick(), idler.tick()] == [10, 4]
    Peak.objects.update(warm_from=Now())
    assert idler.tick() == 10


def test_a_resting_host_reacts_to_a_shortage_at_once(idler):
    idler.tick()
    idler.available_mb = 100
    idler.tick()
    assert Host.objects.filter(shortage="memory", short_since__isnull=False).exists()


def test_a_resting_host_expires_a_job(idler):
    submit(not_before=(timezone.now() + timedelta(hours=1)).isoformat())
    idler.tick()
    Job.objects.update(start_by=Now())
    idler.tick()
    assert Job.objects.get().state == "expired"


def test_chores_with_nothing_to_do_share_one_statement(host):
    dispatch.dispatch_events()
    Watch.objects.update(read_at=Now() + timedelta(days=1))
    timetable = (
        periodic._TIME_CRITICAL | periodic._HOUSEKEEPING | periodic_tasks.TIME_CRITICAL | periodic_tasks.HOUSEKEEPING
    )
    asking = {chore: it for chore, it in timetable.items() if it.only_if}
    assert statements(lambda: periodic.select_runnable(asking)) == statements(periodic_tasks.run_web_tasks) == 1
    assert periodic.select_runnable(asking) == []


def test_one_host_takes_each_turn_of_a_shared_chore(db):
    timetable = {periodic_tasks.run_web_tasks: Every(3600, by_one_host=True)}
    assert [periodic.select_runnable(timetable) for _ in range(2)] == [[periodic_tasks.run_web_tasks], []]
    Turn.objects.update(due_at=Now())
    assert periodic.select_runnable(timetable) == [periodic_tasks.run_web_tasks]


def test_an_idle_turn_of_the_watch_does_not_grow_with_the_fleet(host):
    def turn():
        Watch.objects.update(read_at=Now() - timedelta(seconds=5), summed_up_at=Now())
        return statements(monitor.run_cycle_if_due)

    turn()
    alone = turn()
    for name in ("two", "three"):
        add_group(add_host(name))
    turn()
    assert turn() == alone <= 16
    assert Reading.objects.filter(subject="three").count() == 2


def test_ends_of_jobs_that_nobody_is_to_hear_of_take_three_statements(host):
    submit()
    finish(*claim_all(add_group(host)))
    assert statements(dispatch.dispatch_events) == 3


@pytest.mark.django_db(transaction=True)
def test_a_compiled_queryset_reads_anew_on_any_thread_and_keeps_its_values(host):
    note = "100% o'clock %s"
    rows = Host.objects.filter(note=note).select_related("region")
    compiled, question, other = Compiled(rows), ExistsQuery(rows), ExistsQuery(Host.objects.filter(name="none"))
    assert (compiled(), affirmed([other, question])) == ([], set())
    Host.objects.update(note=note)

    def elsewhere():
        try:
            return [(it.name, it.region.name, it.processes) for it in compiled()], affirmed([other, question])
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(elsewhere).result() == ([("one", "local", host.processes)], {question})
