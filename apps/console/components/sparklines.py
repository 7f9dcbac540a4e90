"""Draw the last minutes of one signal as a small SVG line."""

from collections.abc import Sequence

from django.utils.html import format_html

WIDTH, HEIGHT = 96, 22
_SVG = (
    f'<svg class="ll-spark" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
    'aria-label="{title}"><polygon points="{line} {floor}"/><polyline points="{line}"/></svg>'
)
Point = tuple[float, float]
"""A time in seconds, and a value."""


def fill_gaps_with_zero(spans: Sequence[tuple[float, float, float]], start: float, end: float) -> list[Point]:
    """Turn readings, given as (end, length, value), into points. An idle class has no readings, so gaps are zero."""
    points: list[Point] = []
    covered, slack = start, spans[-1][1] if spans else 0
    for at, span_s, value in spans:
        if at - span_s > covered + span_s / 2:
            points += [(covered + span_s / 2 if points else start, 0), (at - span_s, 0)]
        points.append((at, value))
        covered = at
    # The current reading has not been stored yet, so a short gap at the end is not a zero.
    if end - covered > 2 * slack:
        points += [(covered + slack, 0), (end, 0)]
    return points


def draw(points: Sequence[Point], start: float, end: float, title: str, min_y_max: float) -> str:
    """Draw the line on an axis from zero to at least `min_y_max`, so that small changes look small."""
    top = max([min_y_max, *(value for _, value in points)])
    pixels = [(WIDTH * (at - start) / (end - start), HEIGHT - 1 - (HEIGHT - 3) * value / top) for at, value in points]
    line = " ".join(f"{x:.0f},{y:.1f}" for x, y in pixels[:1] + pixels)
    floor = f"{pixels[-1][0]:.0f},{HEIGHT} {pixels[0][0]:.0f},{HEIGHT}" if pixels else ""
    return format_html(_SVG, title=title, line=line, floor=floor)
