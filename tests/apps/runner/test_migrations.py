"""Upgrading a database that holds the task paths of version 0.1.0."""

from django.core.management import call_command
from django.utils import timezone
from django_q.models import OrmQ

from apps.runner.djangoq import broker
from apps.runner.models import Turn


def test_queued_tasks_and_turns_with_old_paths_are_deleted(db):
    call_command("migrate", "runner", "0001", verbosity=0)
    broker.enqueue_task("groups:one", "apps.runner.group.run_group", 1)
    broker.enqueue_task("trials:1", "apps.capacity.task.run_measurement", 1)
    broker.enqueue_task("trials:2", "apps.rollouts.task.run_on_host", 1)
    broker.enqueue_task("lanes:1", "apps.notifications.task.run_lane", 0, 1)
    Turn.objects.create(chore="apps.capacity.staleness.review", due_at=timezone.now())
    assert OrmQ.objects.count() == 4

    call_command("migrate", "runner", verbosity=0)

    assert (OrmQ.objects.count(), Turn.objects.count()) == (0, 0)
