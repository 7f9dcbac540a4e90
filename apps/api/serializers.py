"""The serializers that several views share: those of jobs, and a base class. The others are beside their views."""

import threading
from typing import Any

from django.db.models import OuterRef, Prefetch, Subquery
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.reverse import reverse

from apps.core.failures import ErrorKind
from apps.jobs import permissions as job_permissions
from apps.jobs import warning_codes
from apps.jobs.models import Artifact, Attempt, Job, JobQuerySet
from apps.jobs.queue import wait_reasons

INCOMPLETE_HELP = (
    "It succeeded, but its result may be incomplete, because it has one of these warnings: "
    f"{', '.join(f'`{code}`' for code in warning_codes.INCOMPLETE)}."
)


def related_name_field(relation: str, **options: Any) -> serializers.CharField:
    return serializers.CharField(source=f"{relation}.name", read_only=True, **options)


# Renames the field `class_` to `class`, a keyword in Python. A docstring would be inherited in the OpenAPI schema.
class WithClassSerializer(serializers.Serializer):
    def get_fields(self) -> dict[str, serializers.Field]:
        return {name.removesuffix("_"): field for name, field in super().get_fields().items()}


class ErrorSerializer(serializers.Serializer):
    kind = serializers.ChoiceField([kind.value for kind in ErrorKind])
    code = serializers.CharField()
    message = serializers.CharField()
    step = serializers.IntegerField(allow_null=True, help_text="The step that failed, counted from 1.")
    status = serializers.IntegerField(allow_null=True, help_text="The site's HTTP status, for `http_error`.")


class WarningSerializer(serializers.Serializer):
    code = serializers.CharField()
    message = serializers.CharField()


class ArtifactSerializer(serializers.ModelSerializer):
    url = serializers.SerializerMethodField()

    class Meta:
        model = Artifact
        fields = ["name", "url", "content_type", "bytes", "purpose"]

    def get_url(self, artifact: Artifact) -> str:
        return reverse("job-artifact", [artifact.job_id, artifact.name], request=self.context["request"])


class AttemptSerializer(serializers.ModelSerializer):
    host = related_name_field("host")
    release = related_name_field("release")
    timings_ms = serializers.DictField(
        child=serializers.FloatField(), help_text="`queued`, `context`, `navigation`, `work` and `close`."
    )

    class Meta:
        model = Attempt
        fields = [
            *("number", "host", "group", "release", "boundary", "warm", "assignment"),
            *("started_at", "finished_at", "timings_ms", "error_kind", "error_code"),
        ]


class _JobListSerializer(serializers.ListSerializer):
    def to_representation(self, data: Any) -> list[Any]:
        self.context["waiting"] = wait_reasons.get_wait_reasons(data)
        return super().to_representation(data)


class JobSummarySerializer(WithClassSerializer, serializers.ModelSerializer):
    """Without the result, which may be megabytes."""

    class_ = related_name_field("workload_class")
    region = related_name_field("region")
    profile = related_name_field("profile")
    identity = related_name_field("identity", allow_null=True)
    submitter = serializers.CharField(source="submitter.username")
    recurring_job = related_name_field("recurring_job", allow_null=True)
    retry_of = serializers.UUIDField(source="retry_of_id", allow_null=True, help_text="The job that it runs again.")
    retried_as = serializers.UUIDField(allow_null=True, help_text="The job that runs it again.")
    waiting_for = serializers.SerializerMethodField()
    error = ErrorSerializer(allow_null=True)
    warnings = WarningSerializer(many=True)
    incomplete = serializers.BooleanField(help_text=INCOMPLETE_HELP)
    artifacts = ArtifactSerializer(many=True, source="all_artifacts")
    attempts = AttemptSerializer(many=True, source="all_attempts")
    cancel_requested = serializers.SerializerMethodField()

    class Meta:
        model = Job
        list_serializer_class = _JobListSerializer
        fields = [
            *("id", "class_", "state", "waiting_for", "region", "profile", "identity", "submitter", "recurring_job"),
            *("retry_of", "retried_as", "created_at", "finished_at", "cancel_requested", "error", "warnings"),
            *("incomplete", "artifacts", "artifacts_removed", "attempts"),
        ]

    @staticmethod
    def get_queryset() -> JobQuerySet:
        attempts = Prefetch("attempts", Attempt.objects.select_related("host", "release"), "all_attempts")
        related = ("workload_class", "region", "profile", "identity", "submitter", "recurring_job")
        large_columns = ("workload_class__representative", "recurring_job__job", "recurring_job__last_outcomes")
        retry = Subquery(Job.objects.filter(retry_of=OuterRef("pk")).values("pk"))
        jobs = Job.objects.select_related(*related).defer("result", *large_columns).annotate(retried_as=retry)
        return jobs.prefetch_related(attempts, Prefetch("artifacts", to_attr="all_artifacts"))

    @extend_schema_field(serializers.ChoiceField(wait_reasons.WaitingFor.choices, allow_null=True))
    def get_waiting_for(self, job: Job) -> str | None:
        reasons = self.context["waiting"] if "waiting" in self.context else wait_reasons.get_wait_reasons([job])
        return reasons.get(job.pk)

    def get_cancel_requested(self, job: Job) -> bool:
        return job.cancel_requested_at is not None

    def to_representation(self, job: Job) -> dict[str, Any]:
        data = super().to_representation(job)
        if job_permissions.can_see_content(self.context["request"].user, job):
            return data
        hidden: dict[str, Any] = {"artifacts": [], "result": None} if "result" in data else {"artifacts": []}
        return data | hidden | job_permissions.redact_messages(job)


class JobSerializer(JobSummarySerializer):
    """The result, the artifacts and the words of messages are only for its submitter, its class's owner and admins."""

    result = serializers.DictField(allow_null=True, help_text="Values by their `as`.")

    class Meta(JobSummarySerializer.Meta):
        fields = [*JobSummarySerializer.Meta.fields, "result"]


class _ThreadLocalSerializer(threading.local):
    """One JobSerializer per thread. Building its fields takes many times as long as serializing a job."""

    def __init__(self) -> None:
        self.serializer = JobSerializer(context={})


_thread_local = _ThreadLocalSerializer()


def serialize_job(job: Job, request: Request) -> dict[str, Any]:
    context: Any = _thread_local.serializer.context
    context["request"] = request
    try:
        return _thread_local.serializer.to_representation(job)
    finally:
        context.clear()
