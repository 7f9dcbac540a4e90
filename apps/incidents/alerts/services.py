"""Raise, repeat and clear alerts."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from django.db.models import F, Q, QuerySet
from django.db.models.functions import Now

from apps.core.events import event_log
from apps.core.rendering.formats import format_duration
from apps.core.states import Mode
from apps.core.transitions import StateMachine
from apps.fleet.models import Group, Host, HostState
from apps.incidents import periods
from apps.incidents.alerts import rules
from apps.incidents.alerts.rules import Window
from apps.incidents.metrics import history
from apps.incidents.metrics.counters import NORMAL_CLOSE_REASONS
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Alert, AlertKind, AlertState, Cause, Incident, IncidentState, Scope
from apps.jobs.models import Attempt
from apps.policies.models import WorkloadClass
from apps.rollouts.releases.active_release import ClassRegion

MIN_FAILED_LAUNCHES = 3
SLOW_WINDOWS = (12, 48, 240)
"""The lengths of the windows that catch slow trends, in summaries."""
NEW_RELEASE_PERIOD = 24 * periods.RECENT
"""A release that was promoted this recently is the first suspect."""

CAUSES: dict[str, Cause] = {
    AlertKind.QUEUE_AGE: Cause.BACKLOG,
    AlertKind.MONOPOLY: Cause.MONOPOLY,
    AlertKind.TIMEOUTS: Cause.TIMEOUTS,
    AlertKind.CLOSE_TIME: Cause.CLEANUP,
    AlertKind.RESIDUAL_MEMORY: Cause.LEAK,
    AlertKind.MEMORY_MARGIN: Cause.MEMORY,
    AlertKind.LAUNCHES: Cause.LAUNCH,
    AlertKind.SILENCE: Cause.SILENCE,
}

_MAX_COUNTED_ATTEMPTS = 10_000
_ALERT = StateMachine("alert", {AlertState.CLEARED: {AlertState.OPEN}})
_ACTIONS: dict[str, str] = {
    AlertKind.QUEUE_AGE: "drain",
    AlertKind.MONOPOLY: "pause",
    AlertKind.TIMEOUTS: "pause",
    AlertKind.CLOSE_TIME: "drain",
    AlertKind.RESIDUAL_MEMORY: "drain",
    AlertKind.MEMORY_MARGIN: "drain",
    AlertKind.LAUNCHES: "retire",
    AlertKind.SILENCE: "retire",
}
_KINDS_CAUSED_BY_RELEASES = (AlertKind.TIMEOUTS, AlertKind.CLOSE_TIME, AlertKind.RESIDUAL_MEMORY, AlertKind.LAUNCHES)
_INSTANT_KINDS = (AlertKind.LAUNCHES, AlertKind.SILENCE)


class AlertKey(NamedTuple):
    kind: str
    host_id: int | None = None
    group_id: int | None = None
    workload_class_id: int | None = None


def get_open_alerts() -> QuerySet[Alert]:
    return Alert.objects.filter(state=AlertState.OPEN).select_related("host", "workload_class").order_by("pk")


def update_alerts(fleet: FleetSnapshot, *, with_summaries: bool) -> list[Alert]:
    """Raise, repeat and clear alerts, and return those that are open. The caller holds the monitor's lock."""
    matches = dict([*_evaluate_trend_rules(fleet, with_summaries), *_evaluate_host_rules(fleet)])
    open_alerts: list[Alert] = []
    for alert in get_open_alerts().annotate(incident_closed_at=F("incident__closed_at")):
        # An alert that outlasts the incident which explained it is raised again, and can then open its own incident.
        is_outlasting = alert.incident_closed_at is not None
        key = AlertKey(alert.kind, alert.host_id, alert.group_id, alert.workload_class_id)
        if key in matches and not is_outlasting:
            alert.summary, alert.seen_at = matches.pop(key), fleet.at
        elif is_outlasting or _should_clear(alert, fleet):
            _ALERT.move(alert, AlertState.CLEARED, fields={"cleared_at": fleet.at}, **_get_event_data(alert, fleet))
            continue
        if fleet.at - alert.told_at >= periods.to_timedelta(periods.REPEAT):
            _announce(alert, "alert.repeated", fleet)
        else:
            alert.save(update_fields=["summary", "seen_at"])
        open_alerts.append(alert)
    for key, summary in matches.items():
        raised = Alert(**key._asdict(), summary=summary, raised_at=fleet.at, seen_at=fleet.at)
        _announce(raised, "alert.raised", fleet)
        open_alerts.append(raised)
    return open_alerts


def _should_clear(alert: Alert, fleet: FleetSnapshot) -> bool:
    is_gone = alert.group_id is not None and all(group.pk != alert.group_id for group in fleet.groups)
    return is_gone or alert.kind in _INSTANT_KINDS or fleet.at - alert.seen_at >= periods.to_timedelta(periods.CLEARING)


def _announce(alert: Alert, kind: str, fleet: FleetSnapshot) -> None:
    alert.action, alert.command = _recommend_action(alert, fleet)
    alert.told_at = fleet.at
    alert.save()
    event_log.record(kind, alert.pk, **_get_event_data(alert, fleet))


def _get_affected_classes(alert: Alert, fleet: FleetSnapshot) -> Sequence[WorkloadClass]:
    if alert.host:
        return fleet.get_classes_on(alert.host)
    return [workload_class for workload_class in fleet.classes if workload_class == alert.workload_class]


def _get_event_data(alert: Alert, fleet: FleetSnapshot) -> dict[str, Any]:
    fields = {name: getattr(alert, name) for name in ("kind", "where", "summary", "action", "command")}
    return fields | {"classes": [workload_class.name for workload_class in _get_affected_classes(alert, fleet)]}


def _recommend_action(alert: Alert, fleet: FleetSnapshot) -> tuple[str, str]:
    if alert.kind in _KINDS_CAUSED_BY_RELEASES:
        classes = _get_affected_classes(alert, fleet)
        for class_route in fleet.class_routes:
            is_in_region = not alert.host or class_route.region_id == alert.host.region_id
            if is_in_region and class_route.workload_class in classes:
                promotion = ClassRegion.from_row(class_route).get_undoable_promotion()
                if promotion and fleet.at - promotion.created_at < periods.to_timedelta(NEW_RELEASE_PERIOD):
                    only = f" --class {alert.workload_class}" if alert.workload_class else ""
                    return "roll_back", f"loadline release rollback {promotion.release}{only}"
    action = _ACTIONS[alert.kind]
    target = f"group {alert.group_id}" if alert.group_id else alert.where
    return action, f"loadline {action} --{target}"


def _count_started(fleet: FleetSnapshot, workload_class: WorkloadClass, span_s: float) -> int:
    attempts = Attempt.objects.filter(counts_for=workload_class, started_at__gt=fleet.at - timedelta(seconds=span_s))
    return max(attempts[:_MAX_COUNTED_ATTEMPTS].count(), fleet.count_running("class_id")[workload_class.pk])


def _get_rules(fleet: FleetSnapshot) -> Iterator[tuple[AlertKey, tuple[str, str], Callable[[Window], str | None]]]:
    for workload_class in fleet.classes:
        subject, key = (Scope.CLASS, workload_class.name), partial(AlertKey, workload_class_id=workload_class.pk)
        if not fleet.is_suspended(workload_class):
            count_started = partial(_count_started, fleet, workload_class)
            rule = partial(rules.check_queue_age, max_age_s=workload_class.queue_max_age_s, count_started=count_started)
            yield key(AlertKind.QUEUE_AGE), subject, rule
        yield key(AlertKind.MONOPOLY), subject, rules.check_monopoly
        yield key(AlertKind.TIMEOUTS), subject, rules.check_timeouts
    for host in filter(fleet.is_reporting, fleet.hosts):
        if host.mode != Mode.RETIRED:
            yield AlertKey(AlertKind.CLOSE_TIME, host.pk), (Scope.HOST, host.name), rules.check_close_time
            yield AlertKey(AlertKind.MEMORY_MARGIN, host.pk), (Scope.HOST, host.name), rules.check_memory_margin
    for group in fleet.groups:
        group_key = AlertKey(AlertKind.RESIDUAL_MEMORY, group.host_id, group.pk)
        yield group_key, (Scope.GROUP, str(group.pk)), rules.check_residual_memory


def _evaluate_trend_rules(fleet: FleetSnapshot, with_summaries: bool) -> Iterator[tuple[AlertKey, str]]:
    """Yield each matching rule's summary. The shortest window comes last, so that its summary is the one kept."""
    scopes = (Scope.CLASS, Scope.HOST, Scope.GROUP)
    slow = [periods.to_timedelta(periods.SUMMARY * length) for length in reversed(SLOW_WINDOWS) if with_summaries]
    summaries = history.get_series_since(fleet.at - slow[0], *scopes, summaries=True) if slow else {}
    quick = periods.to_timedelta(periods.TREND)
    readings = history.get_series_since(fleet.at - quick, *scopes)
    recoveries = _get_recovery_start_times()
    for key, subject, rule in _get_rules(fleet):
        began = recoveries.get((CAUSES[key.kind], key.host_id, key.workload_class_id))
        # Long windows suit trends that are still going on. A share from an hour ago says nothing about now.
        lengths = slow[-1:] if key.kind in (AlertKind.TIMEOUTS, AlertKind.MONOPOLY) else slow
        for series, length in [*((summaries, length) for length in lengths), (readings, quick)]:
            # Ignore readings from before a recovery, which would look like a recurrence.
            recent = [reading for reading in series.get(subject, ()) if key.group_id or not began or reading.at > began]
            if recent and (summary := rule(Window(recent, fleet.at, length))):
                yield key, summary


def _get_recovery_start_times() -> dict[tuple[str, int | None, int | None], datetime]:
    """Return when the latest recovery began, by cause, host and class."""
    span = periods.to_timedelta(periods.SUMMARY * max(SLOW_WINDOWS))
    under_way = Q(state__in=[IncidentState.RECOVERING, IncidentState.VERIFIED])
    incidents = Incident.objects.filter(Q(closed_at__gt=Now() - span) | under_way).order_by("pk")
    rows = incidents.values_list("cause", "host", "workload_class", "recovery_began_at")
    return {(cause, host_id, class_id): began for cause, host_id, class_id, began in rows}


def _evaluate_host_rules(fleet: FleetSnapshot) -> Iterator[tuple[AlertKey, str]]:
    for host in (host for host in fleet.hosts if host.mode != Mode.RETIRED):
        if host.state == HostState.LOST:
            silent_s = (fleet.at - host.heartbeat_at).total_seconds()
            summary = f"It has not been heard from for {format_duration(silent_s)}."
            yield AlertKey(AlertKind.SILENCE, host.pk), f"{summary} Start it again, unless it is gone for good."
        elif fleet.is_reporting(host) and len(failed := get_failed_launches(host)) >= MIN_FAILED_LAUNCHES:
            lasting_s = (fleet.at - failed[-1].created_at).total_seconds()
            if lasting_s >= periods.to_seconds(periods.EMERGENCY):
                summary = f"Its browser has failed to start for {format_duration(lasting_s)}."
                yield AlertKey(AlertKind.LAUNCHES, host.pk), summary


def get_failed_launches(host: Host) -> list[Group]:
    """Return the groups that failed to launch since the last success, the newest first.

    The agent sets the host's note when a launch of the active release fails, so a host without a note has none.
    """
    if not host.note:
        return []
    launched = host.groups.filter(reservation=None, started_at__isnull=False).order_by("-pk")
    last_good = launched.filter(ready_at__isnull=False).values_list("pk", flat=True).first() or 0
    failed = launched.filter(pk__gt=last_good, closed_at__isnull=False).exclude(reason__in=NORMAL_CLOSE_REASONS)
    return list(failed.only("created_at", "host"))
