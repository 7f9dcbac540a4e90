"""Starting, stopping and rolling back canaries, and using their live jobs as evidence."""

import math

import pytest

from apps.core.errors import Conflict, EvidenceMissing, EvidenceStale, Forbidden, GateBlocked, Invalid
from apps.core.system.processes import ProcessRef
from apps.fleet import groups, hosts, limits_in_force
from apps.fleet.models import Host
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.scheduling import claims
from apps.policies import profile_approvals
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import Threshold
from apps.rollouts.promotion import canaries, canary_metrics, gate
from apps.rollouts.promotion import services as promotion_services
from apps.runner.agent import group_demand
from tests.apps.capacity.support import logged, queue_jobs
from tests.apps.rollouts.support import add_profile, edit, old, refused, running_on, unmet
from tests.support.factories import evidence
from tests.support.factories.records import (
    add_class,
    add_group,
    add_host,
    add_user,
    ask_for_group,
    claim_all,
    finish,
    submit,
)
from tests.support.factories.rollouts import candidate, compared, comparing, evidenced, place_of, ran


@pytest.fixture
def canary(admin, host, new, scope):
    evidenced(new, scope.workload_class, host, limit=12)
    return canaries.start(admin, scope, new)


def groups_needed(host):
    need = group_demand.calculate(host, hosts.get_eligible_classes(host), limits_in_force.load(host.region_id), None)
    return {(kind.release_id, kind.pool): count for kind, count in need.groups.items()}


def test_it_gets_one_group_on_its_own_hosts(host, new, canary):
    other = add_host("two")
    other.releases.add(new)
    queue_jobs(12)
    assert (new.pk, "context") not in groups_needed(other)
    assert claim_all(add_group(other, release=new)) == []
    assert groups_needed(host)[new.pk, "context"] == 1
    claims = claim_all(add_group(host, release=new))
    assert len(claims) == 6
    assert claim_all(add_group(host, release=new)) == []
    finish(claims[0])
    assert claim_all(add_group(host))


def test_a_class_with_a_browser_for_each_job_gives_it_one_browser(admin, host, new):
    apart = add_class("apart", isolation="instance")
    evidenced(new, apart, host)
    canaries.start(admin, place_of(apart), new)
    queue_jobs(4, "apart")
    assert groups_needed(host)[new.pk, ""] == 1
    assert [len(claim_all(add_group(host, "", release=new))) for _ in range(2)] == [1, 0]


def test_it_takes_no_job_of_another_class(host, new, canary):
    submit(add_class("reports").name)
    assert claim_all(add_group(host, release=new)) == []


def test_it_leaves_a_job_whose_profile_is_not_approved_on_it(admin, host, new, scope, canary):
    profile_approvals.approve(admin, add_profile("madrid"), scope.workload_class, scope.region, old())
    job = submit(profile="madrid")
    assert claims.claim_job(add_group(host, release=new)) is None
    assert claims.claim_job(add_group(host)).lease.job == job


def test_its_hosts_and_threshold_are_checked(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    add_host("two").releases.add(new)
    bad = [
        {"groups": 0},
        {"groups": 3},
        *({"threshold": Threshold(*values)} for values in ((0, 1), (1, 1), (0.1, math.nan))),
    ]
    for options in bad:
        with pytest.raises(Invalid):
            canaries.start(admin, scope, new, **options)
    assert canaries.start(admin, scope, new, groups=2).hosts.count() == 2
    with pytest.raises(Conflict, match="has a canary already"):
        canaries.start(admin, scope, new)


def fail_to_launch(release, _, host):
    for group in (ask_for_group(host, release=release) for _ in range(2)):
        groups.start(group, ProcessRef(0, 0))
        attempt_finish.close_group(group, "launch_failed")


def run_short(*where):
    ran(*where, 1)
    Host.objects.update(shortage="memory")


FAULTS = {
    "10 of its 20 jobs failed, against 0 of 100": lambda *where: ran(*where, 20, failed=10),
    "20 of its 20 jobs took over 1.55 s": lambda *where: ran(*where, 20, seconds=3),
    "Its browser does not start": fail_to_launch,
    "ran short of memory": run_short,
}


@pytest.mark.parametrize("why", FAULTS)
def test_crossing_the_threshold_drains_it_and_records_why(host, new, scope, canary, why):
    ran(old(), scope.workload_class, host, 100)
    FAULTS[why](new, scope.workload_class, host)
    assert why in refused(GateBlocked, scope, new)
    canaries.roll_back_failing_canaries()
    canaries.roll_back_failing_canaries()
    canary.refresh_from_db()
    new.refresh_from_db()
    assert canary.state == new.state == "rolled_back"
    assert why in canary.why
    assert (
        [event["why"] for event in logged("canary.rolled_back")]
        == [canary_metrics.get_figures(canary).crossed]
        == [canary.why]
    )
    assert groups_needed(host).keys() == {(old().pk, "context")}
    refused(EvidenceStale, scope, new)


def test_stopping_it_once_it_has_crossed_does_not_save_its_evidence(admin, host, new, scope, canary):
    ran(new, scope.workload_class, host, 20, failed=20)
    canaries.stop(admin, canary)
    assert canary.state == "rolled_back"
    refused(EvidenceStale, scope, new)


def test_what_is_not_the_browsers_doing_does_not_cross_it(host, new, scope, canary):
    for release in (old(), new):
        ran(release, scope.workload_class, host, 40, failed=20, error=("network", "connection_refused"))
    for error in (("application", "cancelled"), ("policy", "destination_denied")):
        ran(new, scope.workload_class, host, 100, failed=100, error=error)
    ran(new, add_class("reports"), host, 100, failed=100)
    canaries.roll_back_failing_canaries()
    assert (canaries.get_running().get(), canary_metrics.get_figures(canary).candidate.jobs) == (canary, 40)


def test_stopping_it_takes_a_role_and_promoting_another_release_stops_it(admin, host, scope, canary):
    with pytest.raises(Forbidden):
        canaries.stop(add_user("guest", "viewer"), canary)
    evidenced(later := candidate("158.0.1", host), scope.workload_class, host)
    promotion_services.promote(admin, later)
    with pytest.raises(Conflict, match="ended already, as stopped"):
        canaries.stop(admin, canary)


def stays_unmeasured(workload_class, host, release):
    compared(release, workload_class)
    evidence.measured(workload_class, host, release=release, inconclusive="It was too noisy.")


def loses_its_baseline(workload_class, host, release):
    compared(release, workload_class)
    Host.objects.update(os_image="A new image")
    host.releases.set([release])
    hosts.update_standby(host, is_missing_release=True)


ACTING = {"html": "<button>Buy</button>", "steps": [{"do": "click", "selector": "button"}]}
DEAD_ENDS = {
    "has no representative job": lambda *_: None,
    "acts on the site": lambda workload_class, *_: edit(workload_class, representative=ACTING),
    "stays inconclusive": lambda workload_class, _, release: compared(release, workload_class, "inconclusive"),
    "cannot be measured": stays_unmeasured,
    "has nothing to be compared with": loses_its_baseline,
}


@pytest.mark.parametrize("dead_end", DEAD_ENDS)
def test_a_class_without_trial_evidence_earns_it_from_live_jobs(admin, host, new, dead_end):
    owner = add_user("owner")
    scope = place_of(orders := add_class("orders", owner="owner"))
    DEAD_ENDS[dead_end](orders, host, new)
    with pytest.raises(EvidenceMissing, match="profiles are not approved"):
        canaries.start(owner, scope, new, for_evidence=True)
    promotion_services.approve_profiles(owner, new, orders)
    with pytest.raises(Forbidden):
        canaries.start(admin, scope, new, for_evidence=True)
    with pytest.raises(EvidenceMissing):
        canaries.start(owner, scope, new)
    canaries.start(owner, scope, new, for_evidence=True)
    ran(new, orders, host, gate.MIN_LIVE_JOBS - 1)
    assert "29 of the 30" in refused(EvidenceMissing, scope, new)
    ran(new, orders, host, 1)
    promotion_services.promote(admin, new, orders)
    assert running_on(host, orders) == ("157.0.1", 4, "provisional")


def cut_off(workload_class, _, release):
    (comparison,) = comparing(release, workload_class)
    comparison_services.mark_running(comparison)
    comparison_services.abort(comparison, "Its host was stopped.")


def blocked_and_then_unsafe(workload_class, host, release):
    edit(workload_class, representative=ACTING, safe_to_rehearse=True)
    compared(release, workload_class, "blocked")
    edit(workload_class, safe_to_rehearse=False)


NO_EXCUSES = {
    "was cut off": cut_off,
    "was quick": lambda workload_class, _, release: compared(release, workload_class, "inconclusive", quick=True),
    "was never compared": lambda workload_class, host, release: evidence.measured(
        workload_class, host, release=release, inconclusive="Noisy."
    ),
    "was blocked": blocked_and_then_unsafe,
}


@pytest.mark.parametrize("excuse", NO_EXCUSES)
def test_live_jobs_replace_no_trial_that_could_be_had_or_that_was_lost(admin, host, new, scope, excuse):
    promotion_services.approve_profiles(admin, new)
    NO_EXCUSES[excuse](scope.workload_class, host, new)
    with pytest.raises(GateBlocked if excuse == "was blocked" else EvidenceMissing):
        canaries.start(admin, scope, new, for_evidence=True)


@pytest.fixture
def for_evidence(admin, new, scope):
    edit(scope.workload_class, representative=None)
    promotion_services.approve_profiles(admin, new)
    return canaries.start(admin, scope, new, for_evidence=True)


def test_live_evidence_lapses_with_its_canary_or_its_conditions(admin, host, new, scope, for_evidence):
    ran(new, scope.workload_class, host, 30)
    assert unmet(scope, new) == {}
    Host.objects.update(os_image="A patched image")
    refused(EvidenceStale, scope, new)
    canaries.stop(admin, for_evidence)
    refused(EvidenceMissing, scope, new)
    canaries.start(admin, scope, new, for_evidence=True)
    assert "0 of the 30" in refused(EvidenceMissing, scope, new)


def test_jobs_that_fail_on_both_releases_are_no_evidence(host, new, scope, for_evidence):
    for release in (old(), new):
        ran(release, scope.workload_class, host, 40, failed=40)
    assert "0 of the 30" in refused(EvidenceMissing, scope, new)


def test_not_being_provably_past_the_threshold_is_no_evidence(host, new, scope, for_evidence):
    ran(new, scope.workload_class, host, 34, failed=4)
    assert "not within the threshold" in refused(EvidenceMissing, scope, new)


@pytest.mark.parametrize("is_stale_at_first", [True, False])
def test_live_jobs_bring_no_higher_limit_on_stale_evidence_into_force(admin, host, new, scope, is_stale_at_first):
    default = scope.workload_class
    measurement = evidence.approved(default, host, release=new, limit=12).measurement
    compared(new, default, "inconclusive")
    promotion_services.approve_profiles(admin, new)
    if is_stale_at_first:
        edit(default, representative=None)
    canaries.start(admin, scope, new, for_evidence=True)
    assert limits_in_force.load(host.region_id).get_configured_limit(host, default.pk, new.pk).per_host == (
        4 if is_stale_at_first else 12
    )
    edit(default, objective_p95_s=0.1)
    ran(new, default, host, 30)
    promotion_services.promote(admin, new)
    assert running_on(host, default) == ("157.0.1", 4, "provisional")
    assert [event["limit"] for event in logged("class.limit_ended")] == [measurement.requests.get().limit_id]


def test_removing_the_job_that_was_blocked_opens_no_silent_way_around_the_block(admin, new, scope):
    compared(new, scope.workload_class, "blocked")
    edit(scope.workload_class, representative=None)
    promotion_services.approve_profiles(admin, new)
    with pytest.raises(Invalid, match="was blocked"):
        canaries.start(admin, scope, new, for_evidence=True)
    assert canaries.start(admin, scope, new, for_evidence=True, reason="A security fix.").reason == "A security fix."
