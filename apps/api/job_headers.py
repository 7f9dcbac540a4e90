"""The response headers that name the job behind a file, and report its warnings."""

from django.http import HttpResponseBase
from drf_spectacular.utils import OpenApiParameter

from apps.api.serializers import INCOMPLETE_HELP
from apps.jobs import warning_codes
from apps.jobs.models import Job

SCHEMA = [
    OpenApiParameter("Loadline-Job", str, "header", description="The job's id.", response=[200]),
    OpenApiParameter("Loadline-Warnings", str, "header", description="Its warnings' codes.", response=[200]),
    OpenApiParameter(
        "Loadline-Incomplete", str, "header", enum=["true", "false"], description=INCOMPLETE_HELP, response=[200]
    ),
]


def add_job_headers(response: HttpResponseBase, job: Job) -> HttpResponseBase:
    response["Loadline-Job"] = str(job.pk)
    response["Loadline-Warnings"] = ", ".join(warning_codes.get_codes(job.warnings))
    response["Loadline-Incomplete"] = "true" if job.incomplete else "false"
    return response
