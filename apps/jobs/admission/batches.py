"""Submitting many jobs in one request. Each is accepted or refused separately, in order."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from django.contrib.auth.models import User

from apps.core.errors import Invalid, Refusal, TooLarge
from apps.core.units import MB
from apps.jobs.admission import services
from apps.jobs.admission.inline_html import split_html
from apps.jobs.admission.parsing import Upload
from apps.jobs.models import Job

MAX_JOBS = 1000
_CHUNK_JOBS, _CHUNK_BYTES = 100, 2 * MB
"""The limits of one transaction, which holds the locks of its jobs' classes."""


def submit(actor: User, jobs: Any, *, idempotency_key: str = "") -> list[Job | Refusal]:
    if not isinstance(jobs, list):
        raise Invalid('A batch is a JSON list of jobs, such as [{"url": "https://example.com"}].')
    if len(jobs) > MAX_JOBS:
        raise TooLarge(f"{len(jobs)} jobs are past the limit of {MAX_JOBS} in a batch.")
    services.validate_idempotency_key(idempotency_key)
    results: dict[int, Job | Refusal] = {}
    uploads: dict[int, Upload] = {}
    for index, job in enumerate(jobs):
        fields, html = split_html(job)
        try:
            uploads[index] = Upload(fields, _get_json_size(fields) + len(html or b""), html)
        except Refusal as refusal:
            results[index] = refusal
    for chunk in _split_into_chunks(uploads):
        # A client's own key cannot contain a tab.
        keyed = [(uploads[index], idempotency_key and f"{idempotency_key}\t{index}") for index in chunk]
        results.update(zip(chunk, services.submit_together(actor, keyed), strict=True))
    return [results[index] for index in range(len(jobs))]


def _split_into_chunks(uploads: Mapping[int, Upload]) -> Iterator[list[int]]:
    chunk: list[int] = []
    size = 0
    for index, upload in uploads.items():
        if chunk and (len(chunk) == _CHUNK_JOBS or size + upload.size > _CHUNK_BYTES):
            yield chunk
            chunk, size = [], 0
        chunk.append(index)
        size += upload.size
    if chunk:
        yield chunk


def _get_json_size(fields: Any) -> int:
    try:
        return len(json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass"))
    except RecursionError:
        raise TooLarge("The JSON is nested too deeply.") from None
