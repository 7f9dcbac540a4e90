"""Status, diagnoses and incidents for a person at a terminal."""

from collections.abc import Sequence

from apps.core.rendering.formats import format_duration
from apps.core.rendering.terminal import TerminalOutput, fact, line, table
from apps.fleet.models import Level
from apps.incidents.models import Incident, IncidentState
from apps.incidents.response import timeline
from apps.incidents.schemas import AlertReport, IncidentReport, StatusReport, Story, Why
from apps.incidents.status import Health

_STYLES = {Health.HEALTHY: "green", Health.UNKNOWN: "", Health.DEGRADED: "yellow", Health.DOWN: "red"}


def _format_percent(value: float | None) -> str:
    return "?" if value is None else f"{value:.0%}"


def _format_condition(*parts: str | None) -> str:
    return ", ".join(Level(it).label.lower() if it in Level.values else it for it in parts if it and it != "serving")


def format_status(it: StatusReport) -> TerminalOutput:
    health = Health(it.health)
    yield from (line(f"{health.label}. ", f"bold {_STYLES[health]}") + line(it.summary), line())
    yield from format_incidents(it.incidents)
    yield from format_alerts(it.alerts)
    for failure in it.failing_subscriptions:
        yield fact(f"Subscription {failure.name} is failing", failure.summary)
        yield from (line(f"  {failure.advice}"), line())
    classes = [
        [
            own.name,
            f"{own.running} of {own.limit}",
            _format_condition(own.basis, own.mode, own.restraint),
            own.queued,
            format_duration(own.queue_age_s) if own.queued else "-",
            f"{own.jobs_per_s:.1f}",
            format_duration(own.p95_s) if own.p95_s else "-",
            own.failed,
            own.refused,
        ]
        for own in it.classes
    ]
    columns = ["class", ">running", "limit", ">queued", ">oldest", ">jobs/s", ">p95", ">failed", ">refused"]
    yield from table(f"Classes, over the last {format_duration(it.window_s)}", columns, classes)
    if waiting := [fact(own.name, own.why.headline) for own in it.classes if own.why.cause]:
        yield from (line("Why jobs wait", "bold"), *waiting, line())
    hosts = [
        [
            own.name,
            _format_condition(own.state, own.mode, own.restraint, own.shortage and f"short of {own.shortage}"),
            own.running,
            own.groups,
            _format_percent(own.memory_share),
            _format_percent(own.cpu_busy),
        ]
        for own in it.hosts
    ]
    yield from table("Hosts", ["host", "state", ">running", ">groups", ">memory free", ">CPU"], hosts)
    yield from (fact(own.name, own.note) for own in it.hosts if own.note)


def format_diagnosis(it: Why) -> TerminalOutput:
    yield line(it.headline, "bold")
    if it.shares:
        yield from (line(it.advice), line())
        rows = [[f"{own.share:.0%}", own.what, "yes" if own.more_hosts_help else "no"] for own in it.shares]
        yield from table("Where the wait goes", [">share", "for", "more hosts help"], rows)


def format_alerts(its: Sequence[AlertReport]) -> TerminalOutput:
    for it in its:
        yield from (fact(f"Alert {it.id}, {it.where}", it.summary), line(f"  {it.command}"), line())


def format_incidents(its: Sequence[IncidentReport]) -> TerminalOutput:
    for it in its:
        yield fact(f"Incident {it.id}", f"{it.title}. {IncidentState(it.state).label}.")
        yield from (line(f"  {it.next or f'It closed at {it.closed_at:%Y-%m-%d %H:%M} UTC.'}"), line())


def format_incident_detail(row: Incident, it: Story) -> TerminalOutput:
    yield from (line(f"{row}: {it.title}", "bold"), line(it.summary), line())
    yield from (fact(name, value) for name, value in timeline.get_facts(row).items())
    if it.restraint:
        yield fact("Held back", Level(it.restraint).label)
    yield line()
    yield from table("Recovery", ["", "check"], [["met" if own.is_met else "not yet", own.detail] for own in it.checks])
    entries = [
        [
            f"{own.at:%m-%d %H:%M:%S}",
            own.actor,
            line(f"{own.text} ") + line(timeline.format_figures(own.figures), "dim"),
        ]
        for own in it.timeline
    ]
    yield from table("Timeline", ["UTC", "who", "what"], entries)
    runs = [[own.class_, own.when, own.what, timeline.format_figures(own.figures)] for own in it.comparable_runs]
    yield from table("Before and after", ["class", "when", "what", "figures"], runs)
    if it.next:
        yield fact("Next", it.next)
