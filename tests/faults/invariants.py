"""The invariants of the fault tests. Each rule is a pure function of a Record, and yields a message per violation."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.faults.record import DIRECT_KINDS, FINAL, Lease, Request

_GROUP_LOST = ("browser_lost", "browser_replaced", "context_failed", "worker_lost")
"""Not `lease_lapsed`: a group that was cut off for a while rightly works again."""


def broken(record, *, at_rest=False):
    """Return the violations by rule name.

    With `at_rest`, also check the rules that hold only once the load has drained.
    """
    rules = (*_ALWAYS, *(_AT_REST if at_rest else ()))
    return {rule.__name__: violations for rule in rules if (violations := list(rule(record)))}


def _by(rows, name):
    grouped = defaultdict(list)
    for row in rows:
        grouped[getattr(row, name)].append(row)
    return grouped


def _states(record):
    """Return each job's states in order, according to the event log."""
    states = defaultdict(list)
    for event in record.events:
        subject_type, _, state = event.kind.partition(".")
        if subject_type == "job" and state in ("queued", "running", *FINAL):
            states[event.subject].append(state)
    return states


@dataclass
class _Run:
    requests: list[Request]
    lease: Lease | None
    """The lease in force when the run's first request arrived."""


def _runs(record):
    ids, leases = {job.key: job.id for job in record.jobs}, _by(record.leases, "job")
    for requests in _by(record.requests, "run").values():
        first = requests[0]
        held = (lease for lease in leases[ids.get(first.key)] if lease.started <= first.at <= lease.right_ends)
        yield _Run(requests, next(held, None))


def lost(record):
    stored = {(job.key, job.id) for job in record.jobs}
    yield from (
        f"{sent.key} was accepted, and is gone"
        for sent in record.sent
        if sent.job and (sent.key, sent.job) not in stored
    )


def misreported(record):
    jobs = _by(record.jobs, "key")
    for sent in record.sent:
        if len(jobs[sent.key]) > bool(sent.job):
            yield f"{sent.key} has {len(jobs[sent.key])} jobs, and was {'accepted once' if sent.job else 'refused'}"
        for job in jobs[sent.key]:
            if sent.reported not in (None, job.state) or (job.state == "cancelled" and not sent.cancelled):
                yield f"{sent.key} is {job.state}, and its producer knows {sent}"


def finished_twice(record):
    for job, states in _states(record).items():
        if set(states[:-1]) & set(FINAL):
            yield f"{job} went on after its end: {states}"


def log_differs(record):
    logged, leases = _states(record), _by(record.leases, "job")
    for job in record.jobs:
        states, live = logged[job.id], sum(lease.ended is None for lease in leases[job.id])
        if states[-1:] != [job.state] or states.count("running") != len(leases[job.id]):
            yield f"{job.id} is {job.state} after {len(leases[job.id])} attempts, and its log says {states}"
        if live != (job.state == "running"):
            yield f"{job.id} is {job.state} with {live} live leases"


def log_leaks(record):
    yield from (f"{event} holds a URL's query" for event in record.events if "key=" in event.data)


def leases_overlap(record):
    for holder in ("job", "identity"):
        for name, leases in _by(record.leases, holder).items():
            for earlier, later in itertools.pairwise(leases if name else ()):
                if later.started < (earlier.ended or math.inf):
                    yield f"leases {earlier.id} and {later.id} of the {holder} {name}"


def lapsed_lease_wrote(record):
    states, last = {job.id: job.state for job in record.jobs}, {lease.job: lease for lease in record.leases}
    for lease in record.leases:
        if lease.ended and not lease.fenced and lease.ended > lease.expires:
            yield f"lease {lease.id} was ended by its holder {lease.ended - lease.expires:.3f} s after it had lapsed"
        if lease.fenced and last[lease.job] is lease and states[lease.job] == "succeeded":
            yield f"{lease.job} succeeded under the fenced lease {lease.id}"


def leases_lost_with_driver(record):
    """Return the ids of the leases that a fault of Playwright's driver explains. Their group may continue."""
    groups = {fault.group for fault in record.driver_faults}
    direct_jobs = {sent.job for sent in record.sent if sent.kind in DIRECT_KINDS}
    return [
        lease.id
        for lease in record.leases
        if lease.error_code == "browser_lost" and lease.group in groups and lease.job not in direct_jobs
    ]


def driver_fault_failed_direct_job(record):
    beside_a_fault = {lease_id for fault in record.driver_faults for lease_id in fault.direct_leases}
    for lease in record.leases:
        if lease.id in beside_a_fault and lease.error_code:
            yield f"lease {lease.id} of a direct job ended as {lease.error_code} in group {lease.group}"


def lost_group_took_work(record):
    """A group takes no job after it is lost, so its loss costs a job at most one attempt."""
    with_driver = set(leases_lost_with_driver(record))
    for group, leases in _by(record.leases, "group").items():
        losses = (lease for lease in leases if lease.error_code in _GROUP_LOST and lease.id not in with_driver)
        lost_at = min((lease.ended for lease in losses), default=math.inf)
        for lease in leases:
            if lease.started > lost_at:
                yield f"lease {lease.id} began {lease.started - lost_at:.3f} s after the loss of group {group}"


def over_limit(record):
    for holder in ("host", "group"):
        for name, leases in _by(record.leases, holder).items():
            slots = []
            for lease in leases:
                slots = [other for other in slots if (other.released or math.inf) > lease.started] + [lease]
                if len(slots) > getattr(lease, f"{holder}_limit"):
                    yield f"the {holder} {name} held the leases {[other.id for other in slots]} at once"


def boundary_lowered(record):
    alone, groups = {sent.job for sent in record.sent if sent.kind == "instance"}, _by(record.leases, "group")
    for lease in record.leases:
        if lease.job in alone and (lease.pool or len(groups[lease.group]) > 1):
            yield f"{lease.job} shared the browser of group {lease.group}"


def assignment_changed(record):
    for job, (first, *retries) in _by(record.leases, "job").items():
        yield from (f"attempt {retry.number} of {job}" for retry in retries if retry.assignment != first.assignment)


def request_without_lease(record):
    """No request comes without a lease, which also covers jobs that expired or were cancelled before they started."""
    for run in _runs(record):
        last = run.requests[-1]
        if run.lease is None:
            yield f"{run.requests[0]} came under no lease"
        elif last.at > run.lease.right_ends:
            yield f"{last} came {last.at - run.lease.right_ends:.3f} s after the end of lease {run.lease.id}"


def expired_job_ran(record):
    started = {lease.job for lease in record.leases}
    yield from (f"{job.key} had an attempt" for job in record.jobs if job.state == "expired" and job.id in started)


def _runs_of_identities(record):
    runs = defaultdict(list)
    for run in _runs(record):
        if run.lease and run.lease.identity:
            runs[run.lease.identity].append(run)
    return [pair for its_runs in runs.values() for pair in itertools.pairwise(its_runs)]


def identity_overlaps(record):
    for earlier, later in _runs_of_identities(record):
        if later.requests[0].at < earlier.requests[-1].at:
            yield f"the site saw {earlier.requests[-1]} after {later.requests[0]}"


def session_lost_silently(record):
    """A job gets the token that the site gave last. Only a failure may lose it, and then the next job is told."""
    jobs, leases = {job.id: job for job in record.jobs}, _by(record.leases, "identity")
    for earlier, later in _runs_of_identities(record):
        shown = later.requests[0].token_shown
        if shown == earlier.requests[0].token_given:
            continue
        between = [
            lease
            for lease in leases[later.lease.identity]
            if earlier.lease.started < lease.started < later.lease.started
        ]
        # A job keeps the warnings of its last attempt only.
        had_to_be_told = shown and not between and later.lease.ended and not later.lease.error_code
        if not earlier.lease.error_code and not jobs[earlier.lease.job].warnings:
            yield f"lease {later.lease.id} lacks the token of lease {earlier.lease.id}, which ended well"
        elif had_to_be_told and "session_uncertain" not in jobs[later.lease.job].warnings:
            yield f"lease {later.lease.id} got an old token, and no warning"


def acted_twice(record):
    acts = Counter(request.key for request in record.requests if request.what == "act")
    for job in record.jobs:
        if not job.repeatable and acts[job.key] > 1:
            yield f"{job.key} acted {acts[job.key]} times"


def outcome_untrue(record):
    requests, kinds = _by(record.requests, "key"), {sent.key: sent.kind for sent in record.sent}
    for job in record.jobs:
        seen = {request.what for request in requests[job.key]}
        if "act" in seen and job.error_kind == "infrastructure" and job.error_code != "outcome_unknown":
            yield f"{job.key} acted, and failed as {job.error_code}"
        missing = {"page", "act" if kinds.get(job.key) == "acting" else "beat"} - seen
        if missing and job.key in kinds and job.state == "succeeded":
            yield f"{job.key} succeeded, and the site saw no {missing}"


def unfinished(record):
    yield from (f"{job.key or job.id} is {job.state}" for job in record.jobs if job.state not in FINAL)


def slots_leaked(record):
    yield from (f"lease {lease.id} of group {lease.group}" for lease in record.leases if lease.released is None)


_ALWAYS = (
    lost,
    misreported,
    finished_twice,
    log_differs,
    log_leaks,
    leases_overlap,
    lapsed_lease_wrote,
    driver_fault_failed_direct_job,
    lost_group_took_work,
    over_limit,
    boundary_lowered,
    assignment_changed,
    request_without_lease,
    expired_job_ran,
    identity_overlaps,
    session_lost_silently,
    acted_twice,
)
# The site's record is read first, so until then it may lack the requests of a job that has just ended.
_AT_REST = (outcome_untrue, unfinished, slots_leaked)
RULES = [rule.__name__ for rule in (*_ALWAYS, *_AT_REST)]
