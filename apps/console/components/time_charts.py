"""Draw signals against time as inline SVG. A line has a gap wherever a reading is missing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from django.utils.html import format_html
from django.utils.safestring import SafeString

from apps.capacity.reports import charts
from apps.capacity.reports.charts import WIDTH, Stroke, compute_ticks, format_axis_number, svg_text
from apps.core.rendering.sections import Chart

HEIGHT = 132
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, WIDTH - 18, 20, HEIGHT - 20
_TICK_INTERVALS_S = (5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400, 43_200, 86_400)
_MAX_TIME_TICKS = 6
_LETTER_WIDTH = 7
_MAX_LETTER_WIDTH = 9
"""The width on a phone, where letters are larger."""

Point = Mapping[str, float]
"""Signal values by name, for the `span_s` seconds that end at the time `at`."""


class Series(NamedTuple):
    stroke: Stroke
    points: Sequence[Point]
    signal: str
    factor: float = 1
    """Converts the signal to the chart's unit."""

    def segments(self) -> list[list[tuple[float, float]]]:
        """Return (time, value) pairs, split wherever a reading is missing or lacks the signal."""
        segments: list[list[tuple[float, float]]] = []
        for point in (point for point in self.points if self.signal in point):
            if not segments or point["at"] - segments[-1][-1][0] > 1.5 * point["span_s"]:
                segments.append([])
            segments[-1].append((point["at"], point[self.signal] * self.factor))
        return segments


class TimeMark(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class TimeAxis:
    """The x axis. Charts share one, so that a time is in the same position on each."""

    start: float
    end: float
    marks: Sequence[TimeMark] = ()

    def x(self, at: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (at - self.start) / (self.end - self.start), 1)

    @cached_property
    def svg(self) -> str:
        return "".join([*self._draw_ticks(), *self._draw_marks()])

    def _draw_ticks(self) -> Iterator[str]:
        least_s = (self.end - self.start) / _MAX_TIME_TICKS
        step_s = next((size for size in _TICK_INTERVALS_S if size >= least_s), 86_400 * math.ceil(least_s / 86_400))
        time_format = "%H:%M:%S" if step_s < 60 else "%H:%M" if step_s < 43_200 else "%m-%d %H:%M"
        for at in range(math.ceil(self.start / step_s) * step_s, int(self.end) + 1, step_s):
            yield f'<path d="M{self.x(at)} {_BOTTOM}v4" stroke="currentColor" opacity="0.5"/>'
            yield _label(self.x(at), HEIGHT - 3, f"{datetime.fromtimestamp(at, UTC):{time_format}}")

    def _draw_marks(self) -> Iterator[str]:
        """Draw the marks. Those whose labels would overlap share one label."""
        clusters: list[list[TimeMark]] = []
        for mark in (mark for mark in self.marks if self.start <= mark.at <= self.end):
            yield f'<path class="ll-mark" d="M{self.x(mark.at)} {_TOP - 4}V{_BOTTOM}"/>'
            last = clusters[-1] if clusters else []
            if last and self.x(mark.at) - self.x(last[-1].at) < _LETTER_WIDTH * (len(mark.label) + 1):
                last.append(mark)
            else:
                clusters.append([mark])
        for cluster in clusters:
            label = f"{cluster[0].label}\N{EN DASH}{cluster[-1].label}" if len(cluster) > 1 else cluster[0].label
            x = self.x((cluster[0].at + cluster[-1].at) / 2)
            yield f'<g class="ll-mark">{_label(x, _TOP - 8, label)}</g>'


def _label(x: float, y: float, text: str) -> SafeString:
    """Draw a label centred on `x`, or right-aligned if the edge would cut it off."""
    return svg_text(WIDTH, y, text, "end") if x + _MAX_LETTER_WIDTH * len(text) / 2 > WIDTH else svg_text(x, y, text)


def _path(stroke: Stroke, commands: str) -> SafeString:
    return format_html('<path class="ll-line" d="{}" stroke="{}" stroke-dasharray="{}"/>', commands, *stroke[1:])


def _describe_series(name: str, values: Sequence[float], unit: str) -> str:
    if not values:
        return f"{name}: no reading."
    least, most, last = map(format_axis_number, (min(values), max(values), values[-1]))
    return f"{name}: between {least} and {most} {unit}, last {last}."


def draw(title: str, unit: str, lines: Sequence[Series], axis: TimeAxis, min_y_max: float) -> Chart:
    """Draw a chart whose y axis goes from zero to at least `min_y_max`, so that a small signal looks small."""
    runs = {line.stroke: line.segments() for line in lines}
    values = {stroke: [value for run in segments for _, value in run] for stroke, segments in runs.items()}
    heights = compute_ticks(max([min_y_max, *chain(*values.values())]))

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / heights[-1], 1)

    parts = [axis.svg]
    for height in heights:
        parts.append(f'<path d="M{_LEFT} {y(height)}H{_RIGHT}" stroke="currentColor" opacity="0.15"/>')
        parts.append(svg_text(_LEFT - 6, y(height) + 4, format_axis_number(height), "end"))
    for stroke, segments in reversed(runs.items()):
        coordinates = [[f"{axis.x(at)} {y(value)}" for at, value in run] for run in segments]
        parts.append(_path(stroke, "".join(f"M{'L'.join(run)}" for run in coordinates if len(run) > 1)))
        if dots := "".join(f"M{run[0]}h0" for run in coordinates if len(run) == 1):
            parts.append(format_html('<path class="ll-dots" d="{}" stroke="{}"/>', dots, stroke.colour))
    if not any(values.values()):
        parts.append(svg_text((_LEFT + _RIGHT) / 2, (_TOP + _BOTTOM) / 2 - 4, "No reading in this time"))
    description = " ".join(_describe_series(stroke.name, line_values, unit) for stroke, line_values in values.items())
    svg = charts.render_svg(f"{title} against time", description, parts, HEIGHT, "ll-signal")
    legend = charts.render_legend((_path(stroke, "M1 5H21"), stroke.name) for stroke in runs)
    return Chart(f"{title} ({unit})", svg, legend)
