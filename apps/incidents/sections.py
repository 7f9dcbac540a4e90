"""Terminal output for the fleet's status, diagnoses and incidents."""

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
    return ", ".join(
        Level(part).label.lower() if part in Level.values else part for part in parts if part and part != "serving"
    )


def format_status(report: StatusReport) -> TerminalOutput:
    health = Health(report.health)
    yield from (line(f"{health.label}. ", f"bold {_STYLES[health]}") + line(report.summary), line())
    yield from format_incidents(report.incidents)
    yield from format_alerts(report.alerts)
    for failure in report.failing_subscriptions:
        yield fact(f"Subscription {failure.name} is failing", failure.summary)
        yield from (line(f"  {failure.advice}"), line())
    classes = [
        [
            row.name,
            f"{row.running} of {row.limit}",
            _format_condition(row.basis, row.mode, row.restraint),
            row.queued,
            format_duration(row.queue_age_s) if row.queued else "-",
            f"{row.jobs_per_s:.1f}",
            format_duration(row.p95_s) if row.p95_s else "-",
            row.failed,
            row.refused,
        ]
        for row in report.classes
    ]
    columns = ["class", ">running", "limit", ">queued", ">oldest", ">jobs/s", ">p95", ">failed", ">refused"]
    yield from table(f"Classes, over the last {format_duration(report.window_s)}", columns, classes)
    if waiting := [fact(row.name, row.why.headline) for row in report.classes if row.why.cause]:
        yield from (line("Why jobs wait", "bold"), *waiting, line())
    hosts = [
        [
            host.name,
            _format_condition(host.state, host.mode, host.restraint, host.shortage and f"short of {host.shortage}"),
            host.running,
            host.groups,
            _format_percent(host.memory_share),
            _format_percent(host.cpu_busy),
        ]
        for host in report.hosts
    ]
    yield from table("Hosts", ["host", "state", ">running", ">groups", ">memory free", ">CPU"], hosts)
    yield from (fact(host.name, host.note) for host in report.hosts if host.note)


def format_diagnosis(diagnosis: Why) -> TerminalOutput:
    yield line(diagnosis.headline, "bold")
    if diagnosis.shares:
        yield from (line(diagnosis.advice), line())
        rows = [
            [f"{share.share:.0%}", share.what, "yes" if share.more_hosts_help else "no"] for share in diagnosis.shares
        ]
        yield from table("Where the wait goes", [">share", "for", "more hosts help"], rows)


def format_alerts(alerts: Sequence[AlertReport]) -> TerminalOutput:
    for alert in alerts:
        yield from (fact(f"Alert {alert.id}, {alert.where}", alert.summary), line(f"  {alert.command}"), line())


def format_incidents(incidents: Sequence[IncidentReport]) -> TerminalOutput:
    for incident in incidents:
        yield fact(f"Incident {incident.id}", f"{incident.title}. {IncidentState(incident.state).label}.")
        yield from (line(f"  {incident.next or f'It closed at {incident.closed_at:%Y-%m-%d %H:%M} UTC.'}"), line())


def format_incident_detail(row: Incident, detail: Story) -> TerminalOutput:
    yield from (line(f"{row}: {detail.title}", "bold"), line(detail.summary), line())
    yield from (fact(name, value) for name, value in timeline.get_facts(row).items())
    if detail.restraint:
        yield fact("Held back", Level(detail.restraint).label)
    yield line()
    yield from table(
        "Recovery", ["", "check"], [["met" if check.is_met else "not yet", check.detail] for check in detail.checks]
    )
    entries = [
        [
            f"{entry.at:%m-%d %H:%M:%S}",
            entry.actor,
            line(f"{entry.text} ") + line(timeline.format_figures(entry.figures), "dim"),
        ]
        for entry in detail.timeline
    ]
    yield from table("Timeline", ["UTC", "who", "what"], entries)
    runs = [[run.class_, run.when, run.what, timeline.format_figures(run.figures)] for run in detail.comparable_runs]
    yield from table("Before and after", ["class", "when", "what", "figures"], runs)
    if detail.next:
        yield fact("Next", detail.next)
