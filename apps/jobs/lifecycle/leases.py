"""Renewing, ending and querying leases."""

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
"""A worker gives up its lease this long before it expires, so that two workers never both think they hold a job."""
CLEANUP_TIME = timedelta(seconds=60)
"""Allowed after a job's timeout, to take a failure screenshot, save the session, close the context and store files."""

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
    """Return a subquery that counts used slots, to annotate groups (`holder="group"`) or hosts (`"group__host"`)."""
    taken = holding_slots().filter(**{holder: OuterRef("pk")})
    return Subquery(taken.values(count=Func("pk", function="count", output_field=IntegerField())))


def expired() -> QuerySet[Lease]:
    return Lease.objects.filter(ended_at=None, expires_at__lte=Now())


def renew(contexts: Mapping[int, ContextState]) -> dict[int, Renewal]:
    """Extend the leases and store the state of their contexts. An expired or ended lease is left out of the result."""
    rows = raw_sql.fetch_all(
        _RENEW, [DURATION.total_seconds(), list(contexts), [state.value for state in contexts.values()]]
    )
    return {lease_id: Renewal(remaining.total_seconds(), cancelled) for lease_id, remaining, cancelled in rows}


def end(lease: Lease, *, context_closed: bool) -> EndedLease | None:
    """End the lease for its holder. Return None if it was lost, in which case the caller must write nothing."""
    rows = raw_sql.fetch_all(_END, {"lease": lease.pk, "is_closed": context_closed})
    return EndedLease(*rows[0]) if rows else None


def get_ended_holding_slots(group: Group) -> dict[int, UUID]:
    """Return the job id, by lease id, of the group's leases that have ended and still hold a slot."""
    return dict(raw_sql.fetch_all(_ENDED_IN_SLOTS, [group.pk]))


def get_function_leases(group: Group) -> dict[int, bool]:
    """Return whether the job is past its timeout, by lease id, for the group's running Python jobs."""
    live = Lease.objects.filter(group=group, ended_at=None).exclude(job__workload_class__function="")
    return dict(live.annotate(is_late=Q(deadline_at__lte=Now() + CLEANUP_TIME)).values_list("pk", "is_late"))
