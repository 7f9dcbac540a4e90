"""Endpoints that submit or retry many jobs in one request, with a result for each job."""

from collections.abc import Iterable
from typing import Annotated, Any
from uuid import UUID

from django.http import JsonResponse
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import Field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.views import APIView

from apps.api import problems
from apps.api.openapi import ProblemSerializer
from apps.api.parsers import REASON, parse_body, parse_confirm_and_reason
from apps.api.serializers import JobSummarySerializer
from apps.api.views.base import get_user
from apps.api.views.jobs import CONFIRM
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import ConfirmationRequired, Invalid, Refusal
from apps.jobs.admission import batches, manual_retry
from apps.jobs.admission.inline_html import parse_jobs
from apps.jobs.models import Job
from apps.jobspec.base import Model
from apps.policies.models import WorkloadClass

JobId = Annotated[UUID, Field(strict=False)]
_IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key", str, "header", description="Covers each job by its place in the list."
)
_BATCH_SCHEMA = {"type": "array", "items": {"$ref": "#/components/schemas/JobRequest"}, "maxItems": batches.MAX_JOBS}


class BatchItemSerializer(serializers.Serializer):
    status = serializers.IntegerField(help_text="What a request for this job alone would have been answered with.")
    job = JobSummarySerializer(required=False)
    error = ProblemSerializer(required=False)


class BatchAnswerSerializer(serializers.Serializer):
    results = BatchItemSerializer(many=True)


class RetryItemSerializer(BatchItemSerializer):
    retry_of = serializers.UUIDField()


class RetryAnswerSerializer(serializers.Serializer):
    results = RetryItemSerializer(many=True)
    after = serializers.UUIDField(allow_null=True, help_text="If more jobs match: send it back as `after`.")


class RetryChoice(Model):
    """Either `ids`, or a `class` with what narrows it."""

    ids: Annotated[list[JobId], Field(max_length=batches.MAX_JOBS)] | None = None
    class_: str | None = Field(None, alias="class")
    """Its failed and expired jobs that have not been run again, the oldest first."""
    code: str | None = None
    """Only those with this error code."""
    since: str | None = None
    """Only those that ended within this time, such as 15m, 1h or 7d."""
    after: JobId | None = None
    """From the answer before."""
    dry_run: bool = False
    """Answer as it would, and make no job."""


def _serialize_jobs(request: Request, job_ids: Iterable[UUID | None]) -> dict[UUID | None, Any]:
    jobs = list(JobSummarySerializer.get_queryset().filter(pk__in=set(job_ids)))
    serialized = JobSummarySerializer(jobs, many=True, context={"request": request}).data
    return dict(zip((job.pk for job in jobs), serialized, strict=True))


def _refusal_item(refusal: Refusal) -> dict[str, Any]:
    if isinstance(refusal, ConfirmationRequired):
        refusal.faults.append(problems.HOW_TO_CONFIRM)
    retry_after = {} if refusal.retry_after_s is None else {"retry_after_s": refusal.retry_after_s}
    error = problems.build_problem(refusal.status, refusal.code, str(refusal), refusal.faults)
    return {"status": refusal.status, "error": error | retry_after}


class BatchSubmitView(APIView):
    @extend_schema(
        request={"application/json": _BATCH_SCHEMA}, responses=BatchAnswerSerializer, parameters=[_IDEMPOTENCY_KEY]
    )
    def post(self, request: Request) -> JsonResponse:
        """Submit up to 1,000 jobs. The answer is 200, with an item for each in the same order."""
        key = request.headers.get("Idempotency-Key", "")
        outcomes = batches.submit(get_user(request), parse_jobs(request.body or b"null"), idempotency_key=key)
        serialized = _serialize_jobs(request, (job.pk for job in outcomes if isinstance(job, Job)))
        results = [
            {"status": 200 if outcome.has_ended else 202, "job": serialized[outcome.pk]}
            if isinstance(outcome, Job)
            else _refusal_item(outcome)
            for outcome in outcomes
        ]
        return JsonResponse({"results": results})


class BulkRetryView(APIView):
    @extend_schema(
        operation_id="jobs_retry_many",
        request=RetryChoice,
        responses=RetryAnswerSerializer,
        parameters=[CONFIRM, REASON],
    )
    def post(self, request: Request) -> JsonResponse:
        """Run up to 1,000 failed or expired jobs again. The answer is 200, with an item for each."""
        (confirmed, reason), choice = parse_confirm_and_reason(request), parse_body(RetryChoice, request)
        user, job_ids = get_user(request), self._select_jobs(choice)
        page = job_ids[: batches.MAX_JOBS]
        retries = list(manual_retry.retry_each(user, page, confirmed=confirmed, dry_run=choice.dry_run, reason=reason))
        serialized = _serialize_jobs(request, (retry.job_id for retry in retries))
        results = []
        for retry in retries:
            item = _refusal_item(retry.refusal) if retry.refusal else {"status": 202 if retry.is_new else 200}
            job = {"job": serialized[retry.job_id]} if retry.job_id else {}
            results.append({"retry_of": retry.original_id, **item, **job})
        return JsonResponse({"results": results, "after": page[-1] if len(job_ids) > len(page) else None})

    def _select_jobs(self, choice: RetryChoice) -> list[UUID]:
        if choice.ids is not None and not choice.get_set_fields("class_", "code", "since", "after"):
            return choice.ids
        if choice.ids is not None or choice.class_ is None:
            raise Invalid("Give `ids`, or `class` with its `code` and `since`.")
        workload_class = get_by_name(WorkloadClass.objects.all(), choice.class_, "class")
        since = None if choice.since is None else manual_retry.parse_duration(choice.since, "since")
        jobs = manual_retry.get_retryable_jobs(get_user(self.request), workload_class, choice.code, since, choice.after)
        return list(jobs.values_list("pk", flat=True)[: batches.MAX_JOBS + 1])
