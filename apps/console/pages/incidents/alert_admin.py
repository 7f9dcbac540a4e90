"""Alert pages: the signal that raised each alert, and a link to the recommended action."""

from collections.abc import Iterator
from dataclasses import replace

from django.contrib.auth.models import User
from django.utils import timezone

from apps.console.components import cells, signal_charts
from apps.console.components.changelist import CLASS_FILTER, enum_filter, name_filter, state_filter
from apps.console.components.sections import Code
from apps.console.components.time_charts import TimeAxis, TimeMark
from apps.console.pages.base_admin import ConsoleAdmin
from apps.console.pages.event_admin import history_table
from apps.console.pages.incidents import signal_sections
from apps.core.errors import Conflict
from apps.core.rendering.sections import Banner, Button, Charts, Facts, Section
from apps.fleet.models import Group, Host
from apps.incidents import periods
from apps.incidents.alerts import services as alert_services
from apps.incidents.metrics import history as readings
from apps.incidents.models import Alert, AlertKind, AlertState, Incident, Scope
from apps.jobs import controls
from apps.jobs.controls import Control, ControlTarget
from apps.policies.models import Release
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.promotion.rollback import get_promotions_to_roll_back

_CHART_BY_KIND = {
    AlertKind.QUEUE_AGE: signal_charts.QUEUE_AGE,
    AlertKind.MONOPOLY: signal_charts.RUNNING,
    AlertKind.TIMEOUTS: signal_charts.TIMEOUTS,
    AlertKind.CLOSE_TIME: signal_charts.CLOSE_TIME,
    AlertKind.RESIDUAL_MEMORY: signal_charts.RESIDUAL,
    AlertKind.MEMORY_MARGIN: signal_charts.MEMORY,
    AlertKind.LAUNCHES: signal_charts.FAILED_LAUNCHES,
    AlertKind.SILENCE: signal_charts.MEMORY,
}
_ROLL_BACK = "roll_back"


def _get_target(alert: Alert) -> ControlTarget:
    target = alert.group or alert.host or alert.workload_class
    assert target
    return target


def _get_release_name(alert: Alert) -> str:
    """Parse the release's name out of the alert's command, which is the only place that stores it."""
    return alert.command.removeprefix("loadline release rollback ").partition(" ")[0]


def _describe_action(alert: Alert) -> str:
    if alert.action == _ROLL_BACK:
        return f"Roll back {_get_release_name(alert)}"
    return f"{alert.action.capitalize()} {controls.describe(_get_target(alert))}"


def _get_action_url(user: User, alert: Alert) -> str:
    """Return the URL of the recommended action, or "" if the user may not take it or it has been taken."""
    if alert.action != _ROLL_BACK:
        is_offered = Control(alert.action) in controls.get_available(user, _get_target(alert))
        return cells.object_url(_get_target(alert), alert.action) if is_offered else ""
    if not (release := Release.objects.filter(name=_get_release_name(alert)).first()):
        return ""
    try:
        undoable = get_promotions_to_roll_back(release, alert.workload_class)
    except Conflict:
        return ""
    if not any(rollout_permissions.can_undo(user, promotion.workload_class) for promotion in undoable):
        return ""
    url = cells.object_url(release, "rollback")
    return cells.with_query(url, {"class": alert.workload_class}) if alert.workload_class else url


def _build_charts(alert: Alert) -> Charts:
    """Chart the signal over a short and a long period, since the trend may have taken two minutes or four hours."""
    target, signal, now = _get_target(alert), _CHART_BY_KIND[AlertKind(alert.kind)], timezone.now()
    end = min(now, alert.cleared_at + periods.to_timedelta(periods.TREND)) if alert.cleared_at else now
    times = {"raised": alert.raised_at, "cleared": alert.cleared_at}
    marks = [TimeMark(at.timestamp(), name) for name, at in times.items() if at]
    charts = []
    for before in map(periods.to_timedelta, (2 * periods.TREND, periods.SUMMARY * max(alert_services.SLOW_WINDOWS))):
        start = alert.raised_at - before
        stored = readings.get_readings_between(Scope(controls.get_kind(target)), controls.get_name(target), start, end)
        axis = TimeAxis(start.timestamp(), end.timestamp(), marks)
        chart = signal.draw({alert.where: [signal_charts.to_point(reading) for reading in stored]}, axis)
        charts.append(replace(chart, title=f"{chart.title}, from {cells.duration(before.total_seconds())} before"))
    return Charts("The signal", charts)


class AlertAdmin(ConsoleAdmin):
    list_display = ["__str__", "state", "what", "where", "incident", "raised_at", "cleared_at"]
    list_filter = [state_filter(AlertState), enum_filter("kind", AlertKind), CLASS_FILTER, name_filter("host", Host)]
    empty_message = "There has been no alert. Loadline raises one when a trend leads towards trouble."
    watches = "alert incident"
    list_select_related = ["host", "group", "workload_class"]
    deferred_fields = ["workload_class__representative"]
    states = AlertState

    def what(self, alert: Alert) -> str:
        return cells.narrow(AlertKind(alert.kind).label)

    def where(self, alert: Alert) -> str:
        return cells.link(_get_target(alert), alert.where)

    def incident(self, alert: Alert) -> str:
        return cells.link(Incident(pk=alert.incident_id) if alert.incident_id else None)

    def get_sections(self, user: User, alert: Alert) -> Iterator[Section]:
        target = _get_target(alert)
        is_open, title = alert.state == AlertState.OPEN, f"{AlertKind(alert.kind).label}: {alert.where}"
        advice = f"{_describe_action(alert)}." if is_open else ""
        if is_open and alert.action != _ROLL_BACK:
            advice += f" {controls.EFFECTS[type(target)][Control(alert.action)]}"
        yield Banner(title, alert.summary, AlertState(alert.state).colour, "" if is_open else "It has cleared.", advice)
        yield _build_charts(alert)
        if is_open:
            yield Code("The command for it", alert.command, can_copy=True)
        levels = [] if isinstance(target, Group) else list(target.restraints.values_list("level", flat=True))
        facts = {
            "State": self.state(alert),
            "Where": cells.spaced(self.where(alert), signal_sections.mode_labels(controls.get_mode(target), levels)),
            "Incident": self.incident(alert),
            "Raised": cells.timestamp(alert.raised_at),
            "Its rule last held": cells.timestamp(alert.seen_at),
            "Cleared": cells.timestamp(alert.cleared_at),
        }
        yield Facts("Alert", facts)
        yield history_table("alert", alert.pk)

    def get_watches(self, alert: Alert) -> str:
        return f"alert:{alert.pk}" + ("" if alert.cleared_at else " clock")

    def get_buttons(self, user: User, alert: Alert) -> Iterator[Button]:
        if alert.state == AlertState.OPEN and (url := _get_action_url(user, alert)):
            yield Button(_describe_action(alert), url, style="primary")
