"""An incident's stages, timeline and charts. A stage has the same number in all three."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.utils import timezone
from django.utils.html import format_html

from apps.console.components import cells, signal_charts
from apps.console.components.time_charts import TimeAxis, TimeMark
from apps.core.approval_requests import MAX_COMMENT_LENGTH
from apps.core.rendering.sections import Button, Chart, Section
from apps.core.states import Colour
from apps.incidents import periods
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Cause, Incident, IncidentState
from apps.incidents.response import selectors as incident_selectors
from apps.incidents.response import timeline
from apps.incidents.response.timeline import TimelineEntry

_STATE_BY_EVENT = {f"incident.{state}": state for state in IncidentState}
_STATE_BY_EVENT["incident.opened"] = IncidentState.CONTAINING
_USUAL_STATES = [IncidentState.CONTAINING, IncidentState.RECOVERING, IncidentState.VERIFIED, IncidentState.CLOSED]
_COLOURS = {"change": Colour.INFO, "alert": Colour.WARNING, "response": Colour.DANGER, "recovery": Colour.SUCCESS}
_ENTRIES_BEFORE_OPENING = 5


class Stage(NamedTuple):
    state: IncidentState
    entry: TimelineEntry | None
    """None if the stage has not been reached."""


@dataclass
class IncidentProgress(Section):
    template = "console/sections/incident_progress.html"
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
        return sum(stage.entry is not None for stage in self.stages)


@dataclass
class IncidentTimeline(Section):
    template = "console/sections/incident_timeline.html"
    earlier: Sequence[str]
    items: Sequence[str]
    charts: Sequence[Chart]
    charts_note: str
    note_url: str
    max_note_length = MAX_COMMENT_LENGTH


def get_stages(incident: Incident, entries: Sequence[TimelineEntry]) -> list[Stage]:
    state = IncidentState(incident.state)
    ahead = _USUAL_STATES[_USUAL_STATES.index(state) + 1 if state in _USUAL_STATES else 1 :]
    reached = [Stage(_STATE_BY_EVENT[entry.kind], entry) for entry in entries if entry.kind in _STATE_BY_EVENT]
    return reached + [Stage(later, None) for later in ahead]


def build_timeline(incident: Incident, entries: Sequence[TimelineEntry], *, can_note: bool) -> IncidentTimeline:
    entered = [entry for entry in entries if entry.kind in _STATE_BY_EVENT]
    numbers = {entry.event: str(number) for number, entry in enumerate(entered, 1)}
    opening = entries.index(entered[0]) if entered else 0
    folded = opening - _ENTRIES_BEFORE_OPENING if opening > _ENTRIES_BEFORE_OPENING + 1 else 0
    charts, about = _build_charts(incident, [TimeMark(entry.at.timestamp(), numbers[entry.event]) for entry in entered])
    earlier, rest = (list(_render_entries(part, numbers)) for part in (entries[:folded], entries[folded:]))
    note_url = cells.object_url(incident, "note") if can_note else ""
    return IncidentTimeline("Timeline", earlier, rest, charts, about, note_url)


def _render_entries(entries: Sequence[TimelineEntry], numbers: dict[int, str]) -> Iterator[str]:
    day = None
    for entry in entries:
        # Backticks in a user's own text are not markup.
        text = entry.text if entry.actor else cells.code_spans(entry.text)
        yield format_html(
            '<li data-key="{}" class="ll-{} ll-of-{}"><time datetime="{}">{}<small>{}</small></time><i>{}</i>'
            "<div><b>{}</b> {}<p>{}</p>{}</div></li>",
            entry.event,
            _COLOURS.get(entry.part, Colour.NEUTRAL),
            entry.part,
            entry.at.isoformat(timespec="seconds"),
            f"{entry.at:%H:%M:%S}",
            "" if entry.at.date() == day else f"{entry.at:%Y-%m-%d}",
            numbers.get(entry.event, ""),
            entry.part.capitalize(),
            format_html('<span class="ll-note">by {}</span>', entry.actor) if entry.actor else "",
            text,
            format_html("<small>{}</small>", timeline.format_figures(entry.figures)) if entry.figures else "",
        )
        day = entry.at.date()


def _build_charts(incident: Incident, marks: Sequence[TimeMark]) -> tuple[list[Chart], str]:
    end = incident.closed_at or timezone.now()
    series = incident_selectors.get_chart_series(FleetSnapshot(end), incident)
    if not any(series.values()):
        return [], "There is no reading from its time."
    host = {name: points for name, points in series.items() if name.startswith("host ")}
    classes = {name.removeprefix("class "): points for name, points in series.items() if name not in host}
    busiest = dict(sorted(classes.items(), key=lambda item: -len(item[1]))[: signal_charts.MAX_SUBJECTS])
    shown = {name: points for name, points in classes.items() if name in busiest}
    opened = incident.opened_at.timestamp() - periods.to_seconds(periods.EMERGENCY)
    axis = TimeAxis(min(opened, *(points[0]["at"] for points in series.values() if points)), end.timestamp(), marks)
    host_signals = [signal_charts.MEMORY] if host else []
    if host and incident.cause in (Cause.LEAK, Cause.MEMORY):
        host_signals.append(signal_charts.RESIDUAL)
    class_signals = signal_charts.QUEUE, signal_charts.QUEUE_AGE, signal_charts.THROUGHPUT, signal_charts.P95
    charts = [
        *(signal.draw(host, axis) for signal in host_signals),
        signal_charts.RUNNING.draw(host or shown, axis),
        *(signal.draw(shown, axis) for signal in class_signals),
        signal_charts.CLOSE_TIME.draw(host or shown, axis),
    ]
    about = "Numbers mark its stages. A gap is a time with no reading: a class had no job, or a host was silent."
    if host:
        about += " A class's lines are for the whole fleet."
    if left_out := len(classes) - len(shown):
        about += f" Classes left out, as the least busy: {left_out}."
    return charts, about
