"""An incident's report for the terminal and as Markdown, and terminal output for the status and diagnoses."""

from collections.abc import Iterator, Sequence

from apps.core.rendering.formats import format_duration
from apps.core.rendering.markdown import render_markdown
from apps.core.rendering.sections import Banner, Checklist, Facts, Row, Section, Table
from apps.core.rendering.terminal import TerminalOutput, fact, line, render_terminal, table
from apps.fleet.models import Level
from apps.incidents.models import Incident, IncidentState
from apps.incidents.response import selectors, timeline
from apps.incidents.response.timeline import format_figures
from apps.incidents.response.transitions import describe_next_step
from apps.incidents.schemas import IncidentReport, StatusReport, Why
from apps.incidents.services import get_recovery_checklist
from apps.incidents.status import Health

_STYLES = {Health.HEALTHY: "green", Health.UNKNOWN: "", Health.DEGRADED: "yellow", Health.DOWN: "red"}


def _format_percent(value: float | None) -> str:
    return "?" if value is None else f"{value:.0%}"


def _format_condition(*parts: str | None) -> str:
    unusual = [part for part in parts if part and part != "serving"]
    return ", ".join(Level(part).label.lower() if part in Level.values else part for part in unusual)


def format_status(report: StatusReport) -> TerminalOutput:
    health = Health(report.health)
    yield from (line(f"{health.label}. ", f"bold {_STYLES[health]}") + line(report.summary), line())
    yield from format_incidents(report.incidents)
    for alert in report.alerts:
        yield from (fact(f"Alert {alert.id}, {alert.where}", alert.summary), line(f"  {alert.command}"), line())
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
        rows = [[f"{row.share:.0%}", row.what, "yes" if row.more_hosts_help else "no"] for row in diagnosis.shares]
        yield from table("Where the wait goes", [">share", "for", "more hosts help"], rows)


def format_incidents(incidents: Sequence[IncidentReport]) -> TerminalOutput:
    for incident in incidents:
        yield fact(f"Incident {incident.id}", f"{incident.title}. {IncidentState(incident.state).label}.")
        yield from (line(f"  {incident.next or f'It closed at {incident.closed_at:%Y-%m-%d %H:%M} UTC.'}"), line())


def _build_incident_sections(incident: Incident, *, is_narrow: bool) -> Iterator[Section]:
    """Yield the report. A terminal is too narrow for a column of figures, so there they follow each entry's text."""
    yield Banner("Summary", incident.summary)
    restraint = selectors.get_restraint(incident)
    yield Facts("", timeline.get_facts(incident) | ({"Held back": restraint.label} if restraint else {}))
    if next_step := describe_next_step(incident):
        yield Banner("Next", next_step)
    yield Checklist("Recovery", [(check.is_met, check.detail) for check in get_recovery_checklist(incident)])
    entries = []
    for entry in timeline.build_timeline(incident):
        figures = format_figures(entry.figures)
        text = f"{entry.text} {figures}" if is_narrow else entry.text
        entries.append(Row(entry.event, [f"{entry.at:%Y-%m-%d %H:%M:%S}", entry.part, entry.actor, text, figures]))
    yield Table("Timeline", ["UTC", "part", "who", "what", "figures"], entries, minor_columns=["part", "figures"])
    runs = [
        {"class": run.workload_class, "when": run.when, "what": run.what, "figures": format_figures(run.figures)}
        for run in timeline.get_before_after_runs(incident)
    ]
    yield Table.from_dicts("Before and after", runs)


def format_incident_detail(incident: Incident) -> TerminalOutput:
    return render_terminal(f"{incident}: {incident.title}", _build_incident_sections(incident, is_narrow=True))


def export_markdown(incident: Incident) -> str:
    return render_markdown(f"{incident}: {incident.title}", _build_incident_sections(incident, is_narrow=False))
