"""Deciding when to replace a group. Browsers grow with use, whatever their pages do."""

from django.conf import settings

from apps.core.units import MB


def get_reason(age_s: float, jobs: int, residual_bytes: int | None) -> str | None:
    if jobs >= settings.GROUP_MAX_JOBS:
        return "job_count"
    if age_s >= settings.GROUP_MAX_AGE_S:
        return "age"
    # A browser that has run no job is already as small as its replacement would be.
    if jobs and residual_bytes is not None and residual_bytes >= settings.GROUP_MAX_RESIDUAL_MB * MB:
        return "residual_memory"
    return None
