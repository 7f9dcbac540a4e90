"""Submit one job, wait for it and download its files."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from apps.core.errors import TooLarge
from apps.core.job_limits import JobLimits
from apps.core.units import MB
from apps.jobs.admission.job_json import DEFAULT_CLASS
from controlplane.client import Artifact, Client, Job, LoadlineError
from controlplane.submit import results
from controlplane.submit.progress import print_line

_SHORT_WAIT_REASONS = (None, "slot")


def submit(client: Client, fields: dict[str, Any]) -> Job:
    assets = fields.get("assets")
    files = [fields.get("html"), *(assets.values() if isinstance(assets, dict) else ())]
    size = sum(file.stat().st_size for file in files if isinstance(file, Path))
    # `--assets` may name a folder of any size, which must be refused before it is read.
    if size > JobLimits.request_mb * MB:
        limits = client.lookup(f"classes/{quote(str(fields.get('class', DEFAULT_CLASS)), safe='')}")["limits"]
        if size > (limit_mb := limits["request_mb"]) * MB:
            raise TooLarge(f"The files are past the limit of {limit_mb} MB.")
    return client.submit(fields)


def wait_and_download(client: Client, job: Job, target: Path | None) -> dict[str, Any]:
    """Wait for the job, and save its output to `target`. Other files go beside it, prefixed with the job's id."""

    def get_path(artifact: Artifact) -> Path:
        if target and artifact.purpose == "output":
            return target
        return (target.parent if target else Path()) / results.safe_file_name(f"{job.id[:8]}-{artifact.name}")

    try:
        if job.waiting_for not in _SHORT_WAIT_REASONS:
            print_line(f"The job {job.id} is queued, and waits for: {job.waiting_for}.")
        job = client.wait(job)
    except (KeyboardInterrupt, SystemExit):
        with suppress(LoadlineError):
            client.cancel(job)
        raise
    results.download_artifacts(client, job, get_path)
    return results.serialize_result(job, [str(get_path(artifact)) for artifact in job.artifacts])
