"""Signals against time, as inline SVG. Where there is no reading there is no line. Pure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe

from apps.capacity.reports.charts import WIDTH, Chart, Stroke, compute_ticks, format_axis_number, svg_text

HEIGHT = 132
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, WIDTH - 18, 20, HEIGHT - 20
_TICK_INTERVALS_S = (5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400, 43_200, 86_400)
_MAX_TIME_TICKS = 6
_LETTER_WIDTH = 7
_MAX_LETTER_WIDTH = 9
"""On a phone, where the letters are larger."""

Point = Mapping[str, float]
"""Signals by name, over the `span_s` seconds that end `at`."""


class Series(NamedTuple):
    stroke: Stroke
    points: Sequence[Point]
    signal: str
    factor: float = 1
    """Brings the signal to the chart's unit."""

    def segments(self) -> list[list[tuple[float, float]]]:
        """Times and values, broken wherever a reading is missing or lacks the signal."""
        runs: list[list[tuple[float, float]]] = []
        for it in (it for it in self.points if self.signal in it):
            if not runs or it["at"] - runs[-1][-1][0] > 1.5 * it["span_s"]:
                runs.append([])
            runs[-1].append((it["at"], it[self.signal] * self.factor))
        return runs


class TimeMark(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class TimeAxis:
    """The axis that charts share, so that a moment is in the same place on each."""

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
        gap = next((it for it in _TICK_INTERVALS_S if it >= least_s), 86_400 * math.ceil(least_s / 86_400))
        form = "%H:%M:%S" if gap < 60 else "%H:%M" if gap < 43_200 else "%m-%d %H:%M"
        for at in range(math.ceil(self.start / gap) * gap, int(self.end) + 1, gap):
            yield f'<path d="M{self.x(at)} {_BOTTOM}v4" stroke="currentColor" opacity="0.5"/>'
            yield _label(self.x(at), HEIGHT - 3, f"{datetime.fromtimestamp(at, UTC):{form}}")

    def _draw_marks(self) -> Iterator[str]:
        """Those that would be written over one another share a label."""
        crowds: list[list[TimeMark]] = []
        for it in (it for it in self.marks if self.start <= it.at <= self.end):
            yield f'<path class="ll-mark" d="M{self.x(it.at)} {_TOP - 4}V{_BOTTOM}"/>'
            last = crowds[-1] if crowds else []
            if last and self.x(it.at) - self.x(last[-1].at) < _LETTER_WIDTH * (len(it.label) + 1):
                last.append(it)
            else:
                crowds.append([it])
        for first, *rest in crowds:
            last_one = rest[-1] if rest else first
            label = f"{first.label}\N{EN DASH}{last_one.label}" if rest else first.label
            x = self.x((first.at + last_one.at) / 2)
            yield f'<g class="ll-mark">{_label(x, _TOP - 8, label)}</g>'


def _label(x: float, y: float, text: str) -> SafeString:
    """Centred on `x`, unless the right edge would cut it."""
    return svg_text(WIDTH, y, text, "end") if x + _MAX_LETTER_WIDTH * len(text) / 2 > WIDTH else svg_text(x, y, text)


def _path(stroke: Stroke, way: str) -> SafeString:
    return format_html('<path class="ll-line" d="{}" stroke="{}" stroke-dasharray="{}"/>', way, *stroke[1:])


def _describe_series(name: str, values: Sequence[float], unit: str) -> str:
    if not values:
        return f"{name}: no reading."
    least, most, last = map(format_axis_number, (min(values), max(values), values[-1]))
    return f"{name}: between {least} and {most} {unit}, last {last}."


def draw(title: str, unit: str, lines: Sequence[Series], period: TimeAxis, least_top: float) -> Chart:
    """From zero, and up to `least_top` at least, so that a tiny signal looks so."""
    runs = {line.stroke: line.segments() for line in lines}
    values = {stroke: [value for run in its for _, value in run] for stroke, its in runs.items()}
    heights = compute_ticks(max([least_top, *(value for its in values.values() for value in its)]))

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / heights[-1], 1)

    parts = [period.svg]
    for height in heights:
        parts.append(f'<path d="M{_LEFT} {y(height)}H{_RIGHT}" stroke="currentColor" opacity="0.15"/>')
        parts.append(svg_text(_LEFT - 6, y(height) + 4, format_axis_number(height), "end"))
    for stroke, its in reversed(runs.items()):
        places = [[f"{period.x(at)} {y(value)}" for at, value in run] for run in its]
        parts.append(_path(stroke, "".join(f"M{'L'.join(run)}" for run in places if len(run) > 1)))
        if alone := "".join(f"M{run[0]}h0" for run in places if len(run) == 1):
            parts.append(format_html('<path class="ll-dots" d="{}" stroke="{}"/>', alone, stroke.colour))
    if not any(values.values()):
        parts.append(svg_text((_LEFT + _RIGHT) / 2, (_TOP + _BOTTOM) / 2 - 4, "No reading in this time"))
    svg = format_html(
        '<svg class="ll-signal" viewBox="0 0 {} {}" role="img" font-size="12" fill="currentColor">'
        "<title>{} against time</title><desc>{}</desc>{}</svg>",
        WIDTH,
        HEIGHT,
        title,
        " ".join(_describe_series(stroke.name, its, unit) for stroke, its in values.items()),
        mark_safe("".join(parts)),
    )
    legend = format_html_join(
        " ",
        '<span><svg width="22" height="10" aria-hidden="true">{}</svg> {}</span>',
        ((_path(stroke, "M1 5H21"), stroke.name) for stroke in runs),
    )
    return Chart(f"{title} ({unit})", svg, legend)
