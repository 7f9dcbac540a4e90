"""A measurement's report as sections, which the console, the HTML export and the terminal all show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from apps.capacity import conditions
from apps.capacity.evidence import Cause, Distribution, Evidence, Lifecycle, Recommendation, Soak, Step
from apps.capacity.measurement import analysis
from apps.capacity.models import Measurement, MeasurementState
from apps.capacity.reports import charts
from apps.core.rendering.formats import format_utc, pluralize
from apps.core.rendering.sections import NOTHING, Banner, Charts, Facts, Highlight, Section, Table
from apps.core.states import Colour
from apps.core.units import MB
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Limit
from apps.jobs.trials import settling
from apps.jobs.warning_codes import NOT_SETTLED

_PHASE_LABELS = {
    "queued": "queue wait",
    **{phase: phase for phase in ("total", "context", "navigation", "work", "close")},
    "outside": "route and site",
    "connect": "connect",
    "response": "response",
}
_CAUSE_LABELS = {
    Cause.CPU: "CPU",
    Cause.HOST: "The host",
    Cause.SITE: "The site",
    Cause.ROUTE: "The route",
    Cause.NONE: "None was found",
}


def build_title(measurement: Measurement) -> str:
    quick = " (quick)" if measurement.quick else ""
    return f"{measurement} of {measurement.workload_class}: {measurement.state}{quick}"


def build_outcome(measurement: Measurement) -> Iterator[Banner]:
    """Yield the result in one sentence, or the progress so far, and a warning if the evidence is stale."""
    state = MeasurementState(measurement.state)
    if recommended := measurement.evidence.recommendation:
        text = f"{describe_limit(recommended)}, for {recommended.jobs_per_s:.2f} jobs/s"
        note = "More hosts would not raise the ceiling for the whole fleet." if recommended.ceiling else ""
        yield Banner("Recommended limit", text, state.colour, note)
    elif state == MeasurementState.CONCLUSIVE:
        yield Banner("The classes hold together", "Each ran at the limit that was measured for it alone.", state.colour)
    else:
        title = f"{state.label}: it recommends nothing{'' if measurement.has_ended else ' yet'}"
        yield Banner(title, measurement.progress, state.colour)
    yield from build_stale_banner(conditions.find_changes(measurement), "This evidence is stale")


def build_stale_banner(changes: Sequence[conditions.ConditionChange], title: str, note: str = "") -> Iterator[Banner]:
    if changes:
        text = "\n".join(change.message for change in changes)
        yield Banner(title, text, Colour.WARNING, f"{note} Stale evidence supports no new approval.".strip())


def build_findings(measurement: Measurement, change: tuple[int, int] | None = None) -> Iterator[Section]:
    """Yield the charts, the recommendation and the bottleneck. `change` is a request's old and new limit."""
    evidence = measurement.evidence
    if not measurement.mix:
        yield Charts("Against concurrency", charts.draw_measurement_charts(evidence, change))
    if recommended := evidence.recommendation:
        values = {
            "Limit per host": recommended.per_host,
            "Limit per group": recommended.per_group,
            "Ceiling for the whole fleet": recommended.ceiling or "none",
            "Share of a host, beside other classes": f"1/{recommended.carried} for each job",
            "Throughput, with every slot busy": f"{recommended.jobs_per_s:.2f} jobs/s",
            "Confirmed arrival rate": f"{recommended.confirmed_rate:.2f} jobs/s",
            "Time of a job": f"mean {_format_seconds(recommended.mean_s)}, p95 {_format_seconds(recommended.p95_s)}",
            "Memory": f"{_format_size(recommended.rest_bytes)} at rest, {_format_size(recommended.slot_bytes)} a job",
            **{f"Suggested timeout of a {name}": f"{seconds} s" for name, seconds in recommended.timeouts_s.items()},
        }
        yield Facts("Recommendation", values, recommended.margin)
    if bottleneck := evidence.bottleneck:
        values = {
            "Cause": _CAUSE_LABELS.get(bottleneck.cause, bottleneck.cause.capitalize()),
            "More hosts": "do not help" if bottleneck.cause.is_outside_host else "add throughput",
        }
        yield Facts("Bottleneck", values, bottleneck.explanation)


def build_steps(measurement: Measurement) -> Iterator[Section]:
    """Yield the table of steps, or of the classes that ran together, and the run's caveats."""
    evidence = measurement.evidence
    if evidence.together:
        rows = [
            {"Class": name, "Share": format_percent(measurement.mix[name]), **_build_fixed_rate_row(step)}
            for name, step in evidence.together.items()
        ]
        footer = "Each class at a fixed arrival rate, all at the same time."
        yield Table.from_dicts("Together", rows, footer, minor_columns=["Share", "Jobs/s"])
    if evidence.steps:
        limit = evidence.recommendation and evidence.recommendation.per_host
        steps = sorted(evidence.steps, key=lambda step: step.concurrency)
        rows = [_build_step_row(step, is_recommended=step.concurrency == limit) for step in steps]
        footer = "Jobs/s counts only jobs that completed correctly."
        yield Table.from_dicts("Steps", rows, footer, minor_columns=["Groups x contexts", "PSS at peak"])
    unsettled = [(name, step.error_codes.get(NOT_SETTLED, 0)) for name, step in _list_loads(evidence)]
    if total := sum(count for _, count in unsettled):
        where = " ".join(f"{name}: {pluralize(count, 'job')}." for name, count in unsettled if count)
        yield Banner("Pages that did not settle", settling.describe_failures(total), note=where)
    for title, lines in (("Left out", evidence.left_out), ("Notes", evidence.notes)):
        if lines:
            yield Banner(title, "\n".join(lines))


def build_details(measurement: Measurement) -> Iterator[Section]:
    """Yield the parts that follow the steps, the conditions, and folded tables with every load's figures."""
    evidence = measurement.evidence
    if evidence.layouts:
        best = evidence.recommendation and (evidence.recommendation.per_host, evidence.recommendation.per_group)
        rows = [_build_step_row(step, (step.concurrency, step.per_group) == best) for step in evidence.layouts]
        footer = "The same concurrency, with different numbers of contexts per group."
        yield Table.from_dicts("Layouts", rows, footer, minor_columns=["At once", "PSS at peak"])
    if evidence.fixed_rate:
        rows = [_build_fixed_rate_row(step) for step in evidence.fixed_rate]
        note = "Jobs arrive whatever became of the earlier ones, and p95 includes the queue wait. The last row counts."
        yield Table.from_dicts("Fixed arrival rate", rows, note, minor_columns=["Jobs/s"])
    yield from _build_soak(evidence.soak)
    yield from _build_lifecycle(evidence.lifecycle)
    yield _build_conditions(measurement, evidence)
    yield from _build_folded_tables(evidence)


def describe_limit(limit: Limit | EffectiveLimit | Recommendation) -> str:
    return describe_limit_json({"per_host": limit.per_host, "per_group": limit.per_group, "ceiling": limit.ceiling})


def describe_limit_json(limit: Mapping[str, Any]) -> str:
    ceiling = f", {limit['ceiling']} in the whole fleet" if limit.get("ceiling") else ""
    return f"{limit['per_host']} per host, {limit['per_group']} per group{ceiling}"


def describe_step(step: Step) -> str:
    """Summarise a step in one line, for progress output."""
    row = _build_step_row(step)
    text = "{At once} at once: {Jobs/s} jobs/s, p95 {p95}, CPU {CPU}, {Available at peak} available".format_map(row)
    return f"{text}; failed: {analysis.describe_miss(step.missed)}" if step.missed else text


def _build_step_row(step: Step, is_recommended: bool = False) -> dict[str, object]:
    return {
        "At once": step.concurrency,
        "Groups x contexts": f"{step.groups} x {step.per_group}",
        "Jobs/s": f"{step.jobs_per_s:.2f}",
        "p50": _format_percentile(step, "p50"),
        "p95": _format_percentile(step, "p95"),
        "Failures": _format_counts(step.failures),
        "CPU": format_percent(step.usage.cpu),
        "PSS at peak": _format_size(step.usage.pss_at_peak_bytes),
        "Available at peak": _format_size(step.usage.available_at_peak_bytes),
        "Result": Highlight("Recommended", Colour.SUCCESS) if is_recommended else _format_result(step),
    }


def _build_fixed_rate_row(step: Step) -> dict[str, object]:
    assert step.arrivals is not None
    return {
        "Limit": step.concurrency,
        "Arrival rate": f"{step.arrivals.rate:.2f} jobs/s",
        **{name.capitalize(): getattr(step.arrivals, name) for name in ("offered", "started", "completed", "dropped")},
        "Jobs/s": f"{step.jobs_per_s:.2f}",
        "p95": _format_percentile(step, "p95", "response"),
        "Result": _format_result(step),
    }


def _build_soak(soak: Soak) -> Iterator[Table]:
    residual_bytes = dict(enumerate(soak.residual_bytes, 1))
    rows = [
        {
            "Round": number,
            "Jobs/s": f"{step.jobs_per_s:.2f}",
            "p95": _format_percentile(step, "p95"),
            "Close, p50 (ms)": _format_distribution(step.phases_ms.get("close"))["p50"],
            "Residual memory": _format_size(residual_bytes.get(number)),
            "Result": _format_result(step),
        }
        for number, step in enumerate(soak.rounds, 1)
    ]
    growth = []
    if bytes_per_job := soak.residual_growth_bytes_per_job:
        growth.append(f"Residual memory kept growing, by {_format_size(bytes_per_job)} a job.")
    if soak.close_growth:
        growth.append(f"The close time kept growing, to {soak.close_growth:g} times as long.")
    if rows:
        yield Table.from_dicts("Soak", rows, " ".join(growth))
    stopped = [
        {
            "Round": number,
            "Cancelled": step.cuts.cancelled,
            "Timed out": step.cuts.timed_out,
            "Leases and storage": "Released" if step.cuts.released else Highlight("Not released", Colour.DANGER),
            **_format_distribution(step.cuts.close_ms),
        }
        for number, step in enumerate(soak.rounds, 1)
        if step.cuts
    ]
    if stopped:
        footer = "The times are those of closing their contexts, in milliseconds."
        yield Table.from_dicts("Jobs stopped on purpose", stopped, footer)


def _build_lifecycle(lifecycle: Lifecycle) -> Iterator[Facts]:
    values = {
        "Launch of a browser": _format_seconds(lifecycle.launch_s),
        "First job, cold": _format_seconds(lifecycle.cold_job_s),
        "A later job": _format_seconds(lifecycle.warm_job_s),
        "Idle period": _format_seconds(lifecycle.idle_s),
        "CPU when idle": format_percent(lifecycle.cpu_when_idle),
        "First job after it": _format_seconds(lifecycle.job_after_idle_s),
        "Shutdown": _format_seconds(lifecycle.shutdown_s),
    }
    if set(values.values()) != {NOTHING}:
        yield Facts("Lifecycle", values)


def _build_conditions(measurement: Measurement, evidence: Evidence) -> Facts:
    names = {cause: condition["name"] for cause, condition in measurement.conditions.items()}
    began, ended = measurement.started_at, measurement.finished_at
    values = {
        "Release": measurement.release.name,
        "OS image": measurement.os_image or NOTHING,
        "Host": f"{measurement.host}, in {measurement.region}",
        "Host shape": measurement.shape,
        "Network class": measurement.network_class or NOTHING,
        "Representative job": names["representative"],
        **{cause.capitalize(): names[cause] for cause in ("profile", "route", "isolation")},
        "Objective for p95": _format_seconds(evidence.objectives.p95_s),
        "Objective for success": format_percent(evidence.objectives.success_rate),
        "The host's memory": _format_size(evidence.memory_bytes),
        "Margin of memory": format_percent(evidence.margin_share),
        "Emergency threshold": format_percent(evidence.emergency_memory),
        "Run": f"{'Quick' if measurement.quick else 'Full'}, for {measurement.requested_by}",
        "Date": format_utc(began or measurement.created_at),
        "Period": _format_seconds(round((ended - began).total_seconds()) if began and ended else None),
    }
    return Facts("Conditions", values)


def _list_loads(evidence: Evidence) -> list[tuple[str, Step]]:
    return [
        *((f"Step of {step.concurrency}", step) for step in evidence.steps),
        *((f"Layout of {step.per_group} per group", step) for step in evidence.layouts if step not in evidence.steps),
        *((f"Fixed rate at {step.concurrency}", step) for step in evidence.fixed_rate),
        *((f"Soak, round {number}", step) for number, step in enumerate(evidence.soak.rounds, 1)),
        *((f"Together: {name}", step) for name, step in evidence.together.items()),
    ]


def _build_folded_tables(evidence: Evidence) -> Iterator[Table]:
    if not (loads := _list_loads(evidence)):
        return
    rows = [
        {
            "Load": name,
            "Observed for": _format_seconds(step.seconds),
            "Busy slots": f"{step.busy:.1f}",
            "Completed": step.completed,
            **({"In a warm context": step.warm_jobs} if any(load.warm_jobs for _, load in loads) else {}),
            "Spread": format_percent(step.spread),
            "Failures": _format_counts(step.failures),
            "Error codes": _format_counts(step.error_codes),
        }
        for name, step in loads
    ]
    footer = "In the order in which they ran. Spread is how far a load's two halves differed."
    yield Table.from_dicts("Jobs of every load", rows, footer, is_folded=True)
    rows = [
        {
            "Load": name,
            "Available at rest": _format_size(step.usage.available_at_rest_bytes),
            "Available at peak": _format_size(step.usage.available_at_peak_bytes),
            "PSS at rest": _format_size(step.usage.pss_at_rest_bytes),
            "PSS at peak": _format_size(step.usage.pss_at_peak_bytes),
            "CPU": format_percent(step.usage.cpu),
            "CPU of others": format_percent(step.usage.cpu_of_others),
            "CPU pressure": format_percent(step.usage.cpu_pressure),
            "Open files": step.usage.open_files,
            "Processes free at peak": step.usage.pids.available_at_peak if step.usage.pids else "No limit",
            "Disk free": _format_size(step.usage.disk_free_bytes),
            "Disk": _format_size(step.usage.disk_bytes_per_s, "MB/s"),
            "Network": _format_size(step.usage.network_bytes_per_s, "MB/s"),
        }
        for name, step in loads
    ]
    yield Table.from_dicts("The host under every load", rows, is_folded=True)
    for phase, label in _PHASE_LABELS.items():
        timed = [(name, step.phases_ms[phase]) for name, step in loads if phase in step.phases_ms]
        if rows := [{"Load": name, **_format_distribution(times)} for name, times in timed]:
            yield Table.from_dicts(f"Phase: {label} (ms)", rows, is_folded=True)


def format_percent(share: float | None) -> str:
    return NOTHING if share is None else f"{round(share * 100, 1):g}%"


def _format_size(size: float | None, unit: str = "MB") -> str:
    return NOTHING if size is None else f"{size / MB:,.{0 if size >= 10 * MB else 2}f} {unit}"


def _format_seconds(seconds: float | None) -> str:
    return NOTHING if seconds is None else f"{round(seconds, 2):g} s"


def _format_percentile(step: Step, percentile: str, phase: str = "total") -> str:
    times = step.phases_ms.get(phase)
    return f"{getattr(times, percentile) / 1000:.2f} s" if times else NOTHING


def _format_distribution(times: Distribution | None) -> dict[str, str]:
    fields = {"Mean": "mean", "p50": "p50", "p95": "p95", "p99": "p99", "Maximum": "max"}
    return {label: f"{getattr(times, field):,.0f}" if times else NOTHING for label, field in fields.items()}


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or NOTHING


def _format_result(step: Step) -> str:
    return Highlight(f"Failed: {analysis.describe_miss(step.missed)}", Colour.DANGER) if step.missed else "Held"
