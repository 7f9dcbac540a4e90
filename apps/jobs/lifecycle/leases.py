"""Keeping, ending and releasing leases."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.db.models import Func, IntegerField, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.fleet.models import Group
from apps.jobs.models import ContextState, Lease

DURATION = timedelta(seconds=15)
SAFETY_MARGIN_S = 2
"""A worker gives up a job this long before the database would, so the two never both think that they have it."""
CLEANUP_TIME = timedelta(seconds=60)
"""Past a job's timeout: for its failure screenshot, its session, closing its context and storing its artifacts."""

_RENEW = """
    UPDATE jobs_lease lease
    SET expires_at = least(statement_timestamp() + make_interval(secs => %s), deadline_at), context = held.context
    FROM jobs_job job, unnest(%s::bigint[], %s::text[]) AS held (id, context)
    WHERE lease.id = held.id AND job.id = lease.job_id AND ended_at IS NULL AND expires_at > clock_timestamp()
    RETURNING lease.id, expires_at - statement_timestamp(), job.cancel_requested_at IS NOT NULL
"""
_END = """
    UPDATE jobs_lease lease
    SET ended_at = statement_timestamp(), released_at = CASE WHEN %(is_closed)s THEN statement_timestamp() END,
        context = CASE WHEN %(is_closed)s THEN 'closed' ELSE 'closing' END
    WHERE id = %(lease)s AND ended_at IS NULL AND expires_at > statement_timestamp()
    RETURNING ended_at, (SELECT state = 'active' AND mode = 'serving' FROM fleet_group WHERE id = lease.group_id)
"""
_ENDED_IN_SLOTS = (
    "SELECT id, job_id FROM jobs_lease WHERE group_id = %s AND released_at IS NULL AND ended_at IS NOT NULL"
)


class EndedLease(NamedTuple):
    at: datetime
    is_group_serving: bool


class Renewal(NamedTuple):
    remaining_s: float
    cancel_requested: bool


def holding_slots() -> QuerySet[Lease]:
    return Lease.objects.filter(released_at=None)


def count_slots(holder: str) -> Subquery:
    """The slots taken, to annotate groups (`group`) or hosts (`group__host`) with."""
    taken = holding_slots().filter(**{holder: OuterRef("pk")})
    return Subquery(taken.values(count=Func("pk", function="count", output_field=IntegerField())))


def expired() -> QuerySet[Lease]:
    return Lease.objects.filter(ended_at=None, expires_at__lte=Now())


def renew(contexts: Mapping[int, ContextState]) -> dict[int, Renewal]:
    """Renews leases, and notes how far their contexts have come. Nothing brings back one that has lapsed or ended."""
    rows = raw_sql.fetch_all(
        _RENEW, [DURATION.total_seconds(), list(contexts), [state.value for state in contexts.values()]]
    )
    return {lease_id: Renewal(left.total_seconds(), cancelled) for lease_id, left, cancelled in rows}


def end(lease: Lease, *, context_closed: bool) -> EndedLease | None:
    """The holder presents its lease to finish. None if it is no longer theirs, and then nothing may be written."""
    rows = raw_sql.fetch_all(_END, {"lease": lease.pk, "is_closed": context_closed})
    return EndedLease(*rows[0]) if rows else None


def get_ended_holding_slots(group: Group) -> dict[int, UUID]:
    """The group's leases that have ended and still hold a slot, each with its job."""
    return dict(raw_sql.fetch_all(_ENDED_IN_SLOTS, [group.pk]))


def get_function_leases(group: Group) -> dict[int, bool]:
    """The group's live leases that run Python, each with whether its job is past its timeout."""
    live = Lease.objects.filter(group=group, ended_at=None).exclude(job__workload_class__function="")
    return dict(live.annotate(is_late=Q(deadline_at__lte=Now() + CLEANUP_TIME)).values_list("pk", "is_late"))
