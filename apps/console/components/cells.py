"""Format values for display. Each function returns either escaped HTML or plain text that a template escapes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any
from urllib.parse import urlencode

from django.contrib.admin.templatetags.admin_urls import admin_urlname
from django.db.models import Model
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import mark_safe
from django.utils.text import Truncator

from apps.core.rendering.formats import format_duration as format_duration
from apps.core.rendering.sections import NOTHING as NOTHING
from apps.core.rendering.sections import Button, Row
from apps.core.states import Colour, State
from apps.jobs.models import Job

_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"))


def url(model: type[Model] | Model, view: str = "changelist", *args: object) -> str:
    return _cached_reverse(admin_urlname(model._meta, view), *map(str, args))  # type: ignore[arg-type]


@lru_cache(maxsize=4096)
def _cached_reverse(name: str, *args: str) -> str:
    """Cache `reverse`, because a live page needs the same few hundred URLs every second."""
    return reverse(name, args=args)


def object_url(row: Model, view: str = "change", *args: object) -> str:
    return url(row, view, row.pk, *args)


def with_query(base_url: str, query: Mapping[str, object]) -> str:
    return f"{base_url}?{urlencode(query)}"


def filtered_url(model: type[Model], query: Mapping[str, object], view: str = "changelist") -> str:
    return with_query(url(model, view), query)


def anchor(href: str, text: object) -> str:
    return format_html('<a class="ll-link" href="{}">{}</a>', href, text)


def button(spec: Button) -> str:
    return format_html('<a class="ll-button {}" href="{}">{}</a>', spec.style, spec.url, spec.text)


def anchor_target(name: str, text: object) -> str:
    """Wrap text in an element that a link to `#name` scrolls to and highlights."""
    return format_html('<div id="{}" class="ll-target">{}</div>', name, text)


def link(row: Model | None, text: object = None) -> str:
    return anchor(object_url(row), text or row) if row else NOTHING


def joined(parts: Iterable[object], separator: str = ", ") -> str:
    return format_html_join(separator, "{}", ((part,) for part in parts)) or NOTHING


def spaced(*parts: object) -> str:
    return joined(parts, " ")


def concat(*parts: object) -> str:
    return joined(parts, "")


def links(rows: Iterable[Model]) -> str:
    return joined(map(link, rows))


def label(text: object, colour: Colour = Colour.NEUTRAL) -> str:
    return format_html('<span class="ll-label ll-{}">{}</span>', colour, text)


@lru_cache(maxsize=None, typed=True)
def state(member: State) -> str:
    return label(member.label, member.colour)


def with_note(value: object, note: object) -> str:
    """Return a value followed by a muted note."""
    return format_html('{} <span class="ll-note">{}</span>', value, note or "")


def note(text: object) -> str:
    return with_note("", text)


def pairs(labelled_values: Iterable[tuple[str, object]]) -> str:
    return format_html_join(" ", '<span class="ll-pair"><span class="ll-note">{}</span> {}</span>', labelled_values)


def wrapped(text: object) -> str:
    """Let long text in a table cell wrap."""
    return format_html('<div class="ll-wrap">{}</div>', text)


def narrow(text: object) -> str:
    """Let a few words wrap when their table is short of room."""
    return format_html('<div class="ll-narrow">{}</div>', text)


def stacked(lines: Iterable[object]) -> str:
    return format_html_join("", '<div class="ll-stacked">{}</div>', ((line,) for line in lines)) or NOTHING


def strong(text: object) -> str:
    return format_html("<strong>{}</strong>", text)


def code(text: object) -> str:
    return format_html("<code>{}</code>", text) if text else NOTHING


def code_spans(text: str) -> str:
    """Render the parts of a sentence that are between backticks as code."""
    return concat(*(code(part) if index % 2 else part for index, part in enumerate(text.split("`"))))


def job_link(job_id: object) -> str:
    return anchor(url(Job, "change", job_id), code(str(job_id)[:8]))


def timestamp(at: datetime | None) -> str:
    if at is None:
        return NOTHING
    return format_html('<time datetime="{0}" title="{0}">{1}</time>', at.isoformat(), f"{at:%Y-%m-%d %H:%M:%S}")


def duration(seconds: float | None) -> str:
    return NOTHING if seconds is None else format_duration(seconds)


def age(since: datetime) -> str:
    """Return the time elapsed since a moment, in an element that live.js keeps up to date."""
    seconds = max(0, int((timezone.now() - since).total_seconds()))
    text = next((f"{seconds // size} {unit}" for size, unit in _UNITS if seconds >= 2 * size), f"{seconds} s")
    at = since.isoformat(timespec="milliseconds")
    return mark_safe(f'<time datetime="{at}" title="{at[:10]} {at[11:19]} UTC" data-age>{text}</time>')


def ago(at: datetime | None) -> str:
    return mark_safe(f"{age(at)} ago") if at else NOTHING


def numbered_rows(rows: Iterable[Sequence[object]]) -> list[Row]:
    """Return table rows that are keyed by their position."""
    return [Row(index, row) for index, row in enumerate(rows)]


def meter(taken: int, limit: int) -> str:
    bar = '<span class="ll-meter"><span style="width: {}%"></span></span>{} of {}'
    return format_html(bar, min(100, 100 * taken // max(limit, 1)), taken, limit)


def plain(value: Any) -> str:
    """Format a JSON value from the policy file or the event log as short text."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or value in ("", [], {}):
        return NOTHING
    if isinstance(value, list):
        return ", ".join(map(plain, value))
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key}: {plain(item)}" for key, item in value.items()) + ")"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def as_json(value: Any, max_chars: int = 20_000) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    suffix = "\n… The rest is left out here; the API has all of it."
    return Truncator(text[: 2 * max_chars]).chars(max_chars, truncate=suffix)
