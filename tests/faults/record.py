"""What the producer, the database and the site each recorded. Times are seconds since the epoch."""

from dataclasses import dataclass, field

import psycopg
from psycopg.rows import class_row

FINAL = ("succeeded", "failed", "cancelled", "expired")
DIRECT_KINDS = ("direct", "direct_identity")
"""The kinds of the producer's jobs that run without Playwright."""


@dataclass
class Sent:
    key: str
    kind: str
    job: str | None = None
    """The id that it was accepted with; None if it was refused."""
    cancelled: bool = False
    reported: str | None = None
    """A final state that a response has reported to the producer."""


@dataclass
class Request:
    key: str
    run: str
    what: str
    at: float
    token_shown: str = ""
    token_given: str = ""


@dataclass
class Job:
    id: str
    key: str
    state: str
    repeatable: bool = True
    error_kind: str = ""
    error_code: str = ""
    warnings: list = field(default_factory=list)


@dataclass
class Lease:
    id: int
    job: str
    number: int
    host: str
    group: int
    started: float
    expires: float
    ended: float | None
    released: float | None
    host_limit: int
    group_limit: int
    identity: str | None = None
    fenced: bool = False
    error_code: str = ""
    pool: str = "context"
    assignment: dict = field(default_factory=dict)

    @property
    def right_ends(self):
        return min(self.expires, self.ended or self.expires)


@dataclass
class Event:
    kind: str
    subject: str
    data: str = "{}"


@dataclass
class DriverFault:
    """Playwright's driver was killed or frozen."""

    group: int
    direct_leases: list[int]
    """Those of the direct jobs that were running in the group. No other fault is injected until they have ended."""


@dataclass
class Record:
    sent: list
    requests: list
    jobs: list
    leases: list
    events: list
    driver_faults: list = field(default_factory=list)


_QUERIES = {
    Job: """
        SELECT id::text, idempotency_key AS key, state, repeatable, error_code,
               coalesce(error::json->>'kind', '') AS error_kind,
               array(SELECT item->>'code' FROM json_array_elements(warnings::json) item) AS warnings
        FROM jobs_job
    """,
    Lease: """
        SELECT lease.id, lease.job_id::text AS job, number, host.name AS host, lease.group_id AS group, fenced,
               date_part('epoch', attempt.started_at) AS started, date_part('epoch', expires_at) AS expires,
               date_part('epoch', ended_at) AS ended, date_part('epoch', released_at) AS released,
               assignment->>'identity' AS identity, error_code, pool, assignment, "group"."limit" AS group_limit,
               (SELECT (data->>'limit')::int FROM core_event
                WHERE subject = host.name AND kind = 'host.starting' AND data ? 'limit' AND at < attempt.started_at
                ORDER BY id DESC LIMIT 1) AS host_limit
        FROM jobs_lease lease
        JOIN jobs_attempt attempt ON attempt.id = attempt_id
        JOIN fleet_group "group" ON "group".id = lease.group_id
        JOIN fleet_host host ON host.id = attempt.host_id
        ORDER BY attempt.started_at
    """,
    Event: "SELECT kind, subject, data::text FROM core_event ORDER BY id",
}


def read(system, sent, requests, driver_faults=()):
    """Build the Record. The database is read last and in one snapshot, so it includes all that the other two saw."""
    known, requests = [Sent(**vars(submission)) for submission in list(sent)], list(requests)
    tables = _tables(system)
    # Except for cancellation, which the producer records before the database does.
    for copy, original in zip(known, sent, strict=False):
        copy.cancelled = original.cancelled
    return Record(known, sorted(requests, key=lambda request: request.at), *tables, list(driver_faults))


def _tables(system):
    with psycopg.connect(host=str(system.database.sockets), port=5432, user="loadline", dbname="postgres") as database:
        database.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        return [database.cursor(row_factory=class_row(row)).execute(sql).fetchall() for row, sql in _QUERIES.items()]
