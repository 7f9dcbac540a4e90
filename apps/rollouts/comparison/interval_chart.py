"""Draw a figure's confidence interval against its tolerance, as inline SVG."""

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from apps.rollouts.evidence import Figure, Verdict

WIDTH, HEIGHT = 250, 24
_PADDING, _MIDDLE = 8, HEIGHT // 2
_SCALE_MIN, _SCALE_MAX = -2, 3
"""In multiples of the tolerance, so that the lines of all figures align vertically."""
_COLOURS = {Verdict.PASS: "#16a34a", Verdict.INCONCLUSIVE: "#d97706", Verdict.BLOCKED: "#ef4444"}


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2) or 0:.3g}"


def format_change(worse_by: float) -> str:
    size = format_number(abs(worse_by))
    return size if size == "0" else f"{size} {'worse' if worse_by > 0 else 'better'}"


def format_interval(low: float, high: float) -> str:
    """Describe an interval of how much worse a figure is."""
    if low < 0 < high:
        return f"{format_change(low)} to {format_change(high)}"
    least, most = sorted((low, high), key=abs)
    return f"{format_number(abs(least))} to {format_change(most)}"


def render_interval(figure: Figure) -> SafeString:
    """Return the SVG. Worse is to the right, and an end that is off the scale gets an arrow."""
    unit = figure.tolerated or max(abs(figure.low), abs(figure.high)) or 1

    def x(value: float) -> float:
        share = (min(max(value / unit, _SCALE_MIN), _SCALE_MAX) - _SCALE_MIN) / (_SCALE_MAX - _SCALE_MIN)
        return round(_PADDING + (WIDTH - 2 * _PADDING) * share, 1)

    arrows = [(x(figure.low), -8)] if figure.low < _SCALE_MIN * unit else []
    arrows += [(x(figure.high), 8)] if figure.high > _SCALE_MAX * unit else []
    interval = format_interval(figure.low, figure.high)
    return format_html(
        '<svg width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img" fill="{colour}">'
        "<title>{title}</title>"
        '<path d="M{tolerated} 0H{width}V{height}H{tolerated}z" fill="#ef4444" opacity="0.12"/>'
        '<path d="M{tolerated} 0V{height}" stroke="#ef4444" stroke-dasharray="3 2"/>'
        '<path d="M{zero} 0V{height}" stroke="currentColor" opacity="0.5"/>'
        '<path d="M{low} {middle}H{high}" stroke="{colour}" stroke-width="3" stroke-linecap="round"/>'
        '<circle cx="{mean}" cy="{middle}" r="4"/>{arrows}</svg>',
        width=WIDTH,
        height=HEIGHT,
        middle=_MIDDLE,
        colour=_COLOURS[figure.verdict],
        title=f"In {figure.unit}: {interval}. {format_number(figure.tolerated)} is tolerated.",
        zero=x(0),
        tolerated=x(figure.tolerated),
        low=x(figure.low),
        high=x(figure.high),
        mean=x(figure.worse_by),
        arrows=format_html_join("", '<path d="M{} {}v12l{} -6z"/>', ((at, _MIDDLE - 6, to) for at, to in arrows)),
    )
