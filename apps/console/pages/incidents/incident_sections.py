"""An incident's stages, and its timeline beside its charts. A stage has the same number in all three."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.utils import timezone
from django.utils.html import format_html, format_html_join

from apps.capacity.reports.charts import Chart
from apps.console.components import cells, signal_charts
from apps.console.components.sections import Button, Section
from apps.console.components.signal_charts import (
    CLOSE_TIME,
    MEMORY,
    P95,
    QUEUE,
    QUEUE_AGE,
    RESIDUAL,
    RUNNING,
    THROUGHPUT,
)
from apps.console.components.time_charts import TimeAxis, TimeMark
from apps.core.approval_requests import MAX_COMMENT_LENGTH
from apps.core.states import Colour
from apps.incidents import periods
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Cause, Incident, IncidentState
from apps.incidents.response import timeline
from apps.incidents.response import transitions as incident_transitions
from apps.incidents.response.timeline import TimelineEvent

_STATE_BY_EVENT = {"incident.opened": IncidentState.CONTAINING, **{f"incident.{it}": it for it in IncidentState}}
_USUAL_STATES = [IncidentState.CONTAINING, IncidentState.RECOVERING, IncidentState.VERIFIED, IncidentState.CLOSED]
_COLOURS = {"change": Colour.INFO, "alert": Colour.WARNING, "response": Colour.DANGER, "recovery": Colour.SUCCESS}
_ENTRIES_BEFORE_OPENING = 5


class Stage(NamedTuple):
    state: IncidentState
    entry: TimelineEvent | None
    """None if it has yet to come."""


@dataclass
class IncidentProgress(Section):
    template = "console/sections/standing.html"
    incident: Incident
    stages: Sequence[Stage]
    advice: str
    hold: str
    buttons: Sequence[Button]

    @property
    def state(self) -> IncidentState:
        return IncidentState(self.incident.state)

    @property
    def reached(self) -> int:
        return sum(it.entry is not None for it in self.stages)


@dataclass
class IncidentTimeline(Section):
    template = "console/sections/story.html"
    earlier: Sequence[str]
    items: Sequence[str]
    charts: Sequence[Chart]
    about_charts: str
    note_url: str
    longest_note = MAX_COMMENT_LENGTH


def get_stages(incident: Incident, entries: Sequence[TimelineEvent]) -> list[Stage]:
    state = IncidentState(incident.state)
    ahead = _USUAL_STATES[_USUAL_STATES.index(state) + 1 if state in _USUAL_STATES else 1 :]
    return [Stage(_STATE_BY_EVENT[it.kind], it) for it in entries if it.kind in _STATE_BY_EVENT] + [
        Stage(it, None) for it in ahead
    ]


def build_timeline(incident: Incident, entries: Sequence[TimelineEvent], *, can_note: bool) -> IncidentTimeline:
    entered = [it for it in entries if it.kind in _STATE_BY_EVENT]
    numbers = {it.event: str(number) for number, it in enumerate(entered, 1)}
    opening = entries.index(entered[0]) if entered else 0
    folded = opening - _ENTRIES_BEFORE_OPENING if opening > _ENTRIES_BEFORE_OPENING + 1 else 0
    charts, about = _build_charts(incident, [TimeMark(it.at.timestamp(), numbers[it.event]) for it in entered])
    earlier, rest = (list(_render_entries(it, numbers)) for it in (entries[:folded], entries[folded:]))
    return IncidentTimeline(
        "Timeline", earlier, rest, charts, about, cells.object_url(incident, "note") if can_note else ""
    )


def _render_entries(entries: Sequence[TimelineEvent], numbers: dict[int, str]) -> Iterator[str]:
    day = None
    for it in entries:
        # A person's backticks are part of what they wrote.
        text = it.text if it.actor else cells.code_spans(it.text)
        yield format_html(
            '<li data-key="{}" class="ll-{} ll-of-{}"><time datetime="{}">{}<small>{}</small></time><i>{}</i>'
            "<div><b>{}</b> {}<p>{}</p>{}</div></li>",
            it.event,
            _COLOURS.get(it.part, Colour.NEUTRAL),
            it.part,
            it.at.isoformat(timespec="seconds"),
            f"{it.at:%H:%M:%S}",
            "" if it.at.date() == day else f"{it.at:%Y-%m-%d}",
            numbers.get(it.event, ""),
            it.part.capitalize(),
            format_html('<span class="ll-note">by {}</span>', it.actor) if it.actor else "",
            text,
            format_html_join("", "<small>{}</small>", [(timeline.format_figures(it.figures),)] if it.figures else []),
        )
        day = it.at.date()


def _build_charts(incident: Incident, marks: Sequence[TimeMark]) -> tuple[list[Chart], str]:
    end = incident.closed_at or timezone.now()
    series = incident_transitions.get_chart_series(FleetSnapshot(end), incident)
    if not any(series.values()):
        return [], "There is no reading from its time."
    host = {name: it for name, it in series.items() if name.startswith("host ")}
    classes = {name.removeprefix("class "): it for name, it in series.items() if name not in host}
    busiest = dict(sorted(classes.items(), key=lambda it: -len(it[1]))[: signal_charts.MAX_SUBJECTS])
    shown = {name: it for name, it in classes.items() if name in busiest}
    opened = incident.opened_at.timestamp() - periods.to_seconds(periods.EMERGENCY)
    period = TimeAxis(min(opened, *(it[0]["at"] for it in series.values() if it)), end.timestamp(), marks)
    of_host = [MEMORY, *([RESIDUAL] if incident.cause in (Cause.LEAK, Cause.MEMORY) else [])] if host else []
    charts = [
        *(it.draw(host, period) for it in of_host),
        RUNNING.draw(host or shown, period),
        *(it.draw(shown, period) for it in (QUEUE, QUEUE_AGE, THROUGHPUT, P95)),
        CLOSE_TIME.draw(host or shown, period),
    ]
    about = "Numbers mark its stages. A gap is a time with no reading: a class had no job, or a host was silent."
    if host:
        about += " A class's lines are for the whole fleet."
    if left_out := len(classes) - len(shown):
        about += f" Classes left out, as the least busy: {left_out}."
    return charts, about
