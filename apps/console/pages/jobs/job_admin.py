"""Job pages: the list, the detail page, cancelling, running again and downloading artifacts."""

import re
from collections.abc import Iterator, Sequence
from typing import cast
from uuid import UUID

from django import forms
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import URLPattern

from apps.capacity.models import Measurement
from apps.console.components import cells
from apps.console.components.changelist import CLASS_FILTER, condition_filter, name_filter, state_filter
from apps.console.components.forms import ReasonForm, handle_form
from apps.console.components.rendering import get_user
from apps.console.pages.base_admin import READ_METHODS, ConsoleAdmin, redirect_to
from apps.console.pages.event_admin import history_table
from apps.console.pages.jobs import explanations, job_sections, try_job
from apps.console.pages.row_types import JobRow
from apps.core.errors import Conflict, NotFound
from apps.core.failures import ErrorKind
from apps.core.rendering.sections import Banner, Button, Facts, Section
from apps.core.states import Colour
from apps.identities.models import Identity
from apps.jobs import permissions as job_permissions
from apps.jobs.admission import manual_retry
from apps.jobs.artifacts import downloads
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import IS_INCOMPLETE, Job, JobQuerySet, JobState
from apps.jobs.queue import wait_reasons

_LIST_FIELDS = (
    *("state", "error", "error_code", "cancel_requested_at", "attempt_count", "created_at", "finished_at"),
    *("warnings", "workload_class__name", "identity__name", "submitter__username"),
)


class RiskyRetryForm(ReasonForm):
    confirmed = forms.BooleanField(label="It is safe to run again")


def _trial_banner(job: Job) -> Banner:
    host = cells.link(job.trial_host)
    if job.reservation is None:
        text = cells.spaced("Loadline ran it to prove the host", host)
        return Banner("A trial job", text, Colour.INFO, "It ignores pauses, feeds no figure and is in no list.")
    measurement = Measurement.objects.filter(reservation=job.reservation).only("pk").first()
    purpose = cells.link(measurement, job.reservation.purpose) if measurement else job.reservation.purpose
    text = cells.spaced("It is the class's representative job, run on the host", host, "for", purpose)
    note = "Some of these are cancelled or timed out on purpose. It ignores pauses, and is in no list."
    return Banner("A trial job", text, Colour.INFO, note)


class JobAdmin(ConsoleAdmin):
    list_display = ["job", "state", "workload_class", "identity", "submitter", "attempts", "submitted", "ended_after"]
    list_filter = [
        state_filter(JobState),
        condition_filter("result", {"incomplete": IS_INCOMPLETE}),
        CLASS_FILTER,
        name_filter("identity", Identity),
        name_filter("submitter", User),
    ]
    search_fields = ["id"]
    search_help_text = "The start of an id, or an error code"
    ordering = ["-created_at"]
    empty_message = "No job yet. Choose Try a job, or run: loadline submit https://example.com -o page.png"
    watches = "job host class route response"
    """Any of these events can change why a job waits."""
    list_select_related = ["workload_class", "identity", "submitter"]
    deferred_fields = ["result", "workload_class__representative"]

    def get_search_results(self, request: HttpRequest, queryset: QuerySet, search_term: str) -> tuple[QuerySet, bool]:
        queryset = cast(JobQuerySet, queryset).without_trials().only(*_LIST_FIELDS)
        term = search_term.strip().lower()
        if re.fullmatch("[0-9a-f]{1,32}", digits := term.replace("-", "")):
            # A range can use the primary key's index, and LIKE cannot.
            return queryset.filter(pk__range=(UUID(digits.ljust(32, "0")), UUID(digits.ljust(32, "f")))), False
        return queryset.filter(error_code=term) if term else queryset, False

    def prepare_rows(self, jobs: Sequence[JobRow]) -> None:
        reasons = wait_reasons.get_wait_reasons(jobs)
        for job in jobs:
            job.wait_reason = reasons.get(job.pk)

    def job(self, job: Job) -> str:
        return cells.job_link(job.pk)

    def state(self, job: JobRow) -> str:
        state = cells.state(JobState(job.state))
        if reason := job.wait_reason:
            return cells.with_note(state, f"waits for {explanations.WAIT_REASONS[reason][0]}")
        if job.state == JobState.FAILED and job.error:
            title = explanations.get_error_title(ErrorKind(job.error["kind"]), job.error_code)
            return cells.narrow(cells.with_note(state, title))
        if job.incomplete:
            label = cells.label("Incomplete", Colour.WARNING)
            return cells.narrow(cells.with_note(cells.spaced(state, label), ", ".join(job.incomplete_codes)))
        is_stopping = job.state == JobState.RUNNING and job.cancel_requested_at
        return cells.with_note(state, "asked to stop" if is_stopping else "")

    def attempts(self, job: Job) -> int:
        return job.attempt_count

    def submitted(self, job: Job) -> str:
        return cells.ago(job.created_at)

    def ended_after(self, job: Job) -> str:
        return cells.duration((job.finished_at - job.created_at).total_seconds()) if job.finished_at else cells.NOTHING

    def get_title(self, job: Job) -> str:
        return f"Job {str(job.pk)[:8]}"

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        yield Button("Try a job", cells.url(Job, "try"), style="primary")

    def get_watches(self, job: Job) -> str:
        return self.watches if job.state == JobState.QUEUED else f"job:{job.pk}"

    def get_sections(self, user: User, job: JobRow) -> Iterator[Section]:
        self.prepare_rows([job])
        if job.trial_host:
            yield _trial_banner(job)
        yield from job_sections.wait_banners(job, job.wait_reason)
        yield from job_sections.error_sections(user, job)
        retry_id = job.retries.values_list("pk", flat=True).first()
        related = {
            "Recurring job": job.recurring_job and cells.link(job.recurring_job),
            "Retry of": job.retry_of_id and cells.job_link(job.retry_of_id),
            "Retried as": retry_id and cells.job_link(retry_id),
        }
        facts = {
            "State": self.state(job),
            "Class": cells.link(job.workload_class),
            "Region": cells.link(job.region),
            "Profile": cells.link(job.profile),
            "Identity": cells.link(job.identity),
            "Submitter": cells.link(job.submitter),
            "Submitted": cells.timestamp(job.created_at),
            "Ended after": self.ended_after(job),
            "Timeout": cells.duration(job.timeout_s),
            "Repeatable": cells.plain(job.repeatable),
            **{name: value for name, value in related.items() if value},
        }
        yield Facts("Job", facts, footer=cells.pairs([("Id", cells.code(job.pk))]))
        folded: list[Section] = []
        if job_permissions.can_see_content(user, job):
            summary, *folded = job_sections.input_sections(job)
            yield summary
            yield from job_sections.output_sections(job)
        else:
            yield Banner("Input, result and artifacts are hidden", job_permissions.CONTENT_HIDDEN_MESSAGE)
        yield from job_sections.attempt_sections(job, with_assignments=True)
        yield from folded
        yield history_table("job", job.pk)

    def get_buttons(self, user: User, job: Job) -> Iterator[Button]:
        if not job.has_ended and not job.cancel_requested_at and job_permissions.can_cancel(user, job):
            yield Button("Cancel job", cells.object_url(job, "cancel"), posts=True, style="danger")
        if not manual_retry.get_conflict(job) and job_permissions.can_cancel(user, job) and not job.retries.exists():
            yield Button("Run again", cells.object_url(job, "retry"))

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("try/", "try", try_job.try_job_view),
            self.path("try/<pk>/", "tried", try_job.result_view),
            self.action_path("cancel", job_transitions.cancel),
            self.path("<pk>/retry/", "retry", self.retry),
            self.path("<pk>/artifacts/<int:number>/", "artifact", self.download, READ_METHODS),
        ]

    def retry(self, request: HttpRequest, job: Job) -> HttpResponse:
        manual_retry.require_permission(get_user(request), job)
        if obstacle := manual_retry.get_conflict(job):
            raise Conflict(obstacle)

        def retry(form: ReasonForm) -> HttpResponse:
            done = manual_retry.retry(get_user(request), job.pk, **form.cleaned_data)
            return redirect_to(request, cells.url(Job, "change", done.job_id))

        risk = manual_retry.get_confirmation_warning(job)
        what = f"A new job gets the same input, in the name of {job.submitter}, under today's policy."
        notice = Banner("Run this job again?", f"{risk or ''} {what}".strip(), Colour.WARNING if risk else Colour.INFO)
        form = RiskyRetryForm(request) if risk else ReasonForm(request)
        return handle_form(request, form, retry, title="Run again", crumbs=self.crumbs(job), notice=notice)

    def download(self, request: HttpRequest, job: Job, number: int) -> HttpResponseBase:
        job_permissions.require_content_access(get_user(request), job)
        if artifact := job.artifacts.filter(pk=number).first():
            return downloads.build_response(artifact)
        raise NotFound("The job has no such artifact.")
