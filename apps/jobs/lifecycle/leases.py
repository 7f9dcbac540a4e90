"""Renewing, ending and querying leases."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Func, IntegerField, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.fleet.models import Group
from apps.jobs import sql
from apps.jobs.models import ContextState, Lease

DURATION = timedelta(seconds=15)
SAFETY_MARGIN_S = 2
"""A worker gives up its lease this long before it expires, so that two workers never both think they hold a job."""
CLEANUP_TIME = timedelta(seconds=60)
"""Allowed after a job's timeout, to take a failure screenshot, save the session, close the context and store files."""


class EndedLease(NamedTuple):
    at: datetime
    is_group_serving: bool


class Renewal(NamedTuple):
    remaining_s: float
    cancel_requested: bool


def holding_slots() -> QuerySet[Lease]:
    return Lease.objects.filter(released_at=None)


def count_slots(holder: str) -> Subquery:
    """Return a subquery that counts used slots, to annotate groups (`holder="group"`) or hosts (`"group__host"`)."""
    taken = holding_slots().filter(**{holder: OuterRef("pk")})
    return Subquery(taken.values(count=Func("pk", function="count", output_field=IntegerField())))


def unexpired() -> QuerySet[Lease]:
    return Lease.objects.filter(ended_at=None, expires_at__gt=Now())


def expired() -> QuerySet[Lease]:
    return Lease.objects.filter(ended_at=None, expires_at__lte=Now())


def renew(contexts: Mapping[int, ContextState]) -> dict[int, Renewal]:
    """Extend the leases and store the state of their contexts. An expired or ended lease is left out of the result."""
    states = [state.value for state in contexts.values()]
    rows = raw_sql.fetch_all(sql.RENEW_LEASES, [DURATION.total_seconds(), list(contexts), states])
    return {lease_id: Renewal(remaining.total_seconds(), cancelled) for lease_id, remaining, cancelled in rows}


def end(lease: Lease, *, context_closed: bool) -> EndedLease | None:
    """End the lease for its holder. Return None if it was lost, in which case the caller must write nothing."""
    rows = raw_sql.fetch_all(sql.END_LEASE, {"lease": lease.pk, "is_closed": context_closed})
    return EndedLease(*rows[0]) if rows else None


def get_function_leases(group: Group) -> dict[int, bool]:
    """Return whether the job is past its timeout, by lease id, for the group's running Python jobs."""
    live = Lease.objects.filter(group=group, ended_at=None).exclude(job__workload_class__function="")
    return dict(live.annotate(is_late=Q(deadline_at__lte=Now() + CLEANUP_TIME)).values_list("pk", "is_late"))
