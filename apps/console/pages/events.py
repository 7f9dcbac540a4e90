"""The event log, and the part of it that is one thing's history."""

from collections.abc import Iterator, Sequence

from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html_join

from apps.console import cells
from apps.console.listing import by_condition
from apps.console.pages.base import Page, page_of
from apps.console.sections import Button, Code, Facts, Section, Table
from apps.core.models import Event

_LATEST = 20
_MOST_FIELDS = 10


def history(subject_type: str, subject: object, title: str = "Events") -> Table:
    events = Event.objects.filter(subject=str(subject), kind__startswith=f"{subject_type}.").order_by("-id")
    return latest(title, events, subject, without=["subject"])


def latest(title: str, events: QuerySet[Event], subject: object, *, without: Sequence[str]) -> Table:
    table = page_of(Event).table(title, events[:_LATEST], empty="Nothing has happened to it yet.", without=without)
    if len(table.rows) == _LATEST:
        table.buttons = [Button("All events", cells.filtered(Event, {"q": subject}))]
    return table


class EventPage(Page):
    list_display = ["when", "kind", "subject", "who", "details"]
    list_filter = [by_condition("by", {"people": ~Q(actor=""), "loadline": Q(actor="")})]
    search_fields = ["subject"]
    search_help_text = "A whole name or id, or a kind such as job.failed"
    ordering = ["-id"]
    empty = "Every change of state and of policy appears here."
    watches = "*"

    def get_search_results(self, request: HttpRequest, queryset: QuerySet, search_term: str) -> tuple[QuerySet, bool]:
        if not (term := search_term.strip()):
            return queryset, False
        # Only subjects have an index, and asking for either at once would leave it unused.
        about = queryset.filter(subject=term)
        return about if about.exists() else queryset.filter(kind=term), False

    def when(self, event: Event) -> str:
        return cells.link(event, cells.moment(event.at))

    def who(self, event: Event) -> str:
        return event.actor or cells.noted("", "Loadline")

    @admin.display(description="What")
    def details(self, event: Event) -> str:
        data = dict(event.data)
        changed = data.pop("changes", {})
        if event.kind.endswith((".created", ".deleted")):
            side = "to" if event.kind.endswith(".created") else "from"
            values = {field: it[side] for field, it in changed.items()}
            if len(values) > _MOST_FIELDS:
                values = {"fields": cells.link(event, f"see all {len(values)}")}
            data, changed = values | data, {}
        changes = format_html_join(
            "",
            '<div><span class="ll-note">{}</span> <del>{}</del> → <ins>{}</ins></div>',
            ((field, cells.plain(it["from"]), cells.plain(it["to"])) for field, it in changed.items()),
        )
        rest = cells.pairs((key, cells.plain(value)) for key, value in data.items() if value not in (None, ""))
        return cells.wrapped(cells.joined([changes, rest], ""))

    def sections(self, user: User, event: Event) -> Iterator[Section]:
        yield Facts(
            "Event",
            {"When": cells.moment(event.at), "Kind": event.kind, "Subject": event.subject, "Who": self.who(event)},
        )
        yield Code("Data", cells.as_json(event.data))

    def watched_for(self, event: Event) -> str:
        return ""
