"""A class's representative job."""

import json
import re
from typing import Any

from apps.browser.order import MB, Limits
from apps.browser.urls import target_of
from apps.configuration.entries.fields import KEEP
from apps.core.errors import Invalid, TooLarge
from apps.jobs import request

Job = dict[str, Any]
_CREDENTIAL = re.compile("auth|cookie|key|password|secret|session|token", re.IGNORECASE)
_LARGEST_MB = 1


def masked(job: Job) -> Job:
    if not (headers := job.get("headers")):
        return job
    return job | {"headers": {name: KEEP if _CREDENTIAL.search(name) else value for name, value in headers.items()}}


def checked(job: Job, stored: Job | None, class_name: str, limits: Limits) -> Job:
    """The job to store, with the headers that it keeps."""
    read = request.read(request.Upload(job), limits).request
    if job.get("class", class_name) != class_name:
        raise Invalid(f"Must be {class_name!r}, or left out.", "class")
    if read.not_before:
        raise Invalid("A representative job has no schedule.", "not_before")
    if len(text := json.dumps(job)) > _LARGEST_MB * MB:
        raise TooLarge(f"It is past the limit of {_LARGEST_MB} MB.")
    plain: Job = json.loads(text)
    for name in [name for name, value in read.headers.items() if value == KEEP]:
        if not stored or name not in stored.get("headers", {}) or not _sites(job) <= _sites(stored):
            message = f"{KEEP} keeps the stored value, and there is none for the sites of this job. Give it."
            raise Invalid(message, "headers", name)
        plain["headers"][name] = stored["headers"][name]
    return plain


def _sites(job: Job) -> set[tuple[str, str]]:
    return {(url.partition(":")[0], str(target_of(url))) for _, url in request.JobRequest.model_validate(job).urls}
