"""Who gets a slot: limits, isolation, policy at the start, and routes' ceilings."""

from collections import Counter
from datetime import timedelta
from functools import partial

import pytest
from django.db.models import F
from django.utils import timezone

from apps.core.failures import ErrorKind, Failure
from apps.egress.listed_destinations import unlisted_failure
from apps.egress.route_rules import RouteRules
from apps.egress.url_parsing import Target
from apps.fleet import groups
from apps.fleet.models import Group
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Attempt, Job, Lease
from apps.jobs.scheduling.claims import claim_job
from apps.policies import profile_approvals, releases
from apps.policies.models import ClassRoute, IsolationPolicy, Profile, Region, Route
from tests.support.factories.records import (
    add_class,
    add_group,
    add_host,
    add_user,
    claim_all,
    finish,
    submit,
    waits_for,
)
from tests.support.racing import race

RESET = Failure(ErrorKind.NETWORK, "connection_reset", "The connection was reset.")
UNLISTED = unlisted_failure(RouteRules(), Target("example.com", 443))


def classes_of(claims):
    return [claimed.lease.job.workload_class.name for claimed in claims]


def make_due():
    Job.objects.update(due_at=F("queued_at"))


def test_jobs_start_in_order_up_to_the_hosts_limit(host, group):
    jobs = [submit() for _ in range(6)]
    claims = claim_all(group)
    assert [claimed.lease.job for claimed in claims] == jobs[:4]
    assert claim_job(add_group(host)) is None
    assert waits_for(jobs[4]) == "slot"
    finish(claims[0])
    assert [claimed.lease.job for claimed in claim_all(group)] == [jobs[4]]


def test_a_group_keeps_its_own_limit(admin):
    group = add_group(add_host("big", limit=20))
    for _ in range(10):
        submit()
    assert len(claim_all(group)) == group.limit == 8


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("is_polling", [False, True])
def test_groups_that_race_keep_each_hosts_limit_and_share_no_job(host, is_polling):
    one = partial(claim_job, is_polling=is_polling)
    racers = [add_group(member) for member in (host, add_host("two")) for _ in range(4)]
    for _ in range(20):
        submit()
    claims = [claimed for taken in race(*(partial(claim_all, racer, one) for racer in racers)) for claimed in taken]
    assert len({claimed.lease.job_id for claimed in claims}) == 8
    assert Counter(Lease.objects.values_list("group__host__name", flat=True)) == {"one": 4, "two": 4}


def test_a_claim_binds_the_assignment_and_carries_the_whole_job(group):
    Profile.objects.update(locale="es-ES")
    submit(html="<p>é", assets={"a.css": "cHt9"}, timeout_s=7)
    claimed = claim_job(group)
    spec, attempt = claimed.spec, Attempt.objects.get()
    assert (spec.bundle.html, spec.bundle.assets) == ("<p>é".encode(), {"a.css": b"p{}"})
    assert (spec.timeout_s, spec.device.locale, spec.session) == (7, "es-ES", None)
    assert attempt.assignment.pop("device")["locale"] == "es-ES"
    assert attempt.assignment == {
        "profile": "default",
        "region": "local",
        "route": "default",
        "identity": None,
        "storage": "none",
        "owner": "admin",
    }
    with pytest.raises(TypeError, match="written once"):
        attempt.save()


def test_a_job_does_not_start_before_its_time_or_after_it(group):
    early = submit(not_before=(timezone.now() + timedelta(hours=1)).isoformat())
    Job.objects.filter(pk=submit().pk).update(start_by=timezone.now())
    assert claim_job(group) is None
    assert waits_for(early) == "schedule"


def test_a_draining_silent_or_candidate_group_takes_nothing_and_holds_up_no_other(host):
    draining, silent, candidate, good = (add_group(host) for _ in range(4))
    groups.drain(draining, "test")
    Group.objects.filter(pk=silent.pk).update(heartbeat_at=timezone.now() - timedelta(seconds=10))
    Group.objects.filter(pk=candidate.pk).update(release=releases.register("157", "digest-of-157", ""))
    submit()
    assert [claim_job(member) for member in (draining, silent, candidate)] == [None] * 3
    assert claim_job(good)


def test_classes_share_a_browser_only_within_a_pool(host, group):
    IsolationPolicy.objects.create(name="finance")
    IsolationPolicy.objects.create(name="finance-too", pool="finance")
    for name, isolation in (("a", "finance"), ("b", "finance-too"), ("c", "context")):
        add_class(name, isolation=isolation)
        submit(name)
    assert classes_of(claim_all(group)) == ["c"]
    assert classes_of(claim_all(add_group(host, "finance"))) == ["a", "b"]


def test_a_browser_of_its_own_runs_one_job_ever(host, group):
    add_class("payments", isolation="instance")
    first, _ = submit("payments"), submit("payments")
    assert claim_job(group) is None
    spare = add_group(host, "")
    assert finish(claim_job(spare)) == first
    assert claim_job(spare) is None


def test_a_full_dedicated_host_sends_nothing_elsewhere_and_runs_nothing_else(host, group):
    add_class("vault", isolation="host")
    dedicated = add_host("vault-1", limit=1, dedicated_to="vault")
    ordinary = submit()
    assert claim_job(add_group(dedicated)) is None
    submit("vault")
    waiting_job = submit("vault")
    assert classes_of(claim_all(add_group(dedicated, ""))) == ["vault"]
    assert [claim_job(add_group(candidate, "")) for candidate in (dedicated, host)] == [None, None]
    assert [claimed.lease.job for claimed in claim_all(group)] == [ordinary]
    assert waits_for(waiting_job) == "slot"


def test_a_raised_boundary_holds_for_jobs_that_are_already_queued(group):
    reports = add_class("reports")
    job = submit("reports")
    reports.isolation = IsolationPolicy.objects.get(name="host")
    reports.save()
    assert claim_job(group) is None
    assert waits_for(job) == "host"


def test_a_class_that_requires_the_sandbox_skips_a_browser_without_it(host):
    IsolationPolicy.objects.create(name="strict", require_sandbox=True)
    add_class("strict", isolation="strict")
    bare, sandboxed = add_group(host, "strict", sandboxed=False), add_group(host, "strict")
    submit("strict")
    assert claim_job(bare) is None
    assert claim_job(sandboxed)


def test_a_job_that_needs_the_sandbox_fails_at_once_if_no_host_has_it(host):
    bare = add_group(host, sandboxed=False)
    submit()
    job = finish(claim_job(bare), failure=UNLISTED)
    assert (job.state, job.error_code) == ("failed", "sandbox_unavailable")


def test_a_job_that_needs_the_sandbox_is_retried_only_on_a_host_that_has_it(host):
    bare, other_bare = (add_group(each, sandboxed=False) for each in (host, add_host("also-bare")))
    sandboxed = add_group(add_host("sandboxed"))
    job = submit()
    assert finish(claim_job(bare), failure=UNLISTED).state == "queued"
    make_due()
    later = submit()
    assert (claim_job(bare).lease.job, claim_job(other_bare)) == (later, None)
    assert claim_job(sandboxed).lease.job == job


def test_a_job_that_has_acted_is_not_repeated_on_a_host_with_the_sandbox(host):
    bare = add_group(host, sandboxed=False)
    add_group(add_host("sandboxed"))
    submit(steps=[{"do": "click", "selector": "#buy"}])
    job = finish(claim_job(bare), failure=UNLISTED, acted=True)
    assert (job.state, job.error_code) == ("failed", "outcome_unknown")


def test_a_busy_pool_yields_a_freed_slot_to_one_that_has_none(host, group):
    add_class("payments", isolation="instance")
    for _ in range(8):
        submit()
    running = claim_all(group)
    submit("payments")
    spare = add_group(host, "")
    finish(running[0])
    assert claim_job(group) is None
    assert classes_of([claim_job(spare)]) == ["payments"]


def test_slots_are_shared_by_weight(group):
    add_class("heavy", weight=3)
    for name in ["default"] * 5 + ["heavy"] * 5:
        submit(name)
    assert Counter(classes_of(claim_all(group))) == {"default": 1, "heavy": 3}


def test_a_job_stays_in_its_region(group):
    Route.objects.create(name="eu", region=Region.objects.create(name="eu"))
    add_class("both", routes=["default", "eu"])
    abroad = add_group(add_host("eu-1", region="eu"))
    submit("both", region="eu")
    assert claim_job(group) is None
    assert claim_job(abroad).spec.route.name == "eu"


def test_a_revoked_approval_stops_queued_jobs_and_the_next_class_still_runs(admin, group):
    reports = add_class("reports")
    stopped = [submit("reports"), submit("reports")]
    submit()
    profile_approvals.revoke(admin, reports.approvals.get())
    assert classes_of(claim_all(group)) == ["default"]
    for job in stopped:
        job.refresh_from_db()
        assert (job.state, job.error["kind"], job.error["code"]) == ("failed", "policy", "profile_not_approved")
        assert not job.attempts.exists()


def test_a_queued_job_of_someone_who_lost_the_right_does_not_run(group):
    user = add_user("producer", submits_to=["default"])
    job = submit(user=user)
    user.grants.all().delete()
    assert claim_job(group) is None
    job.refresh_from_db()
    assert (job.error["kind"], job.error["code"]) == ("policy", "forbidden")


def test_a_job_that_policy_kept_waiting_ends_with_that_reason_and_not_as_expired(admin, host):
    revoked, raised = add_class("revoked"), add_class("raised")
    jobs = [submit(name) for name in ("revoked", "raised", "default")]
    profile_approvals.revoke(admin, revoked.approvals.get())
    raised.isolation = IsolationPolicy.objects.get(name="host")
    raised.save()
    Job.objects.update(start_by=F("queued_at"))
    job_transitions.expire_overdue()
    codes = [Job.objects.get(pk=job.pk).error_code for job in jobs]
    assert codes == ["profile_not_approved", "no_eligible_host", "expired"]


def test_the_assignment_records_the_viewport_that_the_job_set(group):
    submit(viewport={"width": 390, "height": 844}, scale=3)
    device = claim_job(group).lease.attempt.assignment["device"]
    assert (device["width"], device["scale"]) == (390, 3)


def test_a_job_whose_class_has_left_its_region_fails(group):
    job = submit()
    ClassRoute.objects.all().delete()
    assert claim_job(group) is None
    job.refresh_from_db()
    assert job.error["code"] == "route_missing"


def test_a_retry_keeps_its_assignment(group):
    submit()
    job = finish(claim_job(group), failure=RESET)
    make_due()
    finish(claim_job(group))
    first, second = job.attempts.all()
    assert (first.error_code, second.error_code, second.assignment) == ("connection_reset", "", first.assignment)
    assert not {"mobile", "touch"} & first.assignment["device"].keys()  # as in the first attempts that 0.1.0 stored


@pytest.mark.parametrize("changed", ["route", "profile"])
def test_a_retry_fails_before_it_takes_another_route_or_profile(group, changed):
    submit()
    job = finish(claim_job(group), failure=RESET)
    if changed == "route":
        ClassRoute.objects.update(route=Route.objects.create(name="other", region=job.region))
    else:
        Profile.objects.update(locale="de-DE")
    make_due()
    assert claim_job(group) is None
    job.refresh_from_db()
    assert (job.error["code"], changed in job.error["message"]) == ("assignment_changed", True)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("ceiling", ["max_jobs", "max_starts_per_minute"])
def test_a_routes_ceiling_holds_across_hosts_and_holds_up_no_other_route(host, ceiling):
    Route.objects.create(name="narrow", region=host.region, **{ceiling: 2})
    add_class("narrow", routes=["narrow"])
    racers = [add_group(member) for member in (host, *(add_host(f"host-{at}") for at in range(5)))]
    jobs = [submit("narrow") for _ in range(10)]
    submit()
    claims = [claimed for taken in race(*(partial(claim_all, racer) for racer in racers)) for claimed in taken]
    assert sorted(classes_of(claims)) == ["default", "narrow", "narrow"]
    assert waits_for(jobs[-1]) == "route"

    for claimed in claims:
        finish(claimed)
    if ceiling == "max_starts_per_minute":
        assert claim_job(racers[0]) is None
        Attempt.objects.update(started_at=F("started_at") - timedelta(minutes=1))
    assert len(claim_all(racers[0])) == 2
