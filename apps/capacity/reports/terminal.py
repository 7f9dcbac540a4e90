"""Measurements, requests and limits for a person at a terminal."""

from collections.abc import Sequence

from rich.text import Text

from apps.capacity import conditions
from apps.capacity.evidence import Evidence, Recommendation, Step
from apps.capacity.measurement import analysis
from apps.capacity.models import Measurement, MeasurementState
from apps.core.rendering.terminal import JsonDocument, TerminalOutput, fact, line, table


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"


def _seconds(step: Step, figure: str, phase: str = "total") -> str:
    return f"{getattr(step.phases_ms[phase], figure) / 1000:.2f}" if phase in step.phases_ms else "-"


def _verdict(step: Step, *, is_recommended: bool = False) -> Text:
    if step.missed:
        return line(f"failed: {analysis.describe_miss(step.missed)}", "red")
    return line("<- recommended" if is_recommended else "", "bold green")


def describe_finished_steps(evidence: Evidence) -> list[str]:
    """A line for each step so far, in the order in which they ran."""
    # The first layout is a step that has been told already.
    steps = [*evidence.steps, *evidence.layouts[1:], *evidence.fixed_rate, *evidence.soak.rounds]
    return [
        f"  {it.concurrency} at once: {it.jobs_per_s:.2f} jobs/s, p95 {_seconds(it, 'p95')} s, CPU {it.usage.cpu:.0%}, "
        f"{_size(it.usage.available_at_peak_bytes)} available{f'; {_verdict(it)}' if it.missed else ''}"
        for it in steps
    ]


def render_measurement(it: Measurement) -> TerminalOutput:
    evidence = it.evidence
    recommended = evidence.recommendation if it.recommended_limit else None
    yield from _heading(it)
    yield from _tables(evidence, recommended)
    yield from _findings(evidence)
    yield from _conclusion(it, recommended)


def _heading(it: Measurement) -> TerminalOutput:
    was = {cause: condition["name"] for cause, condition in it.conditions.items()}
    period = (
        f", for {(it.finished_at - it.started_at).total_seconds():.0f} s" if it.finished_at and it.started_at else ""
    )
    yield line(f"{it} of {it.workload_class}: {it.state}{' (quick)' if it.quick else ''}", "bold")
    yield fact("Host", f"{it.host} in {it.region} ({it.shape})")
    yield fact("Release", f"{it.release} on {it.os_image}" if it.os_image else str(it.release))
    yield fact("Job", "{representative}; profile {profile}, route {route}, isolation {isolation}".format_map(was))
    yield fact("Date", f"{it.started_at or it.created_at:%Y-%m-%d %H:%M %Z}{period}")
    yield line()


def _figures(step: Step) -> list[object]:
    times = [_seconds(step, "p50"), _seconds(step, "p95")]
    usage = [f"{step.usage.cpu:.0%}", _size(step.usage.available_at_peak_bytes)]
    return [f"{step.jobs_per_s:.2f}", *times, sum(step.failures.values()), *usage]


def _arrivals(step: Step) -> list[object]:
    it = step.arrivals
    assert it is not None
    counts = [it.offered, it.started, it.completed, it.dropped]
    return [step.concurrency, f"{it.rate:.2f}", *counts, _seconds(step, "p95", "response"), _verdict(step)]


def _round(step: Step, residual_bytes: Sequence[int]) -> list[object]:
    cuts = [step.cuts.cancelled, step.cuts.timed_out, "yes" if step.cuts.released else "NO"] if step.cuts else ["-"] * 3
    residual = _size(residual_bytes[0]) if residual_bytes else "-"
    return [f"{step.jobs_per_s:.2f}", _seconds(step, "p50", "close"), residual, *cuts, _verdict(step)]


def _tables(evidence: Evidence, recommended: Recommendation | None) -> TerminalOutput:
    at, per_group = (recommended.per_host, recommended.per_group) if recommended else (None, None)
    figures = [">Jobs/s", ">p50 s", ">p95 s", ">Errors", ">CPU", ">Available", ""]
    arrivals = [">Limit", ">Jobs/s", ">Offered", ">Started", ">Completed", ">Dropped", ">p95 s", ""]
    yield from table(
        "Steps",
        [">At once", *figures],
        (
            [it.concurrency, *_figures(it), _verdict(it, is_recommended=it.concurrency == at)]
            for it in sorted(evidence.steps, key=lambda it: it.concurrency)
        ),
    )
    yield from table(
        "Layouts, as groups x contexts",
        [">Layout", *figures],
        (
            [
                f"{it.groups} x {it.per_group}",
                *_figures(it),
                _verdict(it, is_recommended=(it.concurrency, it.per_group) == (at, per_group)),
            ]
            for it in evidence.layouts
        ),
    )
    yield from table("At a fixed arrival rate", arrivals, map(_arrivals, evidence.fixed_rate))
    together = ([name, *_arrivals(it)] for name, it in evidence.together.items())
    yield from table("Together, at fixed arrival rates", ["Class", *arrivals], together)
    yield from table(
        "Soak, with jobs stopped on purpose",
        [">Round", ">Jobs/s", ">Close s", ">Residual", ">Cancelled", ">Timed out", ">Released", ""],
        ([n + 1, *_round(it, evidence.soak.residual_bytes[n:])] for n, it in enumerate(evidence.soak.rounds)),
    )


def _findings(evidence: Evidence) -> TerminalOutput:
    life = evidence.lifecycle
    times = {
        "launch": life.launch_s,
        "cold job": life.cold_job_s,
        "warm job": life.warm_job_s,
        "job after idling": life.job_after_idle_s,
        "shutdown": life.shutdown_s,
    }
    if known := [f"{name} {seconds:.2f} s" for name, seconds in times.items() if seconds is not None]:
        yield fact("Lifecycle", ", ".join(known))
    if evidence.bottleneck:
        cause = evidence.bottleneck.cause
        yield fact("Bottleneck", f"{'CPU' if cause == 'cpu' else cause}. {evidence.bottleneck.explanation}")
    yield from (fact("Note", it) for it in evidence.notes)
    if evidence.left_out:
        yield line("Left out:", "bold")
        yield from (line(f"  {it}") for it in evidence.left_out)
    if known or evidence.bottleneck or evidence.notes or evidence.left_out:
        yield line()


def _conclusion(it: Measurement, recommended: Recommendation | None) -> TerminalOutput:
    if not recommended:
        if it.state == MeasurementState.CONCLUSIVE:
            yield line("The classes hold together, at the limits that were measured for each alone.", "bold green")
        else:
            yield fact("No limit is recommended" if it.has_ended else "Now", it.progress, "yellow")
        if it.state == MeasurementState.INCONCLUSIVE:
            others = "".join(f" --with {name}" for name in it.mix if name != it.workload_class.name)
            yield fact("Next, once the cause is gone", f"loadline measure {it.workload_class}{others}")
        return
    limit = f"{recommended.per_host} per host, {recommended.per_group} per group"
    yield fact("Recommended limit", f"{limit}, for {recommended.jobs_per_s:.2f} jobs/s", "bold green")
    if recommended.ceiling:
        yield fact("Ceiling", f"{recommended.ceiling} at once in the whole fleet. More hosts would not raise it.")
    yield fact("Margin", recommended.margin)
    yield fact("Suggested timeouts", "{job} s for a job, {step} s for a step".format_map(recommended.timeouts_s))
    yield line()
    if changes := conditions.find_changes(it):
        yield fact("Stale", " ".join(change.message for change in changes), "yellow")
        yield fact("Next", f"loadline measure {it.workload_class}")
    elif asked := it.requests.order_by("pk").last():
        yield fact(str(asked), f"{asked.state}. `loadline limit list` shows what is in force.")
    else:
        yield fact("Next", f"loadline limit request {it.pk}")


def render_measurement_list(summaries: Sequence[JsonDocument]) -> TerminalOutput:
    names = ("id", "class", "host", "release", "state")
    yield from table(
        "Measurements",
        [">Id", "Class", "Host", "Release", "State", ">Limit", "Date"],
        ([*(it[name] for name in names), it["recommended_limit"] or "-", it["created_at"][:10]] for it in summaries),
    )
    if not summaries:
        yield line("There is no measurement yet. `loadline measure CLASS` makes one.")


def _describe_settings(it: JsonDocument) -> str:
    ceiling = f", {it['ceiling']} in the whole fleet" if it.get("ceiling") else ""
    action = f"; {it['on_margin_lost']} below {it['emergency_memory'] * 100:g}% of memory" * bool(it["on_margin_lost"])
    return f"{it['per_host']} per host, {it['per_group']} per group{ceiling}{action}"


def _describe_scope(it: JsonDocument) -> str:
    return f"{it['class']} in {it['region']}, release {it['release']}, on {it['shape'] or 'any host shape'}"


def render_limit(it: JsonDocument) -> TerminalOutput:
    yield fact(f"Limit {it['id']}, {it['basis']}", _describe_scope(it))
    yield line(f"  {_describe_settings(it)}")
    if it["request"]:
        own = ", as the only approver" if it["is_own_approval"] else ""
        yield line(f"  Approved by {it['approved_by']}{own}, on measurement {it['measurement']}.")
    yield from (line(f"  {change['message']}", "yellow") for change in it["stale"])


def render_request(it: JsonDocument) -> TerminalOutput:
    state = "applied at once, since it only lowers" if it["state"] == "applied" else it["state"]
    yield fact(f"Request {it['id']}, {state}", _describe_scope(it))
    yield line(f"  {_describe_settings(it)}")
    yield line(f"  In place of ({it['replaces']['basis']}): {_describe_settings(it['replaces'])}")
    yield line(f"  Asked by {it['requested_by']}, on measurement {it['measurement']}. {it['reason']}".rstrip())
    if it["decided_by"] and it["state"] != "applied":
        own = ", as the only approver" if it["is_own_approval"] else ""
        yield line(f"  {it['state'].capitalize()} by {it['decided_by']}{own}. {it['comment']}".rstrip())
