"""The part of a measurement's report that compares warm contexts with fresh ones."""

from collections.abc import Callable, Iterator

from apps.capacity.evidence import Step
from apps.capacity.measurement import analysis
from apps.capacity.models import Measurement
from apps.core.rendering.sections import NOTHING, Table
from apps.core.units import MB

_FIGURES: dict[str, tuple[Callable[[Step], float | None], str]] = {
    "Throughput": (lambda step: step.jobs_per_s, "{:.2f} jobs/s"),
    "Time of a job, p50": (lambda step: step.phases_ms["total"].p50 if step.phases_ms else None, "{:,.0f} ms"),
    "Time of a job, p95": (lambda step: step.phases_ms["total"].p95 if step.phases_ms else None, "{:,.0f} ms"),
    "PSS at peak": (lambda step: step.usage.pss_at_peak_bytes / MB, "{:,.0f} MB"),
}


def build_warm_comparison(measurement: Measurement) -> Iterator[Table]:
    if not (comparison := measurement.evidence.warm_comparison):
        return
    fresh, warm = comparison.fresh, comparison.warm
    rows = []
    for name, (read, template) in _FIGURES.items():
        before, after = read(fresh), read(warm)
        values = (NOTHING if value is None else template.format(value) for value in (before, after))
        change = f"{after / before - 1:+.0%}" if before and after is not None else NOTHING
        rows.append([name, *values, change])
    rows.append(["Completed jobs", str(fresh.completed), str(warm.completed), NOTHING])
    rows.append(["Failed jobs", *(str(sum(step.failures.values())) for step in (fresh, warm)), NOTHING])
    rows.append(["Jobs in a warm context", str(fresh.warm_jobs), str(warm.warm_jobs), NOTHING])
    notes = [
        f"Both ran {fresh.concurrency} at once.",
        *(
            f"The step with {kind} contexts {analysis.describe_miss(step.missed)}."
            for kind, step in (("fresh", fresh), ("warm", warm))
            if step.missed
        ),
        "This supports no limit: after moving the class to `warm`, measure it again.",
    ]
    by_heading = [dict(zip(("Figure", "Fresh", "Warm", "Change"), row, strict=True)) for row in rows]
    yield Table.from_dicts("What warm contexts would gain", by_heading, " ".join(notes))
