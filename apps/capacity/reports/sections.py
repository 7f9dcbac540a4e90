"""A measurement as facts, charts and tables, which the console and the HTML file each put in their own frame."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from apps.capacity.evidence import Cause, Distribution, Evidence, Step
from apps.capacity.measurement import analysis
from apps.capacity.models import Measurement
from apps.capacity.reports import charts
from apps.core.units import MB

NOTHING = "—"
_PHASES = {
    "queued": "Queue wait",
    "total": "Total",
    "context": "Context",
    "navigation": "Navigation",
    "work": "Work",
    "close": "Close",
    "outside": "Route and site",
    "connect": "Connect",
    "response": "Response",
}
_CAUSES = {
    Cause.CPU: "CPU",
    Cause.HOST: "The host",
    Cause.SITE: "The site",
    Cause.ROUTE: "The route",
    Cause.NONE: "None was found",
}


@dataclass
class Exhibit:
    kind: ClassVar[str]
    title: str


@dataclass
class Figures(Exhibit):
    kind = "figures"
    values: Mapping[str, object]
    note: str = ""


@dataclass
class Grid(Exhibit):
    kind = "grid"
    rows: Sequence[Mapping[str, object]]
    """At least one, and all with the same headings."""
    note: str = ""
    is_folded: bool = False


@dataclass
class Remarks(Exhibit):
    kind = "remarks"
    lines: Sequence[str]


@dataclass
class Drawing(Exhibit):
    kind = "drawing"
    charts: Sequence[charts.Chart]


def format_percent(share: float | None) -> str:
    return NOTHING if share is None else f"{round(share * 100, 1):g}%"


def _size(size: float | None) -> str:
    if size is None:
        return NOTHING
    return f"{size / MB:,.0f} MB" if size >= 10 * MB else f"{size / MB:.2f} MB"


def _flow(bytes_per_s: float | None) -> str:
    return NOTHING if bytes_per_s is None else f"{_size(bytes_per_s)}/s"


def _seconds(seconds: float | None) -> str:
    return NOTHING if seconds is None else f"{round(seconds, 2):g} s"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or NOTHING


def _result(step: Step) -> str:
    return f"Failed: {analysis.describe_miss(step.missed)}" if step.missed else "Held"


def _milliseconds(times: Distribution | None) -> dict[str, str]:
    names = {"Mean": "mean", "p50": "p50", "p95": "p95", "p99": "p99", "Maximum": "max"}
    return {label: f"{getattr(times, name):,.0f}" if times else NOTHING for label, name in names.items()}


def _in_brief(step: Step, phase: str = "total") -> dict[str, str]:
    times = step.phases_ms.get(phase)
    return {"Jobs/s": f"{step.jobs_per_s:.2f}", "p95": _seconds(times.p95 / 1000 if times else None)}


def build_summary(measurement: Measurement, change: tuple[int, int] | None = None) -> Iterator[Exhibit]:
    """What an approver decides by. `change` is as for the charts."""
    evidence = measurement.evidence
    if not measurement.mix:
        yield Drawing("Against concurrency", charts.draw_measurement_charts(evidence, change))
    yield from _findings(evidence)
    if evidence.together:
        shares = {name: {"Class": name, "Share": format_percent(share)} for name, share in measurement.mix.items()}
        rows = [shares[name] | _offered(it) for name, it in evidence.together.items()]
        yield Grid("Together", rows, "Each class at a fixed arrival rate, all at the same time.")
    if evidence.steps:
        rows = [_step(it) for it in sorted(evidence.steps, key=lambda it: it.concurrency)]
        yield Grid("Steps", rows, "Jobs/s counts only jobs that completed correctly.")
    for title, lines in (("Left out", evidence.left_out), ("Notes", evidence.notes)):
        if lines:
            yield Remarks(title, lines)


def build_details(measurement: Measurement) -> Iterator[Exhibit]:
    evidence = measurement.evidence
    if evidence.layouts:
        rows = [_step(it) for it in evidence.layouts]
        yield Grid("Layouts", rows, "The same concurrency, with different numbers of contexts per group.")
    if evidence.fixed_rate:
        note = "Jobs arrive whatever became of the earlier ones, and p95 includes the queue wait. The last row counts."
        yield Grid("Fixed arrival rate", [_offered(it) for it in evidence.fixed_rate], note)
    yield from _soak(evidence)
    yield from _lifecycle(evidence)
    yield _conditions(measurement, evidence)
    yield from _of_every_load(evidence)


def _findings(evidence: Evidence) -> Iterator[Figures]:
    if found := evidence.recommendation:
        yield Figures(
            "Recommendation",
            {
                "Limit per host": found.per_host,
                "Limit per group": found.per_group,
                "Ceiling for the whole fleet": found.ceiling or "none",
                "Share of a host, beside other classes": f"1/{found.carried} for each job",
                "Throughput, with every slot busy": f"{found.jobs_per_s:.2f} jobs/s",
                "Confirmed arrival rate": f"{found.confirmed_rate:.2f} jobs/s",
                "Time of a job": f"mean {_seconds(found.mean_s)}, p95 {_seconds(found.p95_s)}",
                "Memory": f"{_size(found.rest_bytes)} at rest, {_size(found.slot_bytes)} a job",
                **{f"Suggested timeout of a {name}": _seconds(it) for name, it in found.timeouts_s.items()},
            },
            found.margin,
        )
    if bottleneck := evidence.bottleneck:
        values = {
            "Cause": _CAUSES.get(bottleneck.cause, bottleneck.cause.capitalize()),
            "More hosts": "do not help" if bottleneck.cause.is_outside_host else "add throughput",
        }
        yield Figures("Bottleneck", values, bottleneck.explanation)


def _step(step: Step) -> dict[str, object]:
    return {
        "At once": step.concurrency,
        "Per group": step.per_group,
        "Groups": step.groups,
        **_in_brief(step),
        "Failures": _counts(step.failures),
        "CPU": format_percent(step.usage.cpu),
        "PSS at peak": _size(step.usage.pss_at_peak_bytes),
        "Available at peak": _size(step.usage.available_at_peak_bytes),
        "Result": _result(step),
    }


def _offered(step: Step) -> dict[str, object]:
    assert step.arrivals is not None
    counts = {it.capitalize(): getattr(step.arrivals, it) for it in ("offered", "started", "completed", "dropped")}
    rate = {"Limit": step.concurrency, "Arrival rate": f"{step.arrivals.rate:.2f} jobs/s"}
    return {**rate, **counts, **_in_brief(step, "response"), "Result": _result(step)}


def _soak(evidence: Evidence) -> Iterator[Grid]:
    soak = evidence.soak
    if not soak.rounds:
        return
    residual = dict(enumerate(soak.residual_bytes, 1))
    rows = [
        {
            "Round": number,
            **_in_brief(it),
            "Close, p50 (ms)": _milliseconds(it.phases_ms.get("close"))["p50"],
            "Residual memory": _size(residual.get(number)),
            "Result": _result(it),
        }
        for number, it in enumerate(soak.rounds, 1)
    ]
    memory, close = soak.residual_growth_bytes_per_job, soak.close_growth
    growth = [
        memory and f"Residual memory kept growing, by {_size(memory)} a job.",
        close and f"The close time kept growing, to {close:g} times as long.",
    ]
    yield Grid("Soak", rows, " ".join(it for it in growth if it))
    cuts = [
        {
            "Round": number,
            "Cancelled": it.cuts.cancelled,
            "Timed out": it.cuts.timed_out,
            "Leases and storage": "Released" if it.cuts.released else "Not released",
            **_milliseconds(it.cuts.close_ms),
        }
        for number, it in enumerate(soak.rounds, 1)
        if it.cuts
    ]
    if cuts:
        yield Grid("Jobs stopped on purpose", cuts, "The times are those of closing their contexts, in milliseconds.")


def _lifecycle(evidence: Evidence) -> Iterator[Figures]:
    life = evidence.lifecycle
    values = {
        "Launch of a browser": _seconds(life.launch_s),
        "First job, cold": _seconds(life.cold_job_s),
        "A job, warm": _seconds(life.warm_job_s),
        "Idle period": _seconds(life.idle_s),
        "CPU when idle": format_percent(life.cpu_when_idle),
        "First job after it": _seconds(life.job_after_idle_s),
        "Shutdown": _seconds(life.shutdown_s),
    }
    if set(values.values()) != {NOTHING}:
        yield Figures("Lifecycle", values)


def _conditions(measurement: Measurement, evidence: Evidence) -> Figures:
    names = {cause: it["name"] for cause, it in measurement.conditions.items()}
    began, ended = measurement.started_at, measurement.finished_at
    return Figures(
        "Conditions",
        {
            "Release": measurement.release.name,
            "OS image": measurement.os_image or NOTHING,
            "Host": f"{measurement.host}, in {measurement.region}",
            "Host shape": measurement.shape,
            "Network class": measurement.network_class or NOTHING,
            "Representative job": names["representative"],
            **{it.capitalize(): names[it] for it in ("profile", "route", "isolation")},
            "Objective for p95": _seconds(evidence.objectives.p95_s),
            "Objective for success": format_percent(evidence.objectives.success_rate),
            "The host's memory": _size(evidence.memory_bytes),
            "Margin of memory": format_percent(evidence.margin_share),
            "Emergency threshold": format_percent(evidence.emergency_memory),
            "Date": f"{began or measurement.created_at:%Y-%m-%d %H:%M} UTC",
            "Period": _seconds(round((ended - began).total_seconds()) if began and ended else None),
        },
    )


def _loads(evidence: Evidence) -> Iterator[tuple[str, Step]]:
    yield from ((f"Step of {it.concurrency}", it) for it in evidence.steps)
    yield from ((f"Layout of {it.per_group} per group", it) for it in evidence.layouts if it not in evidence.steps)
    yield from ((f"Fixed rate at {it.concurrency}", it) for it in evidence.fixed_rate)
    yield from ((f"Soak, round {number}", it) for number, it in enumerate(evidence.soak.rounds, 1))
    yield from ((f"Together: {name}", it) for name, it in evidence.together.items())


def _of_every_load(evidence: Evidence) -> Iterator[Grid]:
    if not (loads := list(_loads(evidence))):
        return
    observed = [
        {
            "Load": name,
            "Observed for": _seconds(it.seconds),
            "Busy slots": f"{it.busy:.1f}",
            "Completed": it.completed,
            "Spread": format_percent(it.spread),
            "Failures": _counts(it.failures),
            "Error codes": _counts(it.error_codes),
        }
        for name, it in loads
    ]
    note = "In the order in which they ran. Spread is how far a load's two halves differed."
    yield Grid("Jobs of every load", observed, note, is_folded=True)
    usage = [
        {
            "Load": name,
            "Available at rest": _size(it.usage.available_at_rest_bytes),
            "Available at peak": _size(it.usage.available_at_peak_bytes),
            "PSS at rest": _size(it.usage.pss_at_rest_bytes),
            "PSS at peak": _size(it.usage.pss_at_peak_bytes),
            "CPU": format_percent(it.usage.cpu),
            "CPU of others": format_percent(it.usage.cpu_of_others),
            "CPU pressure": format_percent(it.usage.cpu_pressure),
            "Open files": it.usage.open_files,
            "Processes free at peak": it.usage.pids.available_at_peak if it.usage.pids else "No limit",
            "Disk free": _size(it.usage.disk_free_bytes),
            "Disk": _flow(it.usage.disk_bytes_per_s),
            "Network": _flow(it.usage.network_bytes_per_s),
        }
        for name, it in loads
    ]
    yield Grid("The host under every load", usage, is_folded=True)
    for phase, label in _PHASES.items():
        if rows := [{"Load": name} | _milliseconds(it.phases_ms[phase]) for name, it in loads if phase in it.phases_ms]:
            yield Grid(f"Phase: {label.lower()} (ms)", rows, is_folded=True)
