"""Incident pages: the next step, the recovery's checklist and the timeline."""

from collections.abc import Iterator, Sequence

from django.contrib.auth.models import User
from django.db.models import OuterRef, Q, QuerySet, Subquery, prefetch_related_objects
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.console.components import cells
from apps.console.components.changelist import choice_filter, enum_filter, name_filter
from apps.console.pages.base_admin import READ_METHODS, ConsoleAdmin, get_admin
from apps.console.pages.incidents import incident_forms, incident_sections
from apps.console.pages.row_types import IncidentRow
from apps.core.rendering.sections import Button, Facts, Row, Section, Table
from apps.core.states import Colour
from apps.fleet.models import Host, Level, Restraint
from apps.incidents import services as incident_services
from apps.incidents.models import Alert, Cause, Incident, IncidentState
from apps.incidents.permissions import can_note
from apps.incidents.response import timeline
from apps.incidents.response import transitions as incident_transitions
from apps.incidents.response.recovery import RecoveryCheck
from apps.incidents.sections import export_markdown
from apps.jobs import controls
from apps.policies.models import WorkloadClass

_REVIEW_ADVICE = {
    IncidentState.HELD: "Find the cause, and review the incident to let it try again.",
    IncidentState.CONTAINING: "When the trouble is over, review the incident to begin the recovery.",
    IncidentState.RECOVERING: "The representative work keeps failing. Mend that, and review the incident to try again.",
}
_NEXT_STEP_ADVICE = {
    IncidentState.CONTAINING: "Remove the cause, and recovery begins by itself.",
    IncidentState.RECOVERING: "The checklist below says what the recovery has yet to show.",
    IncidentState.VERIFIED: "The recovery has passed its checks. Authorise the normal limit.",
}
_CHECK_LABELS = {
    "observation": "Observation",
    "alerts": "Alerts",
    "work": "Representative work",
    "measurement": "Measurement",
}
_COMPARED_TIMES = {"p50_s": "p50", "p95_s": "p95", "close_p95_s": "Close time, p95"}


def _get_next_step(user: User, incident: Incident) -> tuple[str, list[Button]]:
    """Return advice and buttons for the next step. Where a button replaces a command, the console has its own text."""
    state, host = IncidentState(incident.state), incident.host
    if state == IncidentState.CLOSED:
        return "", []
    if state == IncidentState.VERIFIED:
        advice, view = _NEXT_STEP_ADVICE[state], "authorise"
        who_may = "an operator, or an approver of all of its classes"
    elif incident_services.needs_review(incident):
        advice, view, who_may = _REVIEW_ADVICE[state], "review", "an operator" if host else "its owner or an operator"
    elif host and state == IncidentState.CONTAINING:
        can_retire = controls.Control.RETIRE in controls.get_available(user, host)
        retire = [Button("Retire the host", cells.object_url(host, "retire"))] if can_retire else []
        is_silent = incident.cause == Cause.SILENCE
        advice = incident_transitions.describe_next_step(incident) if is_silent else _NEXT_STEP_ADVICE[state]
        return cells.code_spans(advice), retire
    else:
        return _NEXT_STEP_ADVICE[state], []
    if incident_services.is_waiting_for(user, incident):
        return advice, [Button(view.capitalize(), cells.object_url(incident, view), style="primary")]
    return f"{advice} That is for {who_may}.", []


def _checklist_table(checks: Sequence[RecoveryCheck]) -> Table:
    marks = {True: cells.label("Passed", Colour.SUCCESS), False: cells.label("Not yet", Colour.WARNING)}
    rows = [[_CHECK_LABELS[row.name], marks[row.is_met], cells.wrapped(cells.code_spans(row.detail))] for row in checks]
    return Table("What the recovery must show", ["Check", "State", "Detail"], cells.numbered_rows(rows))


def _before_and_after_table(incident: Incident) -> Table:
    rows = []
    for index, run in enumerate(timeline.get_before_after_runs(incident)):
        figures = run.figures
        outcome = f"{figures['succeeded']:.0f} of {figures['attempts']:.0f}" if "attempts" in figures else cells.NOTHING
        times = [cells.duration(figures.get(name)) for name in _COMPARED_TIMES]
        rest = timeline.format_figures({name: figures[name] for name in figures.keys() & {"recommended_limit"}})
        memory = f"{figures['memory_share']:.0%}" if "memory_share" in figures else cells.NOTHING
        what = cells.with_note(run.what, rest)
        rows.append(Row(index, [run.workload_class, run.when.capitalize(), what, outcome, *times, memory]))
    headings = ["Class", "When", "What", "Succeeded", *_COMPARED_TIMES.values(), "Least memory free"]
    return Table("Before and after", headings, rows, "Nothing ran before it opened, and nothing has been tried since.")


def _markdown_view(request: HttpRequest, incident: Incident) -> HttpResponse:
    headers = {"Content-Disposition": f'attachment; filename="incident-{incident.pk}.md"'}
    return HttpResponse(export_markdown(incident), "text/markdown; charset=utf-8", headers=headers)


class IncidentAdmin(ConsoleAdmin):
    list_display = ["__str__", "state", "cause", "where", "effect", "opened_at", "lasted"]
    list_filter = [
        choice_filter(
            "state",
            lambda: [("open", "Any but closed"), *IncidentState.choices],
            lambda value: Q(closed_at=None) if value == "open" else Q(state=value),
        ),
        enum_filter("cause", Cause),
        name_filter("class", WorkloadClass, "affected"),
        name_filter("host", Host),
    ]
    empty_message = (
        "There has been no incident. Loadline opens one when it must hold back a host or a class, and so can you."
    )
    watches = "incident"
    states = IncidentState

    def get_rows(self) -> QuerySet[Incident]:
        level = Subquery(Restraint.objects.filter(pk=OuterRef("pk")).values("level"))
        rows = Incident.objects.select_related("host__region", "workload_class", "opened_by", "authorised_by")
        return rows.defer("history", "workload_class__representative").annotate(restraint_level=level)

    def cause(self, incident: Incident) -> str:
        return cells.narrow(Cause(incident.cause).label)

    def where(self, incident: Incident) -> str:
        return cells.link(incident.scope, incident.where)

    def effect(self, incident: IncidentRow) -> str:
        return cells.narrow(Level(level).label) if (level := incident.restraint_level) else cells.NOTHING

    def lasted(self, incident: Incident) -> str:
        if incident.closed_at:
            return cells.duration((incident.closed_at - incident.opened_at).total_seconds())
        return cells.with_note(cells.age(incident.opened_at), "so far")

    def get_sections(self, user: User, incident: IncidentRow) -> Iterator[Section]:
        prefetch_related_objects([incident], "affected")
        entries, (advice, buttons) = timeline.build_timeline(incident), _get_next_step(user, incident)
        hold = cells.state(Level(level)) if (level := incident.restraint_level) else ""
        stages = incident_sections.get_stages(incident, entries)
        yield incident_sections.IncidentProgress(incident.title, incident, stages, advice, hold, buttons)
        if checks := incident_services.get_recovery_checklist(incident):
            yield _checklist_table(checks)
        yield incident_sections.build_timeline(incident, entries, can_note=can_note(user, incident))
        yield _before_and_after_table(incident)
        alerts = get_admin(Alert)
        if related := alerts.get_rows().filter(incident=incident).order_by("id"):
            yield alerts.build_table("Its alerts", related, without=["incident"])
        links = {"Where": self.where(incident), "Classes": cells.links(incident.affected.all())}
        yield Facts("Circumstances", {**timeline.get_facts(incident), **links})

    def get_watches(self, incident: Incident) -> str:
        own = f"incident:{incident.pk}"
        return own if incident.closed_at else f"{own} response:{incident.pk} recovery:{incident.pk} alert clock"

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        yield Button("Alerts", cells.url(Alert))
        if incident_forms.can_open_any(user):
            yield Button("Open an incident", cells.url(Incident, "open"))

    def get_buttons(self, user: User, incident: Incident) -> Iterator[Button]:
        yield Button(f"The {incident.where}", cells.object_url(incident.scope))
        yield Button("Download as Markdown", cells.object_url(incident, "markdown"))

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("open/", "open", incident_forms.open_view),
            self.path("<pk>/note/", "note", incident_forms.note_view),
            self.path("<pk>/review/", "review", incident_forms.review_view),
            self.path("<pk>/authorise/", "authorise", incident_forms.authorise_view),
            self.path("<pk>/markdown/", "markdown", _markdown_view, READ_METHODS),
        ]
