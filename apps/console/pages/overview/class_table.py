"""How each class is doing, for the overview."""

from django.utils import timezone
from django.utils.html import format_html

from apps.capacity.models import LimitRequest
from apps.console.components import cells, sparklines
from apps.console.components.sections import Button, Row, Table
from apps.core.rendering.formats import pluralize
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


def _name_cell(it: ClassStatus) -> str:
    lines = [cells.link(it.workload_class)]
    if it.workload_class.mode != Mode.SERVING:
        lines.append(cells.state(Mode(it.workload_class.mode)))
    if it.restraint:
        lines.append(cells.state(it.restraint))
    if it.failed:
        failed = cells.filtered_url(Job, {"class": it.workload_class, "state": "failed"})
        lines.append(cells.anchor(failed, cells.label(f"{it.failed:,} failed or expired", Colour.DANGER)))
    if it.refused:
        lines.append(cells.label(f"{it.refused:,} refused", Colour.WARNING))
    return cells.stacked(lines)


def _running_cell(it: ClassStatus) -> str:
    """The line is the limit now. What lies past it is the part of the normal limit that is held back."""
    whole = max(it.running, it.normal_limit, 1)
    gauge = format_html(
        '<span class="ll-load"><span style="width: {}%"></span><i style="left: {}%"></i></span>',
        100 * it.running // whole,
        min(100, 100 * it.limit // whole),
    )
    usual = cells.with_note("", f"{it.normal_limit} at full strength") if it.limit < it.normal_limit else ""
    return cells.joined(
        [_figure_cell(it.running, cells.joined([f"of {it.limit}", cells.state(it.basis)], " "), gauge), usual], ""
    )


def _wait_reason_cell(it: ClassStatus, asked: LimitRequest | None) -> str:
    if it.why.shares:
        first, advice = it.why.shares[0], cells.code_spans(it.why.advice)
        if asked and first.cause in (Bottleneck.SLOTS, Bottleneck.SITE) and not first.subject:
            advice = cells.joined(["Measured:", cells.link(asked), "waits for approval."], " ")
        lines = [it.why.headline, cells.with_note("", advice)]
    elif it.scheduled and not it.queued:
        lines = [cells.with_note("", f"{pluralize(it.scheduled, 'job')} scheduled for later.")]
    else:
        return cells.NOTHING
    return format_html('<div class="ll-why">{}</div>', cells.stacked(lines))


def _build_row(it: ClassStatus, asked: LimitRequest | None, start: float, end: float) -> Row:
    points = [(reading.span_s, history.to_chart_point(reading)) for reading in it.readings]

    def line(signal: str, title: str, least_top: float, *, rests: bool = True) -> str:
        if rests:
            drawn = sparklines.fill_gaps_with_zero(
                [(at["at"], span, at.get(signal, 0)) for span, at in points], start, end
            )
        else:
            drawn = [(at["at"], at[signal]) for _, at in points if signal in at]
        return sparklines.draw(drawn, start, end, f"The trend of {title}", least_top)

    queued = cells.filtered_url(Job, {"class": it.workload_class, "state": "queued"})
    depth = cells.anchor(queued, f"{it.queued:,}") if it.queued else 0
    oldest = f"oldest {cells.format_duration(round(it.queue_age_s))}" if it.queue_age_s >= 1 else ""
    p95 = cells.NOTHING
    if it.p95_s is not None:
        objective = it.workload_class.objective_p95_s
        value, note = (
            cells.format_duration(it.p95_s),
            f"objective {cells.format_duration(objective)}" if objective else "",
        )
        if objective and it.p95_s > objective:
            value = format_html('<span class="ll-warning" style="color: var(--ll-ink)">{}</span>', value)
            note = f"over its {cells.format_duration(objective)} objective"
        p95 = _figure_cell(value, note, line("total_p95_s", "p95", objective or 0.1, rests=False))
    queue = _figure_cell(depth, oldest, line("queued", "the queue", 10))
    throughput = _figure_cell(format_rate(it.jobs_per_s), "jobs/s", line("jobs_per_s", "throughput", 0.5))
    return Row(
        it.workload_class.pk, [_name_cell(it), _running_cell(it), queue, throughput, p95, _wait_reason_cell(it, asked)]
    )


def build_table(status: FleetStatus, pending: list[LimitRequest]) -> Table:
    now = timezone.now().timestamp()
    # A limit for a candidate would not shorten today's queue.
    asked = {
        it.measurement.workload_class_id: it for it in pending if it.measurement.release.state == ReleaseState.ACTIVE
    }
    rows = [_build_row(it, asked.get(it.workload_class.pk), now - status.window_s, now) for it in status.classes]
    notes = [f"Lines, rates and counts cover the last {cells.format_duration(status.window_s)}."]
    notes += [text for basis, text in _BASIS_NOTES.items() if any(it.basis == basis for it in status.classes)]
    buttons = [Button("All jobs", cells.url(Job))]
    return Table("Classes", _HEADINGS, rows, "No class has a route.", buttons, cells.with_note("", " ".join(notes)))
