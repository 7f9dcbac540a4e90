"""A small line of one signal's last minutes. Pure."""

from collections.abc import Sequence

from django.utils.html import format_html

WIDTH, HEIGHT = 96, 22
Point = tuple[float, float]
"""A time in seconds, and a value."""


def fill_gaps_with_zero(spans: Sequence[tuple[float, float, float]], start: float, end: float) -> list[Point]:
    """Takes each reading's end, length and value. There are none while a class has no work, and that is a zero."""
    points: list[Point] = []
    covered, slack = start, spans[-1][1] if spans else 0
    for at, span_s, value in spans:
        if at - span_s > covered + span_s / 2:
            points += [(covered + span_s / 2 if points else start, 0), (at - span_s, 0)]
        points.append((at, value))
        covered = at
    # The reading that is under way has not been stored yet.
    if end - covered > 2 * slack:
        points += [(covered + slack, 0), (end, 0)]
    return points


def draw(points: Sequence[Point], start: float, end: float, title: str, least_top: float) -> str:
    """From zero, and up to `least_top` at least, so that a steady or a tiny signal looks so."""
    top = max([least_top, *(value for _, value in points)])
    places = [(WIDTH * (at - start) / (end - start), HEIGHT - 1 - (HEIGHT - 3) * value / top) for at, value in points]
    line = " ".join(f"{x:.0f},{y:.1f}" for x, y in places[:1] + places)
    floor = f"{places[-1][0]:.0f},{HEIGHT} {places[0][0]:.0f},{HEIGHT}" if places else ""
    return format_html(
        '<svg class="ll-spark" viewBox="0 0 {0} {1}" role="img" aria-label="{2}">'
        '<polygon points="{3} {4}"/><polyline points="{3}"/></svg>',
        WIDTH,
        HEIGHT,
        title,
        line,
        floor,
    )
