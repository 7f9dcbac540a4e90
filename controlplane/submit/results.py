"""A job's files and outcome on this machine."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from apps.core.errors import Invalid
from controlplane.client import Artifact, Client, Job, LoadlineError

_MAX_NAME_BYTES = 150


def safe_file_name(name: str) -> str:
    """The name comes from another machine, and must not choose the folder. Its end has the extension."""
    return (
        re.sub(r'[\0-\x1f\x7f/\\:*?"<>|]', "_", name)
        .encode(errors="replace")[-_MAX_NAME_BYTES:]
        .decode(errors="ignore")
    )


def download_artifacts(client: Client, job: Job, place: Callable[[Artifact], Path]) -> None:
    for artifact in job.artifacts:
        try:
            client.download(artifact, place(artifact))
        except OSError as error:
            message = f"The job {job.id} has ended, but {place(artifact)} could not be saved: {error.strerror}."
            raise Invalid(message) from None


def serialize_result(job: Job | None, files: list[str], error: LoadlineError | None = None) -> dict[str, Any]:
    told = job.document if job else {"warnings": []}
    shown = {name: told.get(name) for name in ("id", "state", "result", "warnings", "error")} | {"files": files}
    if error:
        shown["error"] = {"code": error.code, "message": error.message, "field": error.field}
    return shown
