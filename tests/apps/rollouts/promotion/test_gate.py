"""What the gate needs, item by item."""

from datetime import timedelta

import pytest
from django.db.models.functions import Now

from apps.capacity.limits import services as limit_services
from apps.core.errors import Conflict, EvidenceMissing, EvidenceStale, Forbidden, GateBlocked, Invalid
from apps.fleet.models import Host
from apps.policies import profile_approvals
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import Acceptance, Comparison
from apps.rollouts.promotion import gate
from apps.rollouts.promotion import services as promotion_services
from tests.apps.rollouts.support import add_profile, add_region, edit, old, refused, running_on, unmet
from tests.support.factories import evidence
from tests.support.factories.records import PAGE, add_class, add_host, add_user
from tests.support.factories.rollouts import candidate, compared, comparing, evidenced, place_of


def test_each_item_names_its_fix_until_the_gate_is_passed(admin, host, scope):
    new, default = candidate("157.0.1"), scope.workload_class
    assert unmet(scope, new) == {"host": ("missing", "add"), "profiles": ("missing", "profiles")}
    host.releases.add(new)
    assert unmet(scope, new)["comparison"] == ("missing", "compare")
    compared(new, default)
    assert unmet(scope, new)["measurement"] == ("missing", "measure")
    measurement = evidence.measured(default, host, release=new)
    assert unmet(scope, new)["limit"] == ("missing", "request")
    request = evidence.requested(measurement)
    assert unmet(scope, new)["limit"] == ("missing", "approve")
    assert "is waiting for approval" in refused(EvidenceMissing, scope, new)
    limit_services.approve(admin, request)
    assert "profiles are not approved on 157.0.1: default" in refused(EvidenceMissing, scope, new)
    promotion_services.approve_profiles(admin, new)
    assert unmet(scope, new) == {}
    assert running_on(host, default) == ("156.0.1", 4, "provisional")


@pytest.mark.parametrize("left_out", ["comparison", "limit", "profiles"])
def test_no_item_can_be_left_out(admin, host, new, scope, left_out):
    steps = {
        "comparison": lambda: compared(new, scope.workload_class),
        "limit": lambda: evidence.approved(scope.workload_class, host, release=new),
        "profiles": lambda: promotion_services.approve_profiles(admin, new),
    }
    for name in steps.keys() - {left_out}:
        steps[name]()
    assert left_out in unmet(scope, new)
    refused(EvidenceMissing, scope, new)


def test_evidence_on_another_release_or_class_does_not_count(admin, host, new, scope):
    evidence.approved(scope.workload_class, host)
    evidenced(candidate("158.0.1", host), scope.workload_class, host)
    evidenced(new, add_class("reports"), host)
    assert unmet(scope, new).keys() == {"comparison", "measurement", "limit", "profiles"}


def test_each_region_needs_its_own(admin, host, new):
    far = add_region("far")
    far.releases.add(new)
    reports = add_class("reports", routes=("default", "far"))
    evidenced(new, reports, host)
    outcome = promotion_services.promote(admin, new, reports)
    assert [str(scope) for scope in outcome.refused] == ["reports in far"]
    assert (running_on(host, reports)[0], running_on(far, reports)[0]) == ("157.0.1", "156.0.1")


def test_each_shape_needs_its_own(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    large = add_host("large", limit=16)
    assert f"No ready host of the shape {large.shape}" in refused(EvidenceMissing, scope, new)
    large.releases.add(new)
    assert {item.shape for item in gate.build_checklist(scope, new).unmet} == {large.shape}
    compared(new, scope.workload_class)
    refused(EvidenceMissing, scope, new)
    evidence.approved(scope.workload_class, large, release=new, limit=20)
    promotion_services.promote(admin, new)
    assert [running_on(member, scope.workload_class)[1] for member in (host, large)] == [6, 20]


def test_every_profile_that_a_job_may_name_is_needed(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    approval = profile_approvals.approve(admin, add_profile("madrid"), scope.workload_class, scope.region, old())
    assert "madrid" in refused(EvidenceMissing, scope, new)
    profile_approvals.revoke(admin, approval)
    assert unmet(scope, new) == {}


@pytest.mark.parametrize("role", ["viewer", "operator"])
def test_it_takes_a_reviewer(host, new, scope, role):
    evidenced(new, scope.workload_class, host)
    for act in (promotion_services.promote, promotion_services.start_canaries, promotion_services.approve_profiles):
        with pytest.raises(Forbidden):
            act(add_user(act.__name__, role), new)
    assert promotion_services.promote(add_user("judge", "approver"), new).done[0].actor.username == "judge"


CHANGES = {
    "representative job": lambda workload_class: edit(workload_class, representative={"url": f"{PAGE}/other"}),
    "OS image": lambda _: Host.objects.update(os_image="A patched image"),
    "tolerances": lambda workload_class: edit(workload_class, tolerance_p95=0.05),
    "days old": lambda _: Comparison.objects.update(finished_at=Now() - timedelta(days=4000)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_stale_evidence_is_refused(host, new, scope, change):
    evidenced(new, scope.workload_class, host)
    CHANGES[change](scope.workload_class)
    assert change in refused(EvidenceStale, scope, new)


def test_a_comparison_with_another_baseline_is_stale(admin, host, new, scope):
    later = candidate("158.0.1", host)
    for release in (new, later):
        evidenced(release, scope.workload_class, host)
    promotion_services.promote(admin, new)
    assert "Its baseline was 156.0.1, and 157.0.1 is active now" in refused(EvidenceStale, scope, later)


def test_a_comparison_that_is_open_cancelled_or_inconclusive_is_no_pass(admin, host, new, scope):
    evidence.approved(scope.workload_class, host, release=new)
    promotion_services.approve_profiles(admin, new)
    (comparison,) = comparing(new, scope.workload_class)
    refused(EvidenceMissing, scope, new)
    comparison_services.cancel(admin, comparison)
    refused(EvidenceMissing, scope, new)
    compared(new, scope.workload_class, "inconclusive")
    assert "was inconclusive" in refused(EvidenceMissing, scope, new)


def test_the_newest_verdict_counts_and_neither_doubt_nor_tolerances_undo_a_block(host, new, scope):
    evidenced(new, scope.workload_class, host)
    compared(new, scope.workload_class, "inconclusive")
    assert unmet(scope, new) == {}
    compared(new, scope.workload_class, "blocked")
    compared(new, scope.workload_class, "inconclusive")
    edit(scope.workload_class, tolerance_throughput=0.9, tolerance_p95=0.9)
    assert "Its throughput is" in refused(GateBlocked, scope, new)


def test_the_owner_accepts_a_regression_with_a_reason_and_a_limit(admin, host, new):
    owner = add_user("owner")
    reports = add_class("reports", owner="owner")
    scope, comparison = place_of(reports), compared(new, reports, "blocked")
    promotion_services.approve_profiles(owner, new, reports)
    evidence.approved(reports, host)
    with pytest.raises(EvidenceMissing, match="First measure"):
        promotion_services.accept_regression(owner, comparison, "A security fix")
    limit = evidence.approved(reports, host, release=new, limit=3).limit
    for other in (admin, add_user("judge", "approver")):
        with pytest.raises(Forbidden):
            promotion_services.accept_regression(other, comparison, "A security fix")
    with pytest.raises(Invalid):
        promotion_services.accept_regression(owner, comparison, " \n")
    refused(GateBlocked, scope, new)

    accepted = promotion_services.accept_regression(owner, comparison, "A security fix")
    assert (accepted.owner, accepted.limit) == (owner, limit)
    with pytest.raises(Conflict):
        promotion_services.accept_regression(owner, comparison, "Again")
    (promotion,) = promotion_services.promote(admin, new, reports).done
    assert promotion.evidence[0]["rests_on"] == {"comparison": comparison.pk, "acceptance": accepted.pk}
    assert running_on(host, reports) == ("157.0.1", 3, "approved")


def test_an_acceptance_covers_one_comparison(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    promotion_services.accept_regression(admin, compared(new, scope.workload_class, "blocked"), "A security fix")
    compared(new, scope.workload_class, "blocked", differs=True)
    assert "Its output differs" in refused(GateBlocked, scope, new)


def test_missing_or_stale_evidence_cannot_be_accepted(admin, host, new, scope):
    default = scope.workload_class
    evidence.approved(default, host, release=new)
    blocked, unsure = compared(new, default, "blocked"), compared(new, default, "inconclusive")
    for comparison in (unsure, *comparing(new, default)):
        with pytest.raises(EvidenceMissing):
            promotion_services.accept_regression(admin, comparison, "A security fix")
    CHANGES["OS image"](default)
    with pytest.raises(EvidenceStale):
        promotion_services.accept_regression(admin, blocked, "A security fix")
    assert not Acceptance.objects.exists()
