"""A django-q2 broker that is woken by NOTIFY instead of polling."""

import psycopg
from django import db
from django.db.models import QuerySet
from django_q.brokers.orm import ORM
from django_q.models import OrmQ
from django_q.tasks import async_task

from apps.core.db.outages import OutageLog
from apps.core.events.event_log import notify
from apps.core.events.pg_listener import PgListener

_CHANNEL = "loadline_tasks"
_POLL_INTERVAL_S = 5


def enqueue_task(queue: str, task: str, *ids: int) -> None:
    """Queue a task, whose arguments are only ids. It is delivered when the caller's transaction commits."""
    async_task(task, *ids, broker=NotifyBroker(list_key=queue))


class NotifyBroker(ORM):
    """Delivers a message at most once. The tables say what should be running, so the agent replaces a lost task."""

    _listener: PgListener | None = None
    _outage = OutageLog("The task queue")

    @staticmethod
    def get_connection(list_key: str | None = None) -> QuerySet:
        """Return the queue without connecting. django-q2's version connects, and crashes a cluster during an outage."""
        messages: QuerySet = OrmQ.objects.all()
        return messages

    def enqueue(self, task: str) -> int:
        message_id: int = super().enqueue(task)
        notify(_CHANNEL, f"task {self.list_key}")
        return message_id

    def dequeue(self) -> list[tuple[int, str]]:
        # Created here: the broker is built before the cluster forks, and processes must not share a connection.
        self._listener = self._listener or PgListener(_CHANNEL, may_poll=True)
        # Raising would make django-q2 wait 10 s.
        with self._outage.retrying((db.Error, psycopg.Error)):
            while message := OrmQ.objects.filter(key=self.list_key).first():
                # Of two clusters that read the same message, only one deletes it.
                if OrmQ.objects.filter(pk=message.pk).delete()[0]:
                    return [(message.pk, message.payload)]
            next(self._listener.wait(_POLL_INTERVAL_S), None)
        return []

    def acknowledge(self, task_id: int) -> None:
        """Do nothing: `dequeue` has already deleted the message."""
