"""The limits on a job's size. `loadline submit` reads them, so this module imports no schema."""

from dataclasses import dataclass


@dataclass(frozen=True)
class JobLimits:
    request_mb: int = 50
    json_depth: int = 64
    steps: int = 500
    pages: int = 10
    screenshot_megapixels: int = 120
    result_mb: int = 5
    artifacts_mb: int = 200
