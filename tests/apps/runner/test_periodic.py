"""Scheduling periodic tasks."""

import queue

import pytest
from django.db import connection
from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.fleet.models import Host
from apps.runner.models import Turn
from apps.runner.periodic import PeriodicRunner, PeriodicTask
from controlplane import periodic_tasks


def test_every_task_has_its_own_name():
    names = [task.name for task in (*periodic_tasks.TIME_CRITICAL, *periodic_tasks.HOUSEKEEPING)]
    assert len(set(names)) == len(names)
    assert "supervise_notification_lanes" in names  # notifications/queue/lanes.py asks for it by name


def test_one_host_takes_each_turn_of_a_shared_task(db):
    task = PeriodicTask("shared", lambda: True, 3600, by_one_host=True)
    assert [task.run(), task.run()] == [True, False]
    Turn.objects.update(due_at=Now())
    assert [task.run(), task.run()] == [True, False]


def test_a_task_runs_only_while_its_queryset_has_rows(host):
    task = PeriodicTask("guarded", lambda: True, 1, only_if=Host.objects.filter(note="work"))
    assert not task.run()
    Host.objects.update(note="work")
    assert task.run()


def test_a_polled_queryset_is_never_prepared(host):
    task = PeriodicTask("guarded", lambda: True, 1, only_if=Host.objects.filter(os_image="none"))
    prepared = "SELECT statement FROM pg_prepared_statements"
    for _ in range(2 * connection.connection.prepare_threshold):
        task.run()
    assert not [row for row in raw_sql.fetch_all(prepared) if '"os_image" = $2 LIMIT 1' in row[0]]


def test_a_task_repeats_while_it_has_more_to_do_survives_an_error_and_runs_on_request(caplog, db):
    calls, results = queue.SimpleQueue(), [True, KeyError(), False]

    def function():
        calls.put(result := results.pop(0))
        if isinstance(result, Exception):
            raise result
        return result

    runner = PeriodicRunner([PeriodicTask("hourly", function, 3600)])
    runner.start()
    try:
        assert calls.get(timeout=30) is True
        assert isinstance(calls.get(timeout=30), KeyError)
        with pytest.raises(queue.Empty):
            calls.get(timeout=0.2)
        runner.run_now("unknown")
        runner.run_now("hourly")
        assert calls.get(timeout=30) is False
    finally:
        runner.stop()
    assert "The periodic task hourly failed" in caplog.text
