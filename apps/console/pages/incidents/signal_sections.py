"""Sections for class and host pages: incident and alert banners, why jobs wait, and the last hour's signals."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from django.contrib.auth.models import User
from django.db.models import Q
from django.utils import timezone

from apps.console.components import cells, signal_charts
from apps.console.components.time_charts import TimeAxis
from apps.console.pages.incidents import incident_forms
from apps.console.pages.jobs import waterfall
from apps.core.rendering.sections import Banner, Button, Charts, Facts, Row, Section, Table
from apps.core.states import Colour, Mode
from apps.fleet.models import Host, Level
from apps.incidents.alerts import services as alert_services
from apps.incidents.diagnosis import selectors as diagnosis_selectors
from apps.incidents.diagnosis.bottlenecks import Diagnosis
from apps.incidents.metrics import history
from apps.incidents.metrics.aggregates import QUANTILES, Aggregate
from apps.incidents.models import AlertKind, IncidentState, Reading, Scope
from apps.incidents.response import selectors as incident_selectors
from apps.jobs import controls
from apps.policies.models import WorkloadClass

WATCHES = "incident alert clock"
_HOUR = timedelta(hours=1)
_MIN_CHART_SPAN_S = 600
_CLASS_CHARTS = [signal_charts.THROUGHPUT, signal_charts.P95, signal_charts.QUEUE, signal_charts.QUEUE_AGE]
_HOST_CHARTS = [signal_charts.MEMORY, signal_charts.CPU, signal_charts.RESIDUAL, signal_charts.RUNNING]
_PHASES = {
    "queued": "In the queue",
    "identity_wait": "Waiting for its identity",
    **waterfall.PHASES,
    "identity_hold": "Holding its identity",
    "run": "A whole attempt",
    "total": "A job that succeeded, with queueing",
}


@dataclass
class WhyJobsWait(Section):
    template = "console/sections/why_jobs_wait.html"
    diagnosis: Diagnosis

    def shares(self) -> list[tuple[str, str, str]]:
        return [(f"{share.share:.0%}", share.what, cells.code_spans(share.advice)) for share in self.diagnosis.shares]


def mode_labels(mode: Mode, levels: Collection[str]) -> str:
    """Return labels for the mode and the strictest incident restraint, since the mode alone may look healthy."""
    strictest = [level for level in Level if level in levels][-1:]
    return cells.spaced(cells.state(mode), *map(cells.state, strictest))


def incident_buttons(user: User, scope: Host | WorkloadClass) -> Iterator[Button]:
    if scope.mode != Mode.RETIRED and controls.can_control(user, scope):
        yield Button("Open an incident", incident_forms.get_open_url(scope))


def incident_banners(workload_class: WorkloadClass) -> Iterator[Banner]:
    """Yield a banner for each open incident of the class, or of a host that ran it."""
    related = Q(workload_class=workload_class) | Q(affected=workload_class)
    for incident in incident_selectors.get_open_incidents().filter(related).defer("history").distinct():
        state = IncidentState(incident.state)
        text = cells.spaced("When it opened:", incident.summary, cells.link(incident, "See what to do next."))
        yield Banner(f"{incident}: {incident.title}", text, state.colour, f"Now: {state.label.lower()}.")


def alert_banners(scope: Host | WorkloadClass) -> Iterator[Banner]:
    """Yield a banner for each open alert that is not part of an incident."""
    related = Q(host=scope) if isinstance(scope, Host) else Q(workload_class=scope)
    for alert in alert_services.get_open_alerts().filter(related, incident=None):
        text = cells.spaced(alert.summary, cells.link(alert, "See what to do."))
        yield Banner(f"{alert}: {AlertKind(alert.kind).label}", text, Colour.WARNING)


def class_sections(workload_class: WorkloadClass) -> Iterator[Section]:
    yield WhyJobsWait("Why jobs wait", diagnosis_selectors.get_diagnosis(workload_class))
    if not (readings := _read_last_hour(Scope.CLASS, workload_class.name)):
        yield Table("The last hour", [], [], "It has had no job in the last hour. Try a job to see its signals.")
        return
    yield _build_charts(workload_class.name, readings, _CLASS_CHARTS)
    figures = Aggregate.from_readings(readings)
    yield _outcome_facts(figures)
    times = figures.get_percentiles_s()
    rows = [
        Row(phase, [_PHASES.get(phase, phase), *(cells.duration(seconds or 0) for seconds in times[phase].values())])
        for phase in sorted(times, key=[*_PHASES, *times].index)
    ]
    yield Table("Phases, in the last hour", ["Phase", *QUANTILES], rows, "No attempt has ended yet.")


def host_section(host: Host) -> Section:
    if not (readings := _read_last_hour(Scope.HOST, host.name)):
        return Table("The last hour", [], [], "There is no reading of the last hour. A host is read while it runs.")
    return _build_charts(host.name, readings, _HOST_CHARTS)


def _read_last_hour(scope: Scope, subject: str) -> list[Reading]:
    now = timezone.now()
    return history.get_readings_between(scope, subject, now - _HOUR, now)


def _build_charts(subject: str, readings: Sequence[Reading], signals: Sequence[signal_charts.SignalChart]) -> Charts:
    points = [signal_charts.to_point(reading) for reading in readings]
    # Round to whole minutes, or every rendering would move every line.
    end = 60 * math.ceil(timezone.now().timestamp() / 60)
    axis = TimeAxis(min(points[0]["at"], end - _MIN_CHART_SPAN_S), end)
    minutes = round((axis.end - axis.start) / 60)
    title = "The last hour" if minutes >= 59 else f"The last {minutes} minutes"
    return Charts(title, [signal.draw({subject: points}, axis) for signal in signals])


def _outcome_facts(figures: Aggregate) -> Facts:
    def by_kind(prefix: str) -> str:
        counts = [(name, times) for name, times in figures.counts.most_common() if name.startswith(prefix)]
        return cells.stacked(cells.with_note(f"{times:,}", name.removeprefix(prefix)) for name, times in counts)

    facts = {
        "Admitted": f"{figures.counts['admitted']:,}",
        "Succeeded": f"{figures.counts['completed:succeeded']:,}",
        "Retried": f"{figures.counts['retries']:,}",
        "Cancelled": f"{figures.counts['completed:cancelled']:,}",
        "Failed or expired, by kind": by_kind("failed:"),
        "Refused, by code": by_kind("refused:"),
    }
    return Facts("Jobs, in the last hour", facts)
