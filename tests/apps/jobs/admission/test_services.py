"""Submitting a job: policy checks, idempotency keys and the queue's bound."""

from datetime import timedelta

import pytest
from django.utils import timezone

from apps.core import errors
from apps.core.models import Event
from apps.fleet.models import Host
from apps.identities.models import Identity
from apps.jobs import inputs
from apps.jobs.models import Job
from apps.policies import profile_approvals, releases
from apps.policies.models import IsolationPolicy, Profile, Region, Release, Route, WorkloadClass
from tests.support.factories.records import add_class, add_host, add_user, submit
from tests.support.racing import race

pytestmark = pytest.mark.usefixtures("host")


def test_an_accepted_job_is_logged_without_its_address():
    job = submit(url="https://site.example/orders?token=hush")
    (event,) = Event.objects.filter(subject=job.pk)
    assert (job.state, job.timeout_s, job.start_by - job.due_at) == ("queued", 30, timedelta(seconds=600))
    assert (event.kind, event.data) == ("job.queued", {"class": "default", "submitter": "admin"})


@pytest.mark.parametrize(
    ("fields", "refusal", "words"),
    [
        ({"workload_class": "defualt"}, errors.Invalid, "class: There is no class named 'defualt'. Did you mean"),
        ({"workload_class": "a\0"}, errors.Invalid, "There is no class"),
        ({"region": "eu"}, errors.Invalid, "region: .* It runs in: local"),
        ({"profile": "madrid"}, errors.Invalid, "profile: There is no profile"),
        ({"identity": "shop"}, errors.Invalid, "identity: There is no identity"),
        (
            {"output": {"type": "screenshot", "format": "webp", "clip": {"width": 9, "height": 16_384}}},
            errors.Invalid,
            "output.clip: .* 16383",
        ),
        ({"timeout_s": 3601}, errors.Invalid, "timeout_s: .* 3600 s"),
        ({"not_before": "9999-12-31T23:59:59-12:00"}, errors.Invalid, "not_before"),
        ({"steps": [{"do": "fill", "selector": "a", "secret": "pin"}]}, errors.Invalid, "needs the identity"),
        ({"headers": {"user-agent": "Phone"}}, errors.ProfileNotApproved, "headers.user-agent"),
        ({"url": "localhost:3000"}, errors.DestinationDenied, "url: .*`loadline allow localhost:3000`"),
        ({"steps": [{"do": "goto", "url": "127.0.0.1:9"}]}, errors.DestinationDenied, r"steps\[0\].url"),
    ],
)
def test_what_policy_does_not_have_is_refused_and_nothing_is_queued(fields, refusal, words):
    with pytest.raises(refusal, match=words):
        submit(**fields)
    assert not Job.objects.exists()


def test_a_profile_needs_approval_for_this_class_this_region_and_the_active_release(admin):
    madrid, eu = Profile.objects.create(name="madrid"), Region.objects.create(name="eu")
    reports, local = add_class("reports"), Region.objects.get(name="local")
    candidate = releases.register("157.0.1", "digest-of-157", "")
    profile_approvals.approve(
        admin, madrid, WorkloadClass.objects.get(name="default"), local, Release.objects.default()
    )
    profile_approvals.approve(admin, madrid, reports, eu, Release.objects.default())
    profile_approvals.approve(admin, madrid, reports, local, candidate)
    with pytest.raises(errors.ProfileNotApproved):
        submit("reports", profile="madrid")
    profile_approvals.approve(admin, madrid, reports, local, Release.objects.default())
    assert submit("reports", profile="madrid").profile == madrid


def test_a_submitter_reaches_only_their_class_and_its_identities():
    Identity.objects.create(name="shop", workload_class=add_class("reports"))
    user = add_user("producer", submits_to=["default"])
    assert submit(user=user).submitter == user
    for fields in ({"workload_class": "reports"}, {"identity": "shop"}):
        with pytest.raises(errors.Forbidden):
            submit(user=user, **fields)


def test_a_host_class_needs_a_host_that_is_dedicated_to_it():
    add_class("vault", isolation="host")
    add_class("other", isolation="host")
    add_host("two", dedicated_to="other")
    with pytest.raises(errors.NoEligibleHost, match="--dedicated-to vault"):
        submit("vault")
    add_host("three", dedicated_to="vault")
    assert submit("vault").state == "queued"


def test_a_region_without_hosts_or_a_fleet_without_the_sandbox_has_no_eligible_host():
    Route.objects.create(name="eu", region=Region.objects.create(name="eu"))
    IsolationPolicy.objects.create(name="strict", require_sandbox=True)
    add_class("abroad", routes=["eu"])
    add_class("strict", isolation="strict")
    Host.objects.update(sandboxed=False)
    for name, words in (("abroad", "--region eu"), ("strict", "sandbox")):
        with pytest.raises(errors.NoEligibleHost, match=words):
            submit(name)


def test_a_scheduled_job_ages_only_once_it_is_due():
    due = timezone.now() + timedelta(hours=2)
    job = submit(not_before=due.isoformat(), start_within_s=5)
    assert (job.due_at, job.start_by) == (due, due + timedelta(seconds=5))
    past = submit(not_before="2020-01-01T00:00:00Z")
    assert past.start_by > timezone.now()


def test_a_class_changes_its_own_limits():
    add_class("long", changed_limits={"steps": 600})
    steps = [{"do": "hover", "selector": "a"}] * 600
    assert len(submit("long", steps=steps).input.work["steps"]) == 600
    with pytest.raises(errors.TooLarge):
        submit(steps=steps)


def test_a_key_belongs_to_one_job_of_one_submitter():
    job = submit(key="k")
    assert submit(key="k") == job
    assert submit(key="k", user=add_user("producer", submits_to=["default"])) != job
    with pytest.raises(errors.IdempotencyConflict, match=str(job.pk)):
        submit(key="k", url="https://site.example/other")


@pytest.mark.parametrize("fields", [{}, {"wait_until": "load"}])
def test_a_key_that_was_stored_while_load_was_the_default_still_finds_its_job(fields):
    job = submit(key="k")
    digest = "1697782bf0ded574e64287a489fa34e003f06aeb71389d658987315797ebc21b"  # what 0.1.0 computes for both
    Job.objects.update(request_digest=inputs.keyed_digest(digest))
    assert submit(key="k", **fields) == job
    with pytest.raises(errors.IdempotencyConflict):
        submit(key="k", wait_until="settled")


@pytest.mark.parametrize(("first", "second"), [({}, {"wait_until": "load"}), ({"wait_until": "load"}, {})])
def test_a_new_key_tells_load_from_the_default(first, second):
    submit(key="k", **first)
    with pytest.raises(errors.IdempotencyConflict):
        submit(key="k", **second)


@pytest.mark.django_db(transaction=True)
def test_one_key_sent_many_times_at_once_is_one_job():
    assert set(race(*[lambda: submit(key="k")] * 8)) == {Job.objects.get()}


@pytest.mark.django_db(transaction=True)
def test_a_queue_keeps_its_bound_under_concurrent_submissions():
    add_class("small", queue_max_jobs=3)
    results = race(*[lambda: submit("small")] * 10)
    assert sorted(type(result).__name__ for result in results) == ["Job"] * 3 + ["QueueFull"] * 7
    assert Job.objects.count() == 3
