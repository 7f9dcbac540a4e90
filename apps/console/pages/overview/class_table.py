"""The overview's table of classes, with the load, queue, throughput and latency of each."""

from django.utils import timezone
from django.utils.html import format_html

from apps.capacity.models import LimitRequest
from apps.console.components import cells, sparklines
from apps.core.rendering.formats import pluralize
from apps.core.rendering.sections import Button, Row, Table
from apps.core.states import Colour, Mode
from apps.fleet.models import LimitBasis
from apps.incidents.diagnosis.bottlenecks import Bottleneck
from apps.incidents.metrics import history
from apps.incidents.status import ClassStatus, FleetStatus
from apps.jobs.models import Job
from apps.policies.models import ReleaseState

_HEADINGS = ["Class", "Running, of its limit", "Queue", "Throughput", "p95, with queueing", "Why jobs wait"]
_BASIS_NOTES = {
    LimitBasis.PROVISIONAL: "A provisional limit has not been measured and approved.",
    LimitBasis.STALE: "A stale limit was measured before something changed.",
}


def format_rate(jobs_per_s: float) -> str:
    return f"{jobs_per_s:,.0f}" if jobs_per_s >= 100 else f"{round(jobs_per_s, 1 if jobs_per_s >= 1 else 2):g}"


def _figure_cell(value: object, note: object, line: str) -> str:
    return format_html('<div class="ll-figure"><b>{}</b> <span class="ll-note">{}</span>{}</div>', value, note, line)


def _name_cell(status: ClassStatus) -> str:
    lines = [cells.link(status.workload_class)]
    if status.workload_class.mode != Mode.SERVING:
        lines.append(cells.state(Mode(status.workload_class.mode)))
    if status.restraint:
        lines.append(cells.state(status.restraint))
    if status.failed:
        failed = cells.filtered_url(Job, {"class": status.workload_class, "state": "failed"})
        lines.append(cells.anchor(failed, cells.label(f"{status.failed:,} failed or expired", Colour.DANGER)))
    if status.refused:
        lines.append(cells.label(f"{status.refused:,} refused", Colour.WARNING))
    return cells.stacked(lines)


def _running_cell(status: ClassStatus) -> str:
    """Draw running jobs as a gauge. The line marks the current limit, and the full width is the normal limit."""
    full_width = max(status.running, status.normal_limit, 1)
    gauge = format_html(
        '<span class="ll-load"><span style="width: {}%"></span><i style="left: {}%"></i></span>',
        100 * status.running // full_width,
        min(100, 100 * status.limit // full_width),
    )
    usual = cells.note(f"{status.normal_limit} at full strength") if status.limit < status.normal_limit else ""
    limit = cells.spaced(f"of {status.limit}", cells.state(status.basis))
    return cells.concat(_figure_cell(status.running, limit, gauge), usual)


def _wait_reason_cell(status: ClassStatus, pending_request: LimitRequest | None) -> str:
    if status.why.shares:
        first, advice = status.why.shares[0], cells.code_spans(status.why.advice)
        if pending_request and first.cause in (Bottleneck.SLOTS, Bottleneck.SITE) and not first.subject:
            advice = cells.spaced("Measured:", cells.link(pending_request), "waits for approval.")
        lines = [status.why.headline, cells.note(advice)]
    elif status.scheduled and not status.queued:
        lines = [cells.note(f"{pluralize(status.scheduled, 'job')} scheduled for later.")]
    else:
        return cells.NOTHING
    return format_html('<div class="ll-why">{}</div>', cells.stacked(lines))


def _build_row(status: ClassStatus, pending_request: LimitRequest | None, start: float, end: float) -> Row:
    points = [(reading.span_s, history.to_chart_point(reading)) for reading in status.readings]

    def sparkline(signal: str, title: str, min_y_max: float, *, gaps_are_zero: bool = True) -> str:
        if gaps_are_zero:
            spans = [(point["at"], span_s, point.get(signal, 0)) for span_s, point in points]
            drawn = sparklines.fill_gaps_with_zero(spans, start, end)
        else:
            drawn = [(point["at"], point[signal]) for _, point in points if signal in point]
        return sparklines.draw(drawn, start, end, f"The trend of {title}", min_y_max)

    queued = cells.filtered_url(Job, {"class": status.workload_class, "state": "queued"})
    depth = cells.anchor(queued, f"{status.queued:,}") if status.queued else 0
    oldest = f"oldest {cells.duration(round(status.queue_age_s))}" if status.queue_age_s >= 1 else ""
    p95 = cells.NOTHING
    if status.p95_s is not None:
        objective = status.workload_class.objective_p95_s
        value, note = (cells.duration(status.p95_s), f"objective {cells.duration(objective)}" if objective else "")
        if objective and status.p95_s > objective:
            value = format_html('<span class="ll-warning" style="color: var(--ll-ink)">{}</span>', value)
            note = f"over its {cells.duration(objective)} objective"
        p95 = _figure_cell(value, note, sparkline("total_p95_s", "p95", objective or 0.1, gaps_are_zero=False))
    queue = _figure_cell(depth, oldest, sparkline("queued", "the queue", 10))
    throughput = _figure_cell(format_rate(status.jobs_per_s), "jobs/s", sparkline("jobs_per_s", "throughput", 0.5))
    why = _wait_reason_cell(status, pending_request)
    return Row(status.workload_class.pk, [_name_cell(status), _running_cell(status), queue, throughput, p95, why])


def build_table(status: FleetStatus, pending: list[LimitRequest]) -> Table:
    now = timezone.now().timestamp()
    # Ignore requests for a candidate release, whose limit would not shorten today's queue.
    for_active = [request for request in pending if request.measurement.release.state == ReleaseState.ACTIVE]
    request_by_class = {request.measurement.workload_class_id: request for request in for_active}
    start = now - status.window_s
    rows = [_build_row(usage, request_by_class.get(usage.workload_class.pk), start, now) for usage in status.classes]
    notes = [f"Lines, rates and counts cover the last {cells.duration(status.window_s)}."]
    notes += [text for basis, text in _BASIS_NOTES.items() if any(usage.basis == basis for usage in status.classes)]
    buttons = [Button("All jobs", cells.url(Job))]
    return Table("Classes", _HEADINGS, rows, "No class has a route.", buttons, cells.note(" ".join(notes)))
