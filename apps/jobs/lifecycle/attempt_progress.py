"""What a running attempt records before it acts, since its worker may die before it can report."""

from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import F
from django.db.models.functions import Now

from apps.core.auth.totp import CodePeriod
from apps.identities import secrets, sessions
from apps.jobs.lifecycle import leases
from apps.jobs.lifecycle.attempt_start import Claim


class LeaseLost(Exception):
    """The attempt's lease has ended or expired, so nothing was written."""


@transaction.atomic
def record_login_attempt(claim: Claim) -> None:
    """Record that the job is about to send a password."""
    _lock_lease(claim)
    assert claim.lease.identity_id
    sessions.record_login_attempt(claim.lease.identity_id)


@transaction.atomic
def claim_code(claim: Claim, key: str, period_s: int, max_extension_s: float) -> CodePeriod:
    """Claim a one-time code by the database's clock. If the job must wait for it, give its lease that much longer."""
    now = _lock_lease(claim)
    assert claim.lease.identity_id
    period = secrets.claim_code(claim.lease.identity_id, key, period_s, now)
    if extension := timedelta(seconds=min(period.wait_s, max_extension_s)):
        leases.unexpired().filter(pk=claim.lease.pk).update(deadline_at=F("deadline_at") + extension)
    return period


def _lock_lease(claim: Claim) -> datetime:
    """Lock the attempt's lease, and return the database's time."""
    held = leases.unexpired().filter(pk=claim.lease.pk).select_for_update(no_key=True)
    now: datetime | None = held.annotate(now=Now()).values_list("now", flat=True).first()
    if now is None:
        raise LeaseLost
    return now
