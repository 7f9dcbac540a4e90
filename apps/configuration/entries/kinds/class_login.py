"""Validate the `login` field of a class."""

from typing import Any

from apps.configuration.entries import embedded_jobs
from apps.jobspec.attempt import JobLimits
from apps.jobspec.login import Login
from apps.jobspec.validation import validate_model

_JOB_FIELDS = ("url", "steps", "recording", "secrets")


def _get_job_fields(login: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (login or {}).items() if name in _JOB_FIELDS}


def validate_login(
    login: dict[str, Any], stored: dict[str, Any] | None, class_name: str, limits: JobLimits
) -> dict[str, Any]:
    """Return the login to store. It is validated as a job, so recorded values can be kept or replaced with secrets."""
    login_fields = {name: value for name, value in login.items() if name not in _JOB_FIELDS}
    validate_model(
        Login, login_fields | {name: value for name, value in _get_job_fields(login).items() if name != "secrets"}
    )
    return login_fields | embedded_jobs.validate_job(
        _get_job_fields(login), _get_job_fields(stored) or None, class_name, limits
    )
