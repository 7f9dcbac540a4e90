"""Draw a measurement's steps as inline SVG charts, which need no script and suit light and dark themes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe

from apps.capacity.evidence import Evidence, Step
from apps.core.rendering.sections import Chart
from apps.core.units import MB

WIDTH, HEIGHT = 480, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, WIDTH - 14, 22, HEIGHT - 38
_LABEL_WIDTH = 24
_LETTER_WIDTH = 7.5
_OFF_SCALE_FACTOR = 4
"""A reference line more than this many times the highest point is not drawn, since it would flatten the data."""
_BLUE, _VIOLET, _GREEN, _AMBER, _RED = "#2f8fd0", "#a06be0", "#16a34a", "#d97706", "#ef4444"
_GREY = "#8592a3"

Points = list[tuple[int, float]]
"""A line's value at each concurrency."""


class Stroke(NamedTuple):
    """A line's name and style. Lines differ in their dashes as well as their colour."""

    name: str
    colour: str
    dashes: str = "none"


class ReferenceLine(NamedTuple):
    """A horizontal or vertical line across the chart."""

    stroke: Stroke
    at: float
    label: str = ""


def draw_measurement_charts(evidence: Evidence, change: tuple[int, int] | None = None) -> list[Chart]:
    """Return the four charts. `change` is the old and the new limit of a request, to mark on them."""
    steps = sorted(evidence.steps, key=lambda step: step.concurrency)
    marks = list(_build_concurrency_marks(evidence, change))
    p95_s, memory = evidence.objectives.p95_s, evidence.memory_bytes / MB
    objective = [ReferenceLine(Stroke(f"Objective for p95: {p95_s:g} s", _AMBER, "7 4"), p95_s)] if p95_s else []
    margin, emergency = evidence.margin_share, evidence.emergency_memory
    guards = [
        ReferenceLine(Stroke(f"Margin: {margin * 100:.3g}%", _AMBER, "7 4"), margin * memory),
        ReferenceLine(Stroke(f"Emergency threshold: {emergency * 100:.3g}%", _RED, "10 3 2 3"), emergency * memory),
    ]
    totals = [(step.concurrency, step.phases_ms["total"]) for step in steps if "total" in step.phases_ms]
    latency = {
        Stroke("p95", _BLUE): [(at, total.p95 / 1000) for at, total in totals],
        Stroke("p50", _VIOLET, "4 3"): [(at, total.p50 / 1000) for at, total in totals],
    }
    throughput = {Stroke("Correctly completed", _BLUE): [(step.concurrency, step.jobs_per_s) for step in steps]}
    return [
        _draw_chart("Throughput", "jobs/s", steps, throughput, [], marks),
        _draw_chart("Latency", "s", steps, latency, objective, marks),
        _draw_chart("Available memory", "MB", steps, _build_memory_lines(steps, "available"), guards, marks),
        _draw_chart("Memory in use, as PSS", "MB", steps, _build_memory_lines(steps, "pss"), [], marks),
    ]


def _build_memory_lines(steps: Sequence[Step], figure: str) -> dict[Stroke, Points]:
    return {
        stroke: [(step.concurrency, getattr(step.usage, f"{figure}_at_{when}_bytes") / MB) for step in steps]
        for when, stroke in (("peak", Stroke("At peak", _BLUE)), ("rest", Stroke("At rest", _VIOLET, "4 3")))
    }


def _build_concurrency_marks(evidence: Evidence, change: tuple[int, int] | None) -> Iterator[ReferenceLine]:
    if change:
        old, new = change
        yield ReferenceLine(Stroke(f"Old limit: {old}", _GREY, "8 4"), old, "Old")
        if not evidence.recommendation or new != evidence.recommendation.per_host:
            yield ReferenceLine(Stroke(f"New limit: {new}", _GREEN, "8 4"), new, "New")
    if recommended := evidence.recommendation:
        limit = recommended.per_host
        yield ReferenceLine(Stroke(f"Recommended limit: {limit}", _GREEN), limit, "Recommended")
    lowest = min((step.concurrency for step in evidence.steps if step.missed), default=None)
    if failed := (recommended and recommended.failed_at) or lowest:
        yield ReferenceLine(Stroke(f"Failing step: {failed}", _RED, "2 3"), failed, "Fails")


def compute_ticks(highest: float) -> list[float]:
    """Return round axis values, from 0 to the first that is not below `highest`."""
    highest = highest or 1
    power = 10.0 ** math.floor(math.log10(highest / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if 5 * factor * power >= highest)
    return [number * gap for number in range(math.ceil(highest / gap) + 1)]


def format_axis_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class _Scale(NamedTuple):
    max_x: float
    max_y: float

    def x(self, concurrency: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * concurrency / self.max_x, 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / self.max_y, 1)


def _draw_chart(
    name: str,
    unit: str,
    steps: Sequence[Step],
    lines: dict[Stroke, Points],
    levels: Sequence[ReferenceLine],
    marks: Sequence[ReferenceLine],
) -> Chart:
    highest = max((value for points in lines.values() for _, value in points), default=0)
    visible = [level for level in levels if not highest or level.at <= _OFF_SCALE_FACTOR * highest]
    heights = compute_ticks(1.05 * max([highest, *(level.at for level in visible)]))
    scale = _Scale(1.05 * max([1, *(step.concurrency for step in steps), *(mark.at for mark in marks)]), heights[-1])
    parts = [
        *_draw_axes(scale, heights, [step.concurrency for step in steps]),
        *(_draw_polyline(level.stroke, [(x, scale.y(level.at)) for x in (_LEFT, _RIGHT)]) for level in visible),
        *(_draw_polyline(mark.stroke, [(scale.x(mark.at), y) for y in (_TOP, _BOTTOM)]) for mark in marks),
        *_draw_mark_labels(scale, marks),
        *(part for stroke, points in reversed(lines.items()) for part in _draw_series(scale, stroke, points, unit)),
    ]
    if not any(lines.values()):
        nothing = "No job has completed" if steps else "No step has finished"
        parts.append(svg_text((_LEFT + _RIGHT) / 2, (_TOP + _BOTTOM) / 2 - 8, nothing))
    descriptions = [
        f"{stroke.name}: {'; '.join(_describe_point(*point, unit) for point in points) or 'none'}."
        for stroke, points in lines.items()
    ]
    description = " ".join([*descriptions, *(f"{reference.stroke.name}." for reference in (*levels, *marks))])
    svg = render_svg(f"{name} against concurrency", description, parts)
    keys = [(stroke, stroke.name) for stroke in lines]
    keys += [(level.stroke, level.stroke.name + ("" if level in visible else ", above the chart")) for level in levels]
    keys += [(mark.stroke, mark.stroke.name) for mark in marks]
    legend = render_legend((_draw_polyline(stroke, [(0, 5), (22, 5)]), text) for stroke, text in keys)
    return Chart(f"{name} ({unit})", svg, legend)


def render_svg(title: str, description: str, parts: Iterable[str], height: int = HEIGHT, css: str = "") -> SafeString:
    """Return a chart's `<svg>` element. The parts must already be escaped."""
    svg = '<svg{} viewBox="0 0 {} {}" role="img" font-size="12" fill="currentColor">'
    svg += "<title>{}</title><desc>{}</desc>{}</svg>"
    css_class = css and format_html(' class="{}"', css)
    return format_html(svg, css_class, WIDTH, height, title, description, mark_safe("".join(parts)))


def render_legend(samples_and_labels: Iterable[tuple[SafeString, str]]) -> SafeString:
    item = '<span><svg width="22" height="10" aria-hidden="true">{}</svg> {}</span>'
    return format_html_join(" ", item, samples_and_labels)


def _describe_point(concurrency: int, value: float, unit: str) -> str:
    return f"{format_axis_number(value)} {unit} at {concurrency} at once"


def _draw_axes(scale: _Scale, heights: Sequence[float], concurrencies: Sequence[int]) -> Iterator[SafeString]:
    for height in heights:
        grid = '<path d="M{} {}H{}" stroke="currentColor" opacity="{}"/>'
        yield format_html(grid, _LEFT, scale.y(height), _RIGHT, 0.15 if height else 0.5)
        yield svg_text(_LEFT - 6, scale.y(height) + 4, format_axis_number(height), "end")
    labelled = math.inf
    for concurrency in reversed(concurrencies):
        if labelled - scale.x(concurrency) >= _LABEL_WIDTH:
            labelled = scale.x(concurrency)
            yield svg_text(labelled, _BOTTOM + 16, str(concurrency))
    yield svg_text((_LEFT + _RIGHT) / 2, HEIGHT - 4, "Jobs at once")


def _draw_mark_labels(scale: _Scale, marks: Sequence[ReferenceLine]) -> Iterator[SafeString]:
    """Draw each mark's label above its line, shifted to avoid overlaps. Marks at one position share a label."""
    places = sorted({mark.at for mark in marks})
    labels = [", ".join(mark.label for mark in marks if mark.at == place).capitalize() for place in places]
    widths = [_LETTER_WIDTH * (len(label) + 1) for label in labels]
    free = 0.0
    for index, place in enumerate(places):
        start = min(max(free, scale.x(place) - widths[index] / 2), WIDTH - sum(widths[index:]))
        free = start + widths[index]
        yield svg_text(round(start + widths[index] / 2, 1), _TOP - 7, labels[index])


def _draw_series(scale: _Scale, stroke: Stroke, points: Points, unit: str) -> Iterator[SafeString]:
    yield _draw_polyline(stroke, [(scale.x(concurrency), scale.y(value)) for concurrency, value in points])
    for at, value in points:
        dot = '<circle cx="{}" cy="{}" r="3.5" fill="{}"><title>{}: {}</title></circle>'
        description = _describe_point(at, value, unit)
        yield format_html(dot, scale.x(at), scale.y(value), stroke.colour, stroke.name, description)


def _draw_polyline(stroke: Stroke, points: Sequence[tuple[float, float]]) -> SafeString:
    return format_html(
        '<polyline points="{}" fill="none" stroke="{}" stroke-width="2" stroke-dasharray="{}"><title>{}</title>'
        "</polyline>",
        " ".join(f"{x},{y}" for x, y in points),
        stroke.colour,
        stroke.dashes,
        stroke.name,
    )


def svg_text(x: float, y: float, text: str, anchor: str = "middle") -> SafeString:
    return format_html('<text x="{}" y="{}" text-anchor="{}">{}</text>', x, y, anchor, text)
