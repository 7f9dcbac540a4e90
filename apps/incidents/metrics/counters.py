"""Count what has happened since the last reading, from the event log. Trial jobs are not counted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from django.db import transaction

from apps.core.db import raw_sql
from apps.core.events import event_log
from apps.core.models import Event, EventReader
from apps.fleet.models import Group
from apps.identities.models import Identity
from apps.incidents import sql
from apps.incidents.metrics.aggregates import Aggregate, AggregatesBySubject
from apps.incidents.models import Scope, Total
from apps.jobs.admission import refusal_counts
from apps.jobs.models import Attempt, Job

BATCH_SIZE = 1000
_MAX_BATCHES = 20
_JOB_END_EVENTS = ("job.succeeded", "job.failed", "job.cancelled", "job.expired")
NORMAL_CLOSE_REASONS = ("", "idle", "used", "unused", "made_way", "host_stopping", "trial_ended", "never_started")

Increments = Mapping[tuple[str, str, str], float]


def _add_to_totals(increments: Increments, *, is_unread: bool) -> None:
    # Sort the rows, so that two processes lock them in the same order and cannot deadlock.
    if rows := sorted((*map(str, key), float(value)) for key, value in increments.items()):
        raw_sql.execute(sql.ADD_TO_TOTALS, [int(is_unread), *map(list, zip(*rows, strict=True))])


def flush_refusal_counts() -> None:
    """Add this process's admission refusals to the stored totals. Every process that admits jobs calls this."""
    with refusal_counts.take_counts() as counts:
        increments = {(Scope.CLASS.value, name, f"refused:{code}"): count for (name, code), count in counts.items()}
        _add_to_totals(increments, is_unread=True)


class _EventCounts:
    def __init__(self) -> None:
        self.subjects: AggregatesBySubject = defaultdict(Aggregate)
        self.totals: dict[tuple[str, str, str], float] = defaultdict(float)

    def count(self, scope: Scope, subject: object, name: str, times: int = 1) -> None:
        if times:
            self.subjects[scope, str(subject)].counts[name] += times
            if scope != Scope.GROUP:  # groups are short-lived, so their totals would pile up
                self.totals[scope, str(subject), name] += times

    def add_duration(self, scope: Scope, subject: object, phase: str, ms: float) -> None:
        self.subjects[scope, str(subject)].add_duration(phase, ms)
        self.totals[scope, str(subject), f"phase_count:{phase}"] += 1
        self.totals[scope, str(subject), f"phase_s:{phase}"] += ms / 1000


@transaction.atomic(savepoint=False)
def consume_events() -> AggregatesBySubject:
    """Count the new events and add them to the totals. The caller's transaction ensures that each counts once."""
    counts = _EventCounts()
    for _ in range(_MAX_BATCHES):
        batch = event_log.take_unread(EventReader.SIGNALS, BATCH_SIZE)
        _count_jobs(counts, [event for event in batch if event.kind in ("job.queued", *_JOB_END_EVENTS)])
        _count_groups(counts, [event for event in batch if event.kind in ("group.active", "group.closed")])
        _count_overruns(counts, [event.subject for event in batch if event.kind == "identity.overrun"])
        if len(batch) < BATCH_SIZE:
            break
    _add_to_totals(counts.totals, is_unread=False)
    # Refusals are not events, so other processes have added them to the totals directly.
    unread = list(Total.objects.filter(unread__gt=0).select_for_update(skip_locked=True))
    for total in unread:
        counts.subjects[total.scope, total.subject].counts[total.name] += int(total.unread)
    Total.objects.filter(pk__in=[total.pk for total in unread]).update(unread=0)
    return counts.subjects


def _count_jobs(counts: _EventCounts, job_events: Sequence[Event]) -> None:
    live_jobs = Job.objects.without_trials().filter(pk__in={event.subject for event in job_events})
    jobs = {str(pk): (name, at) for pk, name, at in live_jobs.values_list("pk", "workload_class__name", "queued_at")}
    ended = set()
    for event in (event for event in job_events if event.subject in jobs):
        name, queued_at = jobs[event.subject]
        if "attempt" in event.data:
            ended.add((event.subject, event.data["attempt"]))
        if event.kind == "job.queued":
            counts.count(Scope.CLASS, name, "retries" if "attempt" in event.data else "admitted")
            continue
        counts.count(Scope.CLASS, name, f"completed:{event.kind.removeprefix('job.')}")
        if event.kind == "job.succeeded":
            counts.add_duration(Scope.CLASS, name, "total", (event.at - queued_at).total_seconds() * 1000)
        elif event.kind != "job.cancelled":
            counts.count(Scope.CLASS, name, f"failed:{event.data['error_kind']}")
    attempts = Attempt.objects.filter(job__in={job for job, _ in ended}, finished_at__isnull=False)
    columns = ("job", "number", "group", "group__pool", "host__name", "route__name", "started_at", "finished_at")
    for attempt in attempts.values(*columns, "timings_ms", "traffic", "error_kind", "error_code"):
        if (str(attempt["job"]), attempt["number"]) in ended:
            _count_attempt(counts, jobs[str(attempt["job"])][0], attempt)


def _count_attempt(counts: _EventCounts, class_name: str, attempt: Mapping) -> None:
    host, route, traffic = attempt["host__name"], attempt["route__name"], attempt["traffic"]
    outcome = "cancelled" if attempt["error_code"] == "cancelled" else attempt["error_kind"] or "succeeded"
    for scope, subject in ((Scope.CLASS, class_name), (Scope.HOST, host), (Scope.ROUTE, route)):
        counts.count(scope, subject, f"attempts:{outcome}")
    if attempt["group__pool"]:  # otherwise the history would grow with every job that has its own browser
        counts.count(Scope.GROUP, attempt["group"], f"attempts:{outcome}")
    timings = attempt["timings_ms"] | {"run": (attempt["finished_at"] - attempt["started_at"]).total_seconds() * 1000}
    for phase, ms in timings.items():
        counts.add_duration(Scope.CLASS, class_name, phase, ms)
        if phase in ("context", "close"):
            counts.add_duration(Scope.HOST, host, phase, ms)
    for result in ("connected", "failed", "denied"):
        counts.count(Scope.ROUTE, route, f"connections:{result}", traffic.get(result, 0))
    if traffic.get("connected"):
        counts.add_duration(Scope.ROUTE, route, "connect", traffic["connect_ms"] / traffic["connected"])


def _count_groups(counts: _EventCounts, group_events: Sequence[Event]) -> None:
    group_ids = {event.subject for event in group_events}
    groups = Group.objects.filter(reservation=None).select_related("host").in_bulk(group_ids)
    for event in group_events:
        if not (group := groups.get(int(event.subject))) or not group.started_at:
            continue
        if event.kind == "group.active" and group.ready_at:
            counts.count(Scope.HOST, group.host, "launches:succeeded")
            launch_ms = (group.ready_at - group.started_at).total_seconds() * 1000
            counts.add_duration(Scope.HOST, group.host, "launch", launch_ms)
        elif group.reason not in NORMAL_CLOSE_REASONS:
            counts.count(Scope.HOST, group.host, f"replaced:{group.reason}" if group.ready_at else "launches:failed")


def _count_overruns(counts: _EventCounts, identities: Sequence[str]) -> None:
    classes = dict(Identity.objects.filter(name__in=identities).values_list("name", "workload_class__name"))
    for name in filter(None, map(classes.get, identities)):
        counts.count(Scope.CLASS, name, "overruns")
