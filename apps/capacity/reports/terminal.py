"""Measurements, limit requests and limits as terminal output."""

from collections.abc import Iterator, Sequence

from apps.capacity import conditions
from apps.capacity.evidence import Evidence
from apps.capacity.models import Measurement, MeasurementState
from apps.capacity.reports import sections
from apps.capacity.reports.warm_comparison import build_warm_comparison
from apps.core.rendering.sections import Banner
from apps.core.rendering.terminal import JsonDocument, TerminalOutput, fact, line, render_terminal, table


def describe_finished_steps(evidence: Evidence) -> list[str]:
    """Return a line for each load so far, in the order in which they ran."""
    # The first layout is one of the steps.
    steps = [*evidence.steps, *evidence.layouts[1:], *evidence.fixed_rate, *evidence.soak.rounds]
    return [f"  {sections.describe_step(step)}" for step in steps]


def render_measurement(measurement: Measurement) -> TerminalOutput:
    """Yield the report with its outcome last, so that the outcome stays on the screen."""
    parts = [
        *sections.build_steps(measurement),
        *sections.build_details(measurement),
        *sections.build_findings(measurement),
        *build_warm_comparison(measurement),
        *sections.build_outcome(measurement),
        *_suggest_next_command(measurement),
    ]
    return render_terminal(sections.build_title(measurement), parts)


def _suggest_next_command(measurement: Measurement) -> Iterator[Banner]:
    name = measurement.workload_class.name
    measure = f"loadline measure {name}" + "".join(f" --with {other}" for other in measurement.mix if other != name)
    if measurement.state == MeasurementState.INCONCLUSIVE:
        yield Banner("Next, once the cause is gone", measure)
    elif measurement.recommended_limit:
        if conditions.find_changes(measurement):
            yield Banner("Next", measure)
        elif request := measurement.requests.order_by("pk").last():
            yield Banner(str(request), f"{request.state}. `loadline limit list` shows what is in force.")
        else:
            yield Banner("Next", f"loadline limit request {measurement.pk}")


def render_measurement_list(results: Sequence[JsonDocument]) -> TerminalOutput:
    keys = ("id", "class", "host", "release", "state")
    rows = [[*(row[key] for key in keys), row["recommended_limit"] or "-", row["created_at"][:10]] for row in results]
    yield from table("Measurements", [">Id", "Class", "Host", "Release", "State", ">Limit", "Date"], rows)
    if not results:
        yield line("There is no measurement yet. `loadline measure CLASS` makes one.")


def render_limit(limit: JsonDocument) -> TerminalOutput:
    yield fact(f"Limit {limit['id']}, {limit['basis']}", _describe_scope(limit))
    yield line(f"  {_describe_settings(limit)}")
    if limit["request"]:
        own = ", as the only approver" if limit["is_own_approval"] else ""
        yield line(f"  Approved by {limit['approved_by']}{own}, on measurement {limit['measurement']}.")
    yield from (line(f"  {change['message']}", "yellow") for change in limit["stale"])


def render_request(request: JsonDocument) -> TerminalOutput:
    state, replaced = request["state"], request["replaces"]
    status = "applied at once, since it only lowers" if state == "applied" else state
    yield fact(f"Request {request['id']}, {status}", _describe_scope(request))
    yield line(f"  {_describe_settings(request)}")
    yield line(f"  In place of ({replaced['basis']}): {_describe_settings(replaced)}")
    yield line("  Asked by {requested_by}, on measurement {measurement}. {reason}".format_map(request).rstrip())
    if request["decided_by"] and state != "applied":
        own = ", as the only approver" if request["is_own_approval"] else ""
        yield line(f"  {state.capitalize()} by {request['decided_by']}{own}. {request['comment']}".rstrip())


def _describe_settings(limit: JsonDocument) -> str:
    text, action = sections.describe_limit_json(limit), limit["on_margin_lost"]
    return f"{text}; {action} below {limit['emergency_memory'] * 100:g}% of memory" if action else text


def _describe_scope(row: JsonDocument) -> str:
    return f"{row['class']} in {row['region']}, release {row['release']}, on {row['shape'] or 'any host shape'}"
