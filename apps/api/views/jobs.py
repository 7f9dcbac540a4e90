"""Endpoints that submit, list, read, cancel and retry jobs, and download their artifacts."""

import re
from functools import partial
from typing import Any
from uuid import UUID

import django_filters as filters
from django.db.models import QuerySet
from django.http import Http404, HttpResponseBase, JsonResponse
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import mixins, viewsets
from rest_framework.decorators import action
from rest_framework.generics import get_object_or_404
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.reverse import reverse

from apps.api import job_headers, submissions
from apps.api.deferred_response import DeferredResponse
from apps.api.filters import WithClassFilterSet
from apps.api.parsers import REASON, parse_confirm_and_reason, read_upload
from apps.api.serializers import JobSerializer, JobSummarySerializer, serialize_job
from apps.api.views.base import get_user, post_action
from apps.core.errors import Invalid, NotFound
from apps.jobs import permissions, selectors
from apps.jobs.admission import manual_retry
from apps.jobs.admission.parsing import JobRequest
from apps.jobs.artifacts import downloads
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import IS_INCOMPLETE, Job, JobInput, JobState

MAX_WAIT_S = 3600

PREFER = OpenApiParameter(
    "Prefer", str, "header", description=f"`wait=30` waits up to 30 s for the job to end. Capped at {MAX_WAIT_S} s."
)
IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key", str, "header", description="Sending the same job with the same key gives the same job back."
)
CONFIRM = OpenApiParameter("confirm", bool, description="Also if the job may already have acted on the site.")
_FILE = {"type": "string", "contentMediaType": "application/octet-stream"}
JOB_BODY = {
    "application/json": JobRequest,
    "multipart/form-data": {
        "type": "object",
        "properties": {
            "job": {"type": "string", "description": "The job's other fields, as JSON."},
            "html": _FILE,
            "assets": {"type": "array", "items": _FILE, "description": "Each under its file name."},
        },
        "additionalProperties": _FILE | {"description": "An asset under the part's own name, such as img/logo.png."},
    },
}
_JOB_RESPONSES = {200: JobSerializer, 202: JobSerializer}
DOWNLOAD_RESPONSES = {(200, "*/*"): bytes, (200, "application/json"): {"type": ["object", "array"]}}
"""A file is served with its own content type, so generated clients must also expect JSON."""


class _RelatedNameFilter(filters.CharFilter):
    """Filter by the id of a named row. With a join, PostgreSQL cannot tell that a name is rare, and scans every job."""

    def filter(self, jobs: QuerySet[Job], name: str) -> QuerySet[Job]:
        if not name:
            return jobs
        relation, _, field = self.field_name.partition("__")
        model: Any = Job._meta.get_field(relation).related_model
        related_id = model.objects.filter(**{field: name}).values_list("pk", flat=True).first()
        return jobs.filter(**{relation: related_id}) if related_id else jobs.none()


class JobFilters(WithClassFilterSet):
    state = filters.MultipleChoiceFilter(choices=JobState.choices, distinct=False)
    region = _RelatedNameFilter("region__name")
    profile = _RelatedNameFilter("profile__name")
    identity = _RelatedNameFilter("identity__name")
    recurring_job = _RelatedNameFilter("recurring_job__name")
    submitter = _RelatedNameFilter("submitter__username")
    error_code = filters.CharFilter()
    incomplete = filters.ChoiceFilter(
        choices=[("true", "Succeeded, but may be incomplete"), ("false", "Every other job")], method="filter_incomplete"
    )
    created_after = filters.IsoDateTimeFilter("created_at", "gte")
    created_before = filters.IsoDateTimeFilter("created_at", "lt")
    class_ = _RelatedNameFilter("workload_class__name")

    def filter_incomplete(self, jobs: QuerySet[Job], name: str, value: str) -> QuerySet[Job]:
        return jobs.filter(IS_INCOMPLETE if value == "true" else ~IS_INCOMPLETE)


def _parse_prefer_wait(request: Request) -> float:
    match = re.search(r'(?:^|,)\s*wait\s*=\s*"?([^,;"]*)', request.headers.get("Prefer", ""), re.I)
    if not match:
        return 0
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", match[1].strip()):
        raise Invalid("`wait` takes a number of seconds, as in `Prefer: wait=30`.", "Prefer")
    return min(float(match[1]), MAX_WAIT_S)


class JobViewSet(mixins.ListModelMixin, viewsets.GenericViewSet):
    """Jobs, the newest first."""

    serializer_class = JobSummarySerializer
    filterset_class = JobFilters
    ordering = ["-created_at", "id"]

    def get_queryset(self) -> QuerySet[Job]:
        return JobSummarySerializer.get_queryset().without_trials()

    def _get_job(self) -> Job:
        return get_object_or_404(Job.objects.defer("result"), pk=self.kwargs["pk"])

    def _job_response(self, job: Job, status_while_open: int) -> HttpResponseBase:
        """Serialize a job that was loaded with all its details."""
        status = 200 if job.has_ended else status_while_open
        location = reverse("job-detail", [job.pk], request=self.request)
        return JsonResponse(serialize_job(job, self.request), status=status, headers={"Location": location})

    def _job_response_after_wait(self, wait_s: float, job: Job, status_while_open: int) -> HttpResponseBase:
        if wait_s and not job.has_ended:
            build_response = partial(self._job_response, status_while_open=status_while_open)
            return DeferredResponse(job, wait_s, selectors.get_job_detail, build_response)
        return self._job_response(selectors.get_job_detail(job.pk), status_while_open)

    @extend_schema(request=JOB_BODY, parameters=[PREFER, IDEMPOTENCY_KEY], responses=_JOB_RESPONSES)
    def create(self, request: Request) -> HttpResponseBase:
        """Submit a job. The answer is 202, or 200 if the job has ended."""
        wait_s = _parse_prefer_wait(request)
        job = submissions.submit(request, read_upload)
        response = self._job_response_after_wait(wait_s, job, 202)
        if not (wait_s or job.has_ended):
            response.status_code = 202  # even if the job has ended since it was submitted
        return response

    @extend_schema(parameters=[PREFER], responses=JobSerializer)
    def retrieve(self, request: Request, pk: str) -> HttpResponseBase:
        """Read a job."""
        wait_s = _parse_prefer_wait(request)
        try:
            job_id = UUID(pk)
        except ValueError:
            raise Http404 from None
        job = selectors.get_job_detail(job_id)
        if wait_s and not job.has_ended:
            return self._job_response_after_wait(wait_s, job, 200)
        return self._job_response(job, 200)

    @post_action(request=None, parameters=[PREFER], responses=_JOB_RESPONSES)
    def cancel(self, request: Request, pk: str) -> HttpResponseBase:
        """Cancel a job. The answer is 202 while a running job is being stopped, and 200 once it has ended."""
        wait_s, job = _parse_prefer_wait(request), self._get_job()
        job_transitions.cancel(get_user(request), job)
        return self._job_response_after_wait(wait_s, job, 202)

    @post_action(request=None, parameters=[PREFER, CONFIRM, REASON], responses=_JOB_RESPONSES)
    def retry(self, request: Request, pk: str) -> HttpResponseBase:
        """Run a failed or expired job again. The answer is the new job, and the same one when this is repeated."""
        wait_s, (confirmed, reason) = _parse_prefer_wait(request), parse_confirm_and_reason(request)
        retry = manual_retry.retry(get_user(request), self._get_job().pk, confirmed=confirmed, reason=reason)
        return self._job_response_after_wait(wait_s, Job.objects.defer("result").get(retry_of=retry.original_id), 202)

    @extend_schema(responses=dict)
    @action(detail=True)
    def input(self, request: Request, pk: str) -> Response:
        """Read what a job asked of the browser, with the sizes of its files."""
        job = self._get_job()
        permissions.require_content_access(get_user(request), job)
        stored = JobInput.objects.defer("encrypted_html").filter(job=job).first()
        if stored is None:
            raise NotFound("The class's retention has removed the job's input.")
        return Response(stored.summary())

    @extend_schema(
        parameters=[OpenApiParameter("name", str, "path"), *job_headers.SCHEMA], responses=DOWNLOAD_RESPONSES
    )
    @action(detail=True, url_path="artifacts/(?P<name>[^/]+)")
    def artifact(self, request: Request, pk: str, name: str) -> Any:
        """Download an artifact."""
        job = self._get_job()
        permissions.require_content_access(get_user(request), job)
        response = downloads.build_response(get_object_or_404(job.artifacts.all(), name=name))
        return job_headers.add_job_headers(response, job)
