"""Download a job's artifacts, and serialise its result for the output and the journal."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from apps.core.errors import Invalid, Refusal
from controlplane.client import Artifact, Client, Job, LoadlineError

_MAX_NAME_BYTES = 150


def safe_file_name(name: str) -> str:
    """Make a name from the server safe to use as a file name. A long one keeps its end, which has the extension."""
    name = re.sub(r'[\0-\x1f\x7f/\\:*?"<>|]', "_", name)
    return name.encode(errors="replace")[-_MAX_NAME_BYTES:].decode(errors="ignore")


def download_artifacts(client: Client, job: Job, get_path: Callable[[Artifact], Path]) -> None:
    for artifact in job.artifacts:
        try:
            # The command prints the job's warnings itself, so the client must not repeat them.
            client.download(dataclasses.replace(artifact, incomplete=False), get_path(artifact))
        except OSError as error:
            message = f"The job {job.id} has ended, but {get_path(artifact)} could not be saved: {error.strerror}."
            raise Invalid(message) from None


def serialize_result(job: Job | None, files: list[str], error: LoadlineError | None = None) -> dict[str, Any]:
    document = job.document if job else {"warnings": []}
    result = {name: document.get(name) for name in ("id", "state", "result", "warnings", "error")}
    result |= {"incomplete": bool(job and job.incomplete), "files": files}
    return result | {"error": serialize_error(error)} if error else result


def serialize_error(error: Refusal | LoadlineError) -> dict[str, Any]:
    if isinstance(error, LoadlineError):
        return {"code": error.code, "message": error.message, "field": error.field}
    return {"code": error.code, "message": str(error), "field": error.faults[0].field or None}
