"""Random interleavings of everything that can happen to a job, against a model that is kept beside the database."""

from collections import Counter

import pytest
from django.db import transaction
from django.db.models import F
from django.db.models.functions import Now
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event
from apps.identities.models import Identity
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import ContextState, Job, Lease
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import AttemptOutcome
from apps.policies.models import WorkloadClass
from tests.support.factories.records import add_group, add_host, submit

LIMIT, ATTEMPTS = 2, 3
FINAL = {"succeeded", "failed", "cancelled", "expired"}
FAILURES = [None, Failure(ErrorKind.APPLICATION, "step_failed", ""), Failure(ErrorKind.NETWORK, "connection_reset", "")]
ANY = st.integers(0, 99)


def pick(items, index):
    return list(items)[index % len(items)]


class Jobs(RuleBasedStateMachine):
    def __init__(self, admin, hosts):
        super().__init__()
        self.transaction = transaction.atomic()
        self.transaction.__enter__()
        self.admin, self.groups = admin, [add_group(host) for host in hosts]
        self.jobs = {}
        """The expected state of each job, by id, in the order of submission."""
        self.facts = {}
        self.claims = []
        """Every claim ever made, including stale ones that a slow worker could still present."""
        self.live, self.lapsed, self.slots = set(), set(), set()

    def teardown(self):
        transaction.set_rollback(True)
        self.transaction.__exit__(None, None, None)

    @rule(identity=st.sampled_from([None, "a", "b"]), acts=st.booleans(), repeatable=st.booleans())
    def submit(self, identity, acts, repeatable):
        job = submit(identity=identity, repeatable=repeatable, steps=[{"do": "click", "selector": "a"}] * acts)
        self.jobs[job.pk] = "queued"
        self.facts[job.pk] = {"identity": identity, "may_repeat": repeatable or not acts, "tries": 0, "cancel": False}

    @rule(which=ANY)
    def claim(self, which):
        group = pick(self.groups, which)
        claimed = claim_job(group)
        is_full = (
            sum(earlier.lease.pk in self.slots and earlier.lease.group_id == group.pk for earlier in self.claims)
            >= LIMIT
        )
        assert (claimed and claimed.lease.job_id) == (None if is_full else self.next_to_start())
        if claimed:
            self.claims.append(claimed)
            self.live.add(claimed.lease.pk)
            self.slots.add(claimed.lease.pk)
            self.jobs[claimed.lease.job_id] = "running"
            self.facts[claimed.lease.job_id]["tries"] += 1

    def next_to_start(self):
        busy = {self.facts[job]["identity"] for job, state in self.jobs.items() if state == "running"} - {None}
        queued = (job for job, state in self.jobs.items() if state == "queued")
        return next((job for job in queued if self.facts[job]["identity"] not in busy), None)

    @precondition(lambda self: self.claims)
    @rule(which=ANY)
    def renew(self, which):
        lease = pick(self.claims, which).lease
        renewal = leases.renew({lease.pk: ContextState.ACTIVE}).get(lease.pk)
        assert bool(renewal) == (lease.pk in self.live - self.lapsed)
        assert not renewal or renewal.cancel_requested == self.facts[lease.job_id]["cancel"]

    @precondition(lambda self: self.live)
    @rule(which=ANY)
    def lapse(self, which):
        lease_id = pick(sorted(self.live), which)
        Lease.objects.filter(pk=lease_id).update(expires_at=Now())
        self.lapsed.add(lease_id)

    @precondition(lambda self: self.claims)
    @rule(which=ANY, failure=st.sampled_from(FAILURES), closed=st.booleans())
    def finish(self, which, failure, closed):
        claimed = pick(self.claims[::-1][:5], which)
        lease = claimed.lease
        written = attempt_finish.finish(
            claimed, AttemptOutcome(failure=failure, closed=closed, acted=claimed.spec.work.acts), []
        )
        assert written == (lease.pk in self.live - self.lapsed)
        if written:
            self.slots -= {lease.pk} if closed else set()
            self.attempt_ended(lease, failure and failure.kind)

    def attempt_ended(self, lease, error_kind):
        self.live.remove(lease.pk)
        facts = self.facts[lease.job_id]
        again = error_kind != "application" and facts["may_repeat"] and facts["tries"] < ATTEMPTS
        unhappy = "cancelled" if facts["cancel"] else "queued" if again else "failed"
        self.jobs[lease.job_id] = unhappy if error_kind else "succeeded"

    def fenced(self, lease_ids):
        for claimed in self.claims:
            if claimed.lease.pk in self.live & lease_ids:
                self.attempt_ended(claimed.lease, "infrastructure")

    @precondition(lambda self: self.lapsed & self.live)
    @rule()
    def fence(self):
        attempt_finish.fence_expired_leases()
        self.fenced(self.lapsed)

    @precondition(lambda self: self.slots)
    @rule(which=ANY)
    def lose_browser(self, which):
        group = pick(self.groups, which)
        attempt_finish.close_group(group)
        held = {claimed.lease.pk for claimed in self.claims if claimed.lease.group_id == group.pk}
        self.fenced(held)
        self.slots -= held
        self.groups[self.groups.index(group)] = add_group(group.host)

    @precondition(lambda self: self.jobs)
    @rule(which=ANY)
    def cancel(self, which):
        job = pick(self.jobs, which)
        job_transitions.cancel(self.admin, Job.objects.get(pk=job))
        self.facts[job]["cancel"] = True
        if self.jobs[job] == "queued":
            self.jobs[job] = "cancelled"

    @precondition(lambda self: "queued" in self.jobs.values())
    @rule(which=ANY)
    def expire(self, which):
        job = pick([job for job, state in self.jobs.items() if state == "queued"], which)
        Job.objects.filter(pk=job).update(start_by=F("queued_at"))
        job_transitions.expire_overdue()
        self.jobs[job] = "failed" if self.facts[job]["tries"] else "expired"

    @invariant()
    def the_database_agrees(self):
        assert dict(Job.objects.values_list("pk", "state")) == self.jobs
        assert set(Lease.objects.filter(ended_at=None).values_list("pk", flat=True)) == self.live
        assert set(leases.holding_slots().values_list("pk", flat=True)) == self.slots

    @invariant()
    def each_final_state_is_logged_once(self):
        logged = Event.objects.filter(kind__in=[f"job.{state}" for state in FINAL]).values_list("subject", "kind")
        assert Counter(logged) == Counter(
            (str(job), f"job.{state}") for job, state in self.jobs.items() if state in FINAL
        )


@pytest.mark.parametrize("examples", [30, pytest.param(200, marks=pytest.mark.acceptance)])
def test_every_interleaving_keeps_the_invariants(admin, examples):
    WorkloadClass.objects.update(retry_backoff_s=0, attempts=ATTEMPTS)
    for name in "ab":
        Identity.objects.create(name=name, workload_class=WorkloadClass.objects.get())
    hosts = [add_host(name, limit=LIMIT) for name in ("one", "two")]
    run_state_machine_as_test(
        lambda: Jobs(admin, hosts),
        settings=settings(max_examples=examples, stateful_step_count=50, suppress_health_check=list(HealthCheck)),
    )
