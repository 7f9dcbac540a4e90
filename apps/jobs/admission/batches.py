"""Submitting many jobs in one request. Each is accepted or refused separately, in order."""

import json
from typing import Any

from django.contrib.auth.models import User

from apps.core.errors import Invalid, Refusal, TooLarge
from apps.jobs.admission import services
from apps.jobs.admission.inline_html import split_html
from apps.jobs.admission.parsing import Upload
from apps.jobs.models import Job

MAX_JOBS = 1000


def submit(actor: User, jobs: Any, *, idempotency_key: str = "") -> list[Job | Refusal]:
    if not isinstance(jobs, list):
        raise Invalid('A batch is a JSON list of jobs, such as [{"url": "https://example.com"}].')
    if len(jobs) > MAX_JOBS:
        raise TooLarge(f"{len(jobs)} jobs are past the limit of {MAX_JOBS} in a batch.")
    services.validate_idempotency_key(idempotency_key)
    results: list[Job | Refusal] = []
    for index, job in enumerate(jobs):
        try:
            fields, html = split_html(job)
            upload = Upload(fields, _get_json_size(fields) + len(html or b""), html)
            results.append(services.submit(actor, upload, idempotency_key=idempotency_key, batch_index=index))
        except Refusal as refusal:
            results.append(refusal)
    return results


def _get_json_size(fields: Any) -> int:
    try:
        return len(json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass"))
    except RecursionError:
        raise TooLarge("The JSON is nested too deeply.") from None
