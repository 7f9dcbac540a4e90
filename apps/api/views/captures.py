"""The screenshot, PDF and content endpoints. Each submits an ordinary job, waits for it and returns its output."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.request import Request
from rest_framework.views import APIView

from apps.api import job_headers, problems, submissions
from apps.api.deferred_response import DeferredResponse
from apps.api.parsers import read_upload
from apps.api.views.base import get_user
from apps.api.views.jobs import IDEMPOTENCY_KEY, JOB_BODY
from apps.core.errors import Invalid, NotFound, Unavailable
from apps.core.failures import ErrorKind
from apps.jobs import selectors as job_selectors
from apps.jobs.admission.job_json import with_output
from apps.jobs.admission.parsing import Upload
from apps.jobs.artifacts import downloads
from apps.jobs.lifecycle import transitions as job_transitions


class CaptureView(APIView):
    output_type = ""

    def post(self, request: Request) -> HttpResponseBase:
        job = submissions.submit(request, partial(_read_capture, self.output_type))
        user, key = get_user(request), request.headers.get("Idempotency-Key")
        # A caller with an idempotency key may repeat the request, so a disconnect does not cancel the job.
        cancel = None if key else partial(job_transitions.cancel, user, job)
        build_response = partial(_build_response, cancel)
        return DeferredResponse(job, math.inf, job_selectors.get_job_with_output, build_response, on_disconnect=cancel)


def _read_capture(output_type: str, request: Request) -> Upload:
    upload = read_upload(request)
    if not isinstance(upload.fields, dict):
        return upload  # admission will report it
    if upload.fields.get("not_before") is not None:
        raise Invalid("A job for later goes to POST /api/v1/jobs.", "not_before")
    return dataclasses.replace(upload, fields=with_output(upload.fields, {"type": output_type}))


def _build_response(cancel: Callable[[], None] | None, job: "job_selectors.JobWithOutput") -> HttpResponseBase:
    if not job.has_ended:
        if cancel:
            cancel()
        raise Unavailable("The server is stopping. Send the request again.", retry_after_s=5)
    response: HttpResponseBase
    if error := job.error:
        status = 504 if error["kind"] in (ErrorKind.TIMEOUT, ErrorKind.CAPACITY) else 422
        response = problems.problem_response(
            status, error["code"], error["message"], job=job.pk, kind=error["kind"], step=error["step"]
        )
    elif job.output:
        response = downloads.build_response(job.output)
    else:
        raise NotFound("The class's retention has removed the job's output.")
    return job_headers.add_job_headers(response, job)


def _build_view(output_type: str, summary: str, *content_types: str) -> type[CaptureView]:
    schema = extend_schema(
        operation_id=output_type,
        summary=summary,
        description="Runs a job and answers with its output. Hanging up cancels the job, unless it has a key.",
        tags=["captures"],
        request=JOB_BODY,
        responses={(200, content_type): bytes for content_type in content_types},
        parameters=[IDEMPOTENCY_KEY, *job_headers.SCHEMA],
    )
    return extend_schema_view(post=schema)(type(output_type.title(), (CaptureView,), {"output_type": output_type}))


ScreenshotView = _build_view("screenshot", "Take a screenshot", "image/png", "image/jpeg", "image/webp")
PdfView = _build_view("pdf", "Print a PDF", "application/pdf")
ContentView = _build_view(
    "content", "Get the page as HTML, plain text or Markdown", "text/html", "text/plain", "text/markdown"
)
