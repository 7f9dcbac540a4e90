"""Promotion, rollback and reminders about candidates."""

from datetime import timedelta

import pytest
from django.db.models.functions import Now

from apps.capacity.limits import services as limit_services
from apps.core.errors import ConfirmationRequired, Conflict, Forbidden, GateBlocked, ProfileNotApproved
from apps.core.models import Event
from apps.jobs.scheduling import claims
from apps.policies import audit, profile_approvals
from apps.policies.models import Release
from apps.rollouts.models import Promotion, Threshold
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.promotion.rollback import roll_back
from apps.rollouts.releases import candidates
from tests.apps.capacity.support import logged
from tests.apps.rollouts.support import OLD, add_profile, old, running_on
from tests.support.factories import evidence
from tests.support.factories.records import add_class, add_group, add_host, add_user, finish, submit
from tests.support.factories.rollouts import candidate, compared, evidenced, place_of


def states():
    return list(Release.objects.order_by("pk").values_list("state", flat=True))


def test_the_record_keeps_the_evidence_reviewer_limits_and_threshold(admin, host, new, scope):
    comparison = evidenced(new, scope.workload_class, host)
    canary = canaries.start(admin, scope, new, threshold=Threshold(0.1, 1))
    (promotion,) = promotion_services.promote(judge := add_user("judge", "approver"), new, reason="A fix").done
    assert (promotion.actor, promotion.baseline, promotion.threshold) == (judge, old(), Threshold(0.1, 1))
    rests_on = {item["need"]: item["rests_on"] for item in promotion.evidence}
    assert rests_on.keys() == {"comparison", "measurement", "limit", "profiles", "canary"}
    assert (rests_on["comparison"], rests_on["canary"]) == ({"comparison": comparison.pk}, {"canary": canary.pk})
    assert [(limit["shape"], limit["per_host"]) for limit in promotion.limits] == [(host.shape, 6)]
    assert Event.objects.get(kind="class.release_promoted").actor == "judge"
    canary.refresh_from_db()
    assert canary.state == "promoted"


@pytest.mark.parametrize("before", [(4, "provisional"), (10, "approved")])
def test_release_and_limit_switch_together_and_come_back_together(admin, host, new, scope, before):
    default = scope.workload_class
    if before[1] == "approved":
        evidence.approved(default, host, limit=10)
    evidenced(new, default, host, limit=3)
    assert running_on(host, default) == (OLD, *before)
    promotion_services.promote(admin, new)
    assert running_on(host, default) == ("157.0.1", 3, "approved")
    roll_back(add_user("on-call", "operator"))
    assert running_on(host, default) == (OLD, *before)


def test_a_promotion_that_fails_at_its_last_step_changes_nothing(admin, host, new, scope, monkeypatch):
    evidenced(new, scope.workload_class, host)
    monkeypatch.setattr(audit, "log", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        promotion_services.promote(admin, new)
    assert running_on(host, scope.workload_class) == (OLD, 4, "provisional")
    assert (states(), Promotion.objects.count()) == (["active", "candidate"], 0)


def test_running_jobs_finish_on_the_old_release_and_the_next_start_on_the_new(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    before, after = add_group(host), add_group(host, release=new)
    submit(), submit()
    assert claims.claim_job(after) is None
    running = claims.claim_job(before)
    promotion_services.promote(admin, new)
    assert claims.claim_job(before) is None
    assert claims.claim_job(after).lease.attempt.release == new
    assert finish(running).state == "succeeded"


def test_one_class_holds_up_no_other_and_the_default_waits_for_all(admin, host, new, scope):
    reports, slow = add_class("reports"), add_class("slow")
    for workload_class in (reports, slow):
        evidenced(new, workload_class, host)
    compared(new, slow, "blocked")
    outcome = promotion_services.promote(admin, new)
    assert [promotion.workload_class for promotion in outcome.done] == [reports]
    held = {refused_scope.workload_class.name: refusal.code for refused_scope, refusal in outcome.refused.items()}
    assert held == {"default": "evidence_missing", "slow": "gate_blocked"}
    assert (states(), Release.objects.default()) == (["active", "active"], old())
    with pytest.raises(GateBlocked):
        promotion_services.promote(admin, new)

    compared(new, slow)
    evidenced(new, scope.workload_class, host)
    promotion_services.promote(admin, new)
    assert (states(), place_of(add_class("later")).get_active_release()) == (["retired", "active"], new)

    roll_back(admin, workload_class=slow)
    assert (states(), Release.objects.default()) == (["active", "active"], old())
    assert [running_on(host, workload_class)[0] for workload_class in (slow, reports)] == [OLD, "157.0.1"]


def test_a_release_goes_through_its_states(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    canary = canaries.start(admin, scope, new)
    assert states() == ["active", "canary"]
    canaries.stop(admin, canary)
    assert states() == ["active", "candidate"]
    promotion_services.promote(admin, new)
    assert states() == ["retired", "active"]
    roll_back(admin)
    assert (states(), Release.objects.default()) == (["active", "rolled_back"], old())
    logged_events = Event.objects.filter(subject=new.name, kind__startswith="release.").order_by("pk")
    assert [event.kind[8:] for event in logged_events] == ["candidate", "canary", "candidate", "active", "rolled_back"]


def test_leaving_hosts_behind_needs_confirmation(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    add_host("two")
    with pytest.raises(ConfirmationRequired, match="2 hosts serve default in local, and 1 of its hosts holds"):
        promotion_services.promote(admin, new)
    assert promotion_services.promote(admin, new, confirmed=True).done


@pytest.mark.parametrize("revoked_on", [OLD, "157.0.1"])
def test_a_rollback_revives_no_revoked_approval(admin, host, new, scope, revoked_on):
    madrid = add_profile("madrid")
    profile_approvals.approve(admin, madrid, scope.workload_class, scope.region, old())
    evidenced(new, scope.workload_class, host)
    promotion_services.promote(admin, new)
    profile_approvals.revoke(admin, profile_approvals.in_force().get(profile=madrid, release__name=revoked_on))
    roll_back(admin)
    assert submit().state == "queued"
    with pytest.raises(ProfileNotApproved):
        submit(profile="madrid")


def test_a_rollback_undoes_no_lowering(admin, host, new, scope):
    evidence.approved(scope.workload_class, host, limit=10)
    evidenced(new, scope.workload_class, host)
    promotion_services.promote(admin, new)
    limit_services.lower_limits(admin, scope.workload_class, per_host=2)
    roll_back(admin)
    assert running_on(host, scope.workload_class) == (OLD, 2, "approved")


def test_a_rollback_takes_a_role_and_a_host_that_holds_the_release(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    promotion_services.promote(admin, new)
    with pytest.raises(Forbidden):
        roll_back(add_user("guest", "viewer"))
    host.releases.set([new])
    with pytest.raises(Conflict, match="No ready host holds 156"):
        roll_back(admin)


def a_day_passes():
    Release.objects.update(created_at=Now() - timedelta(days=2))
    Event.objects.filter(kind="release.waiting").update(at=Now() - timedelta(hours=25))


def reminded():
    candidates.send_upgrade_reminders()
    return [event["classes"] for event in logged("release.waiting")]


def test_a_waiting_candidate_is_brought_up_once_a_day_for_the_classes_that_wait(admin, host, new, scope):
    reports = add_class("reports")
    assert reminded() == []
    a_day_passes()
    assert reminded() == reminded() == [["default", "reports"]]
    for workload_class in (reports, scope.workload_class):
        evidenced(new, workload_class, host)
        promotion_services.promote(admin, new, workload_class)
        a_day_passes()
        assert reminded() == [["default", "reports"], ["default"]]


def test_a_candidate_that_is_discarded_or_overtaken_is_not_brought_up(admin, host, new, scope):
    later, last = candidate("158.0.1", host), candidate("159.0.1")
    evidenced(later, scope.workload_class, host)
    promotion_services.promote(admin, later)
    with pytest.raises(Forbidden):
        candidates.discard(add_user("judge", "approver"), last)
    with pytest.raises(Conflict, match="only a candidate"):
        candidates.discard(admin, later)
    candidates.discard(admin, last)
    a_day_passes()
    assert (last.state, reminded()) == ("retired", [])


def test_a_rollback_says_which_classes_and_profiles_it_cannot_take_back(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    promotion_services.promote(admin, new)
    newcomer = add_class("newcomer")
    profile_approvals.approve(admin, add_profile("madrid"), scope.workload_class, scope.region, new)
    outcome = roll_back(admin)
    assert [refused_scope.workload_class for refused_scope in outcome.refused] == [newcomer]
    assert [item["message"].rpartition(": ")[2] for item in outcome.done[0].evidence] == ["madrid."]


def test_a_class_that_no_host_runs_does_not_hold_back_the_default(admin, host, new, scope):
    add_class("apart", isolation="host")
    evidenced(new, scope.workload_class, host)
    promotion_services.promote(admin, new)
    new.refresh_from_db()
    assert (Release.objects.default(), candidates.get_pending_class_regions(new)) == (new, [])
