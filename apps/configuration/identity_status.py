"""Read an identity's status: what it has stored, and which jobs hold or wait for it. No secret values are read."""

import statistics
from dataclasses import dataclass

from apps.identities import certificates
from apps.identities.certificates import CertificateSummary
from apps.identities.models import Identity, Secret, StoredSession
from apps.jobs.models import Lease

RECENT_ATTEMPTS = 100


@dataclass(frozen=True)
class DurationStats:
    median_ms: float
    max_ms: float


@dataclass(frozen=True)
class IdentityStatus:
    sessions: list[StoredSession]
    secrets: list[Secret]
    certificates: list[CertificateSummary]
    overruns: int
    needs_login: bool
    holder: Lease | None
    waiting_jobs: int
    recent_attempts: int
    wait: DurationStats | None
    hold: DurationStats | None


def get_status(identity: Identity) -> IdentityStatus:
    ended = identity.leases.filter(ended_at__isnull=False).order_by("-ended_at")
    timings = list(ended.values_list("attempt__timings_ms", flat=True)[:RECENT_ATTEMPTS])
    sessions = identity.sessions.select_related("profile", "region")
    return IdentityStatus(
        sessions=list(sessions.defer("sealed").order_by("profile__name", "region__name")),
        secrets=list(identity.secrets.defer("sealed").order_by("key")),
        certificates=certificates.summarize(identity.certificates.all()),
        overruns=identity.overruns,
        needs_login=identity.needs_login,
        holder=identity.leases.filter(ended_at=None).select_related("attempt", "group__host").first(),
        waiting_jobs=identity.jobs.queued().count(),
        recent_attempts=len(timings),
        wait=_summarize([timing["identity_wait"] for timing in timings if "identity_wait" in timing]),
        hold=_summarize([timing["identity_hold"] for timing in timings if "identity_hold" in timing]),
    )


def _summarize(samples: list[float]) -> DurationStats | None:
    return DurationStats(round(statistics.median(samples), 1), max(samples)) if samples else None
