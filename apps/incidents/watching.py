"""The watch over the fleet. Every agent and every web offers to take each turn, so it goes on while any is left."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.db import transaction
from django.db.models.functions import Now

from apps.core import clock, records
from apps.core.compiled import Question
from apps.incidents import alerting, counting, history, periods, responding
from apps.incidents.levels import Fleet
from apps.incidents.models import Watch

LOOK_S = min(1, periods.seconds(1 / 4))
_AFTER_S = periods.seconds(1) - LOOK_S / 2
IS_DUE = Question(Watch.objects.filter(read_at__lte=Now() - timedelta(seconds=_AFTER_S)))
_DUE = """
    SELECT *, statement_timestamp() AS now FROM incidents_watch
    WHERE read_at <= statement_timestamp() - make_interval(secs => %s) FOR UPDATE SKIP LOCKED
"""
_BEGIN = (
    "INSERT INTO incidents_watch VALUES (true, statement_timestamp(), statement_timestamp()) ON CONFLICT DO NOTHING"
)


def begin() -> None:
    """Part of a first start."""
    records.run(_BEGIN)


@contextmanager
def held() -> Iterator[Fleet]:
    """For people's actions, which take turns with the automatic ones."""
    with transaction.atomic():
        Watch.objects.select_for_update().get()
        yield Fleet(clock.now())


def watch() -> None:
    counting.hand_in_refusals()
    with transaction.atomic():
        for due in Watch.objects.raw(_DUE, [_AFTER_S]):
            take_turn(due, Fleet(vars(due)["now"]))


def take_turn(watch: Watch, fleet: Fleet) -> None:
    history.read(fleet, watch.read_at)
    if with_summaries := fleet.at - watch.summed_up_at >= periods.span(periods.SUMMARY - 1 / 2):
        history.sum_up(watch.summed_up_at, fleet.at)
        watch.summed_up_at = fleet.at
    watch.read_at = fleet.at
    watch.save()
    alerts = alerting.review(fleet, with_summaries=with_summaries)
    responding.respond(fleet, alerts)
