"""The event log's pages, and the history table that other detail pages show."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.dateparse import parse_datetime
from django.utils.html import format_html

from apps.console.components import cells
from apps.console.components.changelist import condition_filter
from apps.console.components.sections import Code
from apps.console.pages.base_admin import ConsoleAdmin, get_admin
from apps.core.models import Event
from apps.core.rendering.sections import Button, Facts, Section, Table

_MAX_EVENTS = 20
_MAX_FIELDS = 10
_FREE_TEXT_KEYS = ("note", "reason", "comment")
"""Text that a user wrote is never part of an event's summary, so it is shown beside it."""
_JOB_ID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_DIGEST = re.compile("[0-9a-f]{32,}")


def _humanise(name: str) -> str:
    return re.sub("[._]", " ", name)


def _is_seconds(name: str, value: Any) -> bool:
    return name.endswith("_s") and not name.endswith("_per_s") and isinstance(value, int | float)


def _field_label(name: str, *values: Any) -> str:
    """Return a field's label, without the `_s` suffix if the value is shown with its unit."""
    return _humanise(name.removesuffix("_s") if any(_is_seconds(name, value) for value in values) else name)


def _format_setting(name: str, value: Any) -> str:
    """Format a setting without rounding, which could hide a small change."""
    return f"{cells.plain(value)} s" if _is_seconds(name, value) else cells.plain(value)


def _format_value(name: str, value: Any) -> str:
    if _is_seconds(name, value):
        return cells.duration(value)
    if isinstance(value, str):
        if name.endswith("_at") and (at := parse_datetime(value)):
            return cells.timestamp(at.astimezone(UTC))
        if name not in _FREE_TEXT_KEYS and _JOB_ID.fullmatch(value):
            return cells.job_link(value)
        if "digest" in name and _DIGEST.fullmatch(value):
            return cells.code(value[:12])
    return cells.plain(value)


def _format_pairs(values: dict[str, Any], formatter: Callable[[str, Any], str]) -> list[tuple[str, str]]:
    present = {name: value for name, value in values.items() if value not in (None, "")}
    return [(_field_label(name, value), formatter(name, value)) for name, value in present.items()]


def _format_change(name: str, old: Any, new: Any) -> str:
    html = '<div><span class="ll-note">{}</span> <del>{}</del> → <ins>{}</ins></div>'
    return format_html(html, _field_label(name, old, new), _format_setting(name, old), _format_setting(name, new))


def get_events(subject_type: str, subject: object) -> QuerySet[Event]:
    return Event.objects.filter(subject=str(subject), kind__startswith=f"{subject_type}.").order_by("-id")


def history_table(subject_type: str, subject: object, title: str = "Events") -> Table:
    return events_table(title, get_events(subject_type, subject), subject, without=["subject"])


def events_table(title: str, events: QuerySet[Event], subject: object, *, without: Sequence[str] = ()) -> Table:
    empty = "Nothing has happened to it yet."
    table = get_admin(Event).build_table(title, events[:_MAX_EVENTS], empty=empty, without=without)
    if len(table.rows) == _MAX_EVENTS:
        table.buttons = [Button("All events", cells.filtered_url(Event, {"q": subject}))]
    return table


class EventAdmin(ConsoleAdmin):
    list_display = ["when", "kind", "subject", "who", "what"]
    list_filter = [condition_filter("by", {"people": ~Q(actor=""), "loadline": Q(actor="")})]
    search_fields = ["subject"]
    search_help_text = "A whole name or id, or a kind such as job.failed"
    empty_message = "Every change of state and of policy appears here."
    watches = "*"
    detail_watches = ""

    def get_search_results(self, request: HttpRequest, queryset: QuerySet, search_term: str) -> tuple[QuerySet, bool]:
        if not (term := search_term.strip()):
            return queryset, False
        # Only `subject` has an index, and one query for subject or kind would not use it.
        by_subject = queryset.filter(subject=term)
        return by_subject if by_subject.exists() else queryset.filter(kind=term), False

    def when(self, event: Event) -> str:
        return cells.link(event, cells.timestamp(event.at))

    def who(self, event: Event) -> str:
        return event.actor or cells.note("Loadline")

    def kind(self, event: Event) -> str:
        return _humanise(event.kind).capitalize()

    def subject(self, event: Event) -> str:
        return cells.job_link(event.subject) if event.kind.startswith("job.") else event.subject

    def what(self, event: Event) -> str:
        data = dict(event.data)
        changed, settings = data.pop("changes", {}), []
        if summary := data.pop("summary", ""):
            data = {name: value for name, value in data.items() if name in _FREE_TEXT_KEYS}
        if event.kind.endswith((".created", ".deleted")):
            side = "to" if event.kind.endswith(".created") else "from"
            values = {field: change[side] for field, change in changed.items()}
            if len(values) > _MAX_FIELDS:
                values = {"fields": cells.link(event, f"see all {len(values)}")}
            settings = _format_pairs(values, _format_setting)
            changed = {}
        changes = [_format_change(field, change["from"], change["to"]) for field, change in changed.items()]
        pairs = cells.pairs([*settings, *_format_pairs(data, _format_value)])
        return cells.wrapped(cells.spaced(summary, cells.concat(*changes) if changes else "", pairs))

    def get_title(self, event: Event) -> str:
        return f"Event {event.pk}"

    def get_sections(self, user: User, event: Event) -> Iterator[Section]:
        facts = {
            "When": cells.timestamp(event.at),
            "Kind": cells.with_note(self.kind(event), cells.code(event.kind)),
            "Subject": self.subject(event),
            "Who": self.who(event),
        }
        yield Facts("Event", facts)
        yield Code("Data", cells.as_json(event.data))
