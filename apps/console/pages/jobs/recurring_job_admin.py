"""Pages for recurring jobs, with the outcomes of the last firing."""

from collections import Counter
from collections.abc import Iterator

from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Q

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.components.changelist import CLASS_FILTER
from apps.console.entry_forms.job_entry_forms import RecurringJobForm
from apps.console.pages import event_admin
from apps.console.pages.base_admin import related_table
from apps.console.pages.entry_admin import EntryAdmin
from apps.core.rendering.sections import Facts, Row, Section, Table
from apps.core.states import Colour
from apps.jobs import recurring
from apps.jobs.models import Job, RecurringJob

_COLOURS = {recurring.REFUSED: Colour.DANGER, recurring.SKIPPED: Colour.WARNING, recurring.QUEUED: Colour.SUCCESS}
_MAX_JOBS = 10
_MAX_OUTCOMES = 50


def _outcome_detail(outcome: recurring.FiringOutcome) -> str:
    if outcome["outcome"] == recurring.REFUSED:
        return cells.wrapped(cells.with_note(cells.code(outcome["code"]), outcome["message"]))
    note = "had not ended yet" if outcome["outcome"] == recurring.SKIPPED else ""
    return cells.with_note(cells.job_link(outcome["job"]), note)


class RecurringJobAdmin(EntryAdmin):
    kind = ENTRY_KINDS["recurring_jobs"]
    layout = {
        "Schedule": {
            "class": "Class",
            "cron": "Cron",
            "timezone": "Time zone",
            "each_identity": "For each identity",
            "enabled": "Enabled",
            "run_as": "Run as",
        },
        "Job": {"job": "Job"},
    }
    entry_form = RecurringJobForm
    immutable_fields = ("class",)
    list_display = ["name", "workload_class", "when", "next_firing", "last_firing"]
    list_filter = [CLASS_FILTER]
    empty_message = "A recurring job is submitted on a schedule. A class's owner can add one."
    watches = "recurring_job job"

    def when(self, row: RecurringJob) -> str:
        return cells.with_note(cells.code(row.cron), row.timezone)

    @admin.display(description="Next firing (UTC)")
    def next_firing(self, row: RecurringJob) -> str:
        return cells.timestamp(row.next_at) if row.enabled else cells.label("Disabled")

    @admin.display(description="Last firing (UTC)")
    def last_firing(self, row: RecurringJob) -> str:
        counts = Counter(outcome["outcome"] for outcome in row.last_outcomes)
        labels = [cells.label(f"{counts[name]} {name}", colour) for name, colour in _COLOURS.items() if counts[name]]
        return cells.spaced(cells.timestamp(row.last_at), *labels)

    def get_sections(self, user: User, row: RecurringJob) -> Iterator[Section]:
        yield Facts("Firings (UTC)", {"Next": self.next_firing(row), "Last": self.last_firing(row)})
        yield from super().get_sections(user, row)

    def get_related_sections(self, user: User, row: RecurringJob) -> Iterator[Section]:
        if not row.last_at:
            return
        order = list(_COLOURS)
        outcomes = sorted(recurring.get_last_outcomes(user, row), key=lambda outcome: order.index(outcome["outcome"]))
        rows = []
        for outcome in outcomes[:_MAX_OUTCOMES]:
            label = cells.label(outcome["outcome"].capitalize(), _COLOURS[outcome["outcome"]])
            rows.append(Row(outcome["identity"], [cells.plain(outcome["identity"]), label, _outcome_detail(outcome)]))
        part = f": {len(rows)} of {len(outcomes)}" if len(rows) < len(outcomes) else ""
        yield Table(f"Last firing{part}", ["Identity", "Outcome", "Detail"], rows, "It had no job to submit.")
        own, empty = Q(recurring_job=row), "It has queued no job yet."
        yield related_table(Job, "Latest jobs", own, _MAX_JOBS, empty=empty, without=["workload_class"])
        firings = event_admin.get_events(self.kind.subject, row.name).filter(actor="")
        yield event_admin.events_table("Events", firings, row.name, without=["subject", "who"])

    def get_history(self, row: RecurringJob) -> Section:
        """Return the edits only, because the firings' events would soon push them off the page."""
        edits = event_admin.get_events(self.kind.subject, row.name).exclude(actor="")
        return event_admin.events_table("History", edits, row.name, without=["subject"])
