"""A client for Loadline's API. It needs httpx, and neither Django nor the rest of Loadline."""

from controlplane.client.client import Client, Outcome
from controlplane.client.errors import (
    IncompleteCaptureWarning,
    JobFailed,
    LoadlineError,
    NotEnded,
    Refused,
    Unreachable,
)
from controlplane.client.jobs import Artifact, Job, JobError, JobWarning

__all__ = [
    "Artifact",
    "Client",
    "IncompleteCaptureWarning",
    "Job",
    "JobError",
    "JobFailed",
    "JobWarning",
    "LoadlineError",
    "NotEnded",
    "Outcome",
    "Refused",
    "Unreachable",
]
