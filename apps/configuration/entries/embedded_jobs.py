"""Validate the jobs that policy entries contain: representative jobs, logins and recurring jobs."""

import json
from typing import Any
from urllib.parse import urlsplit

from apps.configuration.entries.changes import PolicyEdit
from apps.configuration.entries.fields import MASK
from apps.core.errors import Invalid, TooLarge
from apps.core.job_limits import JobLimits
from apps.core.units import MB
from apps.identities.models import Identity
from apps.jobs.admission import parsing as job_parsing
from apps.jobs.admission import policy_checks
from apps.jobspec import recording_redaction
from apps.jobspec.login import Login
from apps.jobspec.recording import Recording
from apps.jobspec.validation import validate_model
from apps.jobspec.work import Work
from apps.policies.models import Profile, WorkloadClass

JobFields = dict[str, Any]
_MAX_JOB_MB = 1
_LOGIN_JOB_FIELDS = ("url", "steps", "recording", "secrets")


def validate_job(job: JobFields, stored: JobFields | None, class_name: str, limits: JobLimits) -> JobFields:
    """Return the job to store, with a masked password, headers and recorded values replaced by the stored ones."""
    job = job_parsing.wrap_recorder_export(job)
    upload = job_parsing.Upload(job | {"secrets": {}} if job.get("recording") else job)
    parsed = job_parsing.parse_submission(upload, limits).request
    if parsed.recording:
        job = _restore_masked_recording(job, stored, limits)
    if job.get("class", class_name) != class_name:
        raise Invalid(f"Must be {class_name!r}, or left out.", "class")
    if parsed.not_before:
        raise Invalid("A job in policy takes no time of its own.", "not_before")
    for place, url in parsed.urls:
        if "@" in urlsplit(url).netloc:
            raise Invalid("Export would print these credentials. Give them in `auth`.", *place)
    if len(text := json.dumps(job)) > _MAX_JOB_MB * MB:
        raise TooLarge(f"It is past the limit of {_MAX_JOB_MB} MB.")
    result: JobFields = json.loads(text)
    for name in [name for name, value in parsed.headers.items() if value == MASK]:
        result["headers"][name] = _get_stored_value(job, stored, "headers", name)
    if parsed.auth and parsed.auth.password == MASK:
        result["auth"]["password"] = _get_stored_value(job, stored, "auth", "password")
    if result != stored:
        job_parsing.require_origins(parsed)
    return result


def _get_stored_value(job: JobFields, stored: JobFields | None, field: str, name: str) -> str:
    """Return the value that a mask stands for, unless the job would now send it to another origin."""
    value: str | None = (stored.get(field) or {}).get(name) if stored else None
    if not stored or value is None or not _get_origins(job) <= _get_origins(stored):
        message = f"{MASK} keeps the stored value, and there is none for the sites of this job. Give it."
        raise Invalid(message, field, name)
    return value


def validate_login(login: JobFields, stored: JobFields | None, class_name: str, limits: JobLimits) -> JobFields:
    """Return a class's login to store. Its steps are validated as a job, with the same handling of secrets."""
    parsed = validate_model(Login, {name: value for name, value in login.items() if name != "secrets"})
    for place, _ in parsed.work.uploads:
        raise Invalid("A login has no `assets`, so it cannot upload a file.", *place)
    other_fields = {name: value for name, value in login.items() if name not in _LOGIN_JOB_FIELDS}
    job = {name: value for name, value in login.items() if name in _LOGIN_JOB_FIELDS}
    stored_job = {name: value for name, value in (stored or {}).items() if name in _LOGIN_JOB_FIELDS}
    return other_fields | validate_job(job, stored_job or None, class_name, limits)


def _restore_masked_recording(job: JobFields, stored: JobFields | None, limits: JobLimits) -> JobFields:
    """Restore masked values before `secrets` is applied, so that a stored value can also be replaced with a secret."""
    stored_recording = stored.get("recording") if stored and _get_origins(job) <= _get_origins(stored) else None
    masked = Recording.model_validate(job["recording"]).to_stored_json()
    unmasked = job | {"recording": recording_redaction.restore_typed_text(masked, stored_recording)}
    recording = job_parsing.parse_submission(job_parsing.Upload(unmasked), limits).work()["recording"]
    return {name: value for name, value in job.items() if name != "secrets"} | {"recording": recording}


def validate_references(edit: PolicyEdit, job: JobFields, workload_class: WorkloadClass) -> None:
    """Check a job's or a login's profile, identity and region. Call it once every entry of a file has been written."""
    profile = edit.find(Profile, name, "profile") if (name := job.get("profile")) else workload_class.profile
    policy_checks.require_touch(Work.model_validate({"steps": job.get("steps", [])}), profile)
    if (name := job.get("identity")) and edit.find(Identity, name, "identity").workload_class != workload_class:
        raise Invalid(f"The identity {name} does not belong to the class {workload_class}.", "identity")
    if (name := job.get("region")) and not workload_class.class_routes.filter(region__name=name).exists():
        raise Invalid(f"The class {workload_class} has no route in that region.", "region")


def _get_origins(job: JobFields) -> set[str]:
    return job_parsing.JobRequest.model_validate(job | {"secrets": {}}).named_origins
