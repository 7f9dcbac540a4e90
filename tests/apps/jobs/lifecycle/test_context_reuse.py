"""Which attempts may reuse a context, and the record of whether one did."""

from apps.api.serializers import AttemptSerializer
from apps.jobs.models import Attempt
from apps.jobs.scheduling.claims import claim_job, claim_trial_job
from apps.jobs.trials import services as trials
from apps.jobspec.attempt import ReuseLimits
from apps.policies.models import IsolationPolicy
from tests.apps.console.support import ConsoleClient, page_text
from tests.support.factories.records import add_class, add_group, add_user, finish, submit


def test_the_default_class_never_reuses_a_context(group):
    submit()
    assert claim_job(group).spec.reuse is None


def test_a_context_belongs_to_the_class_submitter_region_route_profile_and_identity(host):
    add_class("invoices", isolation="warm")
    IsolationPolicy.objects.filter(name="warm").update(reuse={"max_jobs": 7, "max_age_s": 8, "max_memory_mb": 9})
    group, bob = add_group(host, "warm"), add_user("bob", submits_to=["invoices"])
    job = submit("invoices", user=bob)
    claim = claim_job(group)
    route_id = claim.lease.attempt.route_id
    assert claim.spec.reuse.owner == (job.workload_class_id, bob.pk, job.region_id, route_id, job.profile_id, None)
    assert claim.spec.reuse.limits == ReuseLimits(7, 8, 9)


def test_a_startup_check_never_reuses_a_context(host):
    trials.submit_startup_job(host, add_class("invoices", isolation="warm"))
    claim = claim_trial_job(add_group(host, "warm"))
    assert (claim.lease.job.is_startup_check, claim.spec.reuse) == (True, None)


def test_an_attempt_records_whether_its_context_was_warm(admin, group):
    for is_warm in (False, True):
        submit()
        job = finish(claim_job(group), is_warm=is_warm)
        assert f"Context {'Warm' if is_warm else 'Fresh'}" in page_text(ConsoleClient(admin).open(job))
    attempts = AttemptSerializer(Attempt.objects.order_by("pk"), many=True).data
    assert [attempt["warm"] for attempt in attempts] == [False, True]
