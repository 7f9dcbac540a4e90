"""Asking for a limit, and deciding on it."""

import math
from functools import partial

import pytest
from django.contrib.auth.models import User

from apps.capacity.limits import services as limit_services
from apps.capacity.limits import staleness
from apps.capacity.models import LimitRequest
from apps.core import errors
from apps.fleet.models import Host, Limit
from apps.policies.models import Route
from tests.apps.capacity.support import default_class, in_force, logged
from tests.support.factories.evidence import approved, begun, measured, requested
from tests.support.factories.records import add_host, add_user
from tests.support.racing import race


@pytest.fixture
def judge(host):
    return add_user("judge", "approver")


@pytest.fixture
def measurement(host):
    """A measurement that supports 12 jobs on a host, in groups of 3 to 6."""
    return measured(default_class(), host, limit=12, per_group=6)


def test_a_limit_rises_only_when_a_second_person_approves(admin, host, judge, measurement):
    request = requested(measurement, per_host=10, per_group=5, emergency_memory=0.2, on_margin_lost="divert")
    for user, why in ((admin, "another approver decides: judge"), (add_user("on-call", "operator"), "Only an")):
        with pytest.raises(errors.Forbidden, match=why):
            limit_services.approve(user, request)
    assert (in_force(host).per_host, request.replaces["basis"]) == (4, "provisional")
    limit_services.approve(judge, request, "Looks right")
    now = in_force(host)
    assert (now.per_host, now.per_group, now.carried, now.basis) == (10, 5, 12, "approved")
    assert (now.emergency_memory, now.on_margin_lost) == (0.2, "divert")
    assert (request.decided_by, request.comment, request.is_own_approval) == (judge, "Looks right", False)


def test_a_sole_approvers_own_approval_is_recorded_as_that(admin, judge, measurement):
    User.objects.filter(pk=judge.pk).update(is_active=False)
    request = requested(measurement)
    limit_services.approve(admin, request)
    assert request.is_own_approval
    assert logged("limit_request.approved")[0]["own_approval"] is True


@pytest.mark.parametrize(
    ("terms", "refusal", "why"),
    [
        ({"per_host": 13}, errors.AboveEvidence, "12 per host at most"),
        ({"per_host": 2**40}, errors.AboveEvidence, "12 per host at most"),
        ({"per_group": 7}, errors.AboveEvidence, "6 per group at most"),
        ({"per_group": 2}, errors.AboveEvidence, "takes 6 groups"),
        ({"per_host": 0}, errors.Invalid, "at least 1"),
        ({"per_host": 3, "per_group": 4}, errors.Invalid, "at most `per_host`"),
        ({"emergency_memory": 0.05}, errors.Invalid, "host's own threshold"),
        ({"emergency_memory": math.nan}, errors.Invalid, "host's own threshold"),
        ({"emergency_memory": 0.9}, errors.Invalid, "available at the measured limit"),
        ({"on_margin_lost": "ignore"}, errors.Invalid, "reduce, divert, drain"),
        ({"reason": "a\0b"}, errors.Invalid, "printable"),
    ],
)
def test_settings_that_the_evidence_does_not_support_are_refused(measurement, terms, refusal, why):
    with pytest.raises(refusal, match=why):
        requested(measurement, **terms)
    assert not LimitRequest.objects.exists()


def test_only_a_conclusive_measurement_can_be_cited(admin, host):
    for cited in (measured(default_class(), host, inconclusive="It was too noisy."), begun(default_class(), host)):
        with pytest.raises(errors.EvidenceMissing, match=f"is {cited.state}"):
            limit_services.request_limit(admin, cited, limit_services.LimitSettings(2, 2, 0.1, "reduce"))


def test_a_viewer_cannot_ask_and_nobody_asks_twice(measurement):
    with pytest.raises(errors.Forbidden):
        requested(measurement, by=add_user("reader", "viewer"))
    first = requested(measurement)
    with pytest.raises(errors.Conflict, match=f"{first} asks for the same"):
        requested(measurement)


def test_a_rejection_needs_a_comment_and_only_the_requester_withdraws(admin, host, judge, measurement):
    request = requested(measurement)
    with pytest.raises(errors.Invalid, match="Say why"):
        limit_services.reject(judge, request, " ")
    with pytest.raises(errors.Forbidden):
        limit_services.reject(add_user("on-call", "operator"), request, "No")
    with pytest.raises(errors.Forbidden):
        limit_services.withdraw(judge, request)
    limit_services.reject(judge, request, "Too close to the edge")
    again = requested(measurement)
    limit_services.withdraw(admin, again)
    assert (request.state, again.state, in_force(host).per_host) == ("rejected", "withdrawn", 4)


def test_evidence_and_decisions_never_change(admin, host, judge):
    request = approved(default_class(), host)
    for decide in (partial(limit_services.approve, judge), partial(limit_services.reject, judge, comment="No")):
        with pytest.raises(errors.Conflict, match="approved already"):
            decide(request)
    for record in (request, request.measurement):
        for write in (record.save, record.delete):
            with pytest.raises(TypeError, match="is never"):
                write()
    limit_services.lower_limits(admin, default_class(), per_host=2)
    assert LimitRequest.objects.values_list("per_host", "limit__per_host").get() == (6, 2)


@pytest.mark.django_db(transaction=True)
def test_of_decisions_that_race_one_counts(admin, judge, measurement):
    other = add_user("other", "approver")
    for per_host in (8, 9, 10, 11):
        request = requested(measurement, per_host=per_host)
        copies = [LimitRequest.objects.get(pk=request.pk) for _ in range(4)]
        outcomes = race(
            partial(limit_services.approve, judge, copies[0]),
            partial(limit_services.approve, other, copies[1]),
            partial(limit_services.reject, other, copies[2], "No"),
            partial(limit_services.withdraw, admin, copies[3]),
        )
        assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Conflict"] * 3 + ["NoneType"]
        request.refresh_from_db()
        assert limit_services.get_limits_in_force().filter(per_host=per_host).exists() == (request.state == "approved")
    assert limit_services.get_limits_in_force().count() == min(1, Limit.objects.count())


@pytest.mark.parametrize("lowered", [{"per_host": 2}, {"per_group": 2}, {"ceiling": 3}])
@pytest.mark.parametrize("was_approved", [False, True])
def test_an_older_request_does_not_undo_a_lowering(admin, host, judge, measurement, lowered, was_approved):
    if was_approved:
        limit_services.approve(judge, requested(measurement, per_host=8))
    request = requested(measurement)
    limit_services.lower_limits(admin, default_class(), **lowered)
    with pytest.raises(errors.Conflict, match="lowered since"):
        limit_services.approve(judge, request)
    assert vars(in_force(host)).items() >= lowered.items()
    limit_services.approve(judge, requested(measurement))
    assert (in_force(host).per_host, in_force(host).per_group, in_force(host).ceiling) == (12, 6, None)


@pytest.mark.parametrize(
    ("newer", "why"), [({"limit": 8}, "supports 8"), ({"limit": 12, "bottleneck": "site"}, "ceil")]
)
def test_newer_evidence_that_shows_less_outranks_the_older(host, judge, measurement, newer, why):
    request = requested(measurement)
    measured(default_class(), host, **newer)
    for act in (partial(limit_services.approve, judge, request), partial(requested, measurement, per_host=11)):
        with pytest.raises(errors.AboveEvidence, match=f"is newer, .*{why}"):
            act()


def test_newer_evidence_of_other_conditions_or_of_more_stands_in_nobodys_way(host, judge, measurement):
    measured(default_class(), host, limit=14)
    measured(default_class(), host, inconclusive="It was too noisy.")
    measured(default_class(), add_host("small", limit=2), limit=2)
    Route.objects.update(max_jobs=3)
    measured(default_class(), host, limit=3)
    Route.objects.update(max_jobs=None)
    limit_services.approve(judge, requested(measurement))
    assert in_force(host).per_host == 12


def test_asking_for_less_takes_effect_at_once_even_on_stale_evidence(host, judge, measurement):
    limit_services.approve(judge, requested(measurement))
    Route.objects.update(max_jobs=100)
    assert (requested(measurement, per_host=5).state, in_force(host).per_host) == ("applied", 5)
    for more in ({"per_host": 6}, {"per_host": 4, "on_margin_lost": "drain"}):
        with pytest.raises(errors.EvidenceStale):
            requested(measurement, **more)


def test_less_on_new_evidence_lowers_at_once_and_its_approval_renews_the_limit(host, judge):
    approved(default_class(), host, limit=8)
    Route.objects.update(max_jobs=100)
    staleness.update_staleness()
    request = requested(measured(default_class(), host, limit=3, bottleneck="site"))
    assert (request.state, in_force(host).per_host, in_force(host).basis) == ("pending", 3, "stale")
    limit_services.approve(judge, request)
    assert (in_force(host).ceiling, in_force(host).basis) == (3, "approved")


def test_the_ceiling_of_a_shape_that_is_gone_ends_with_the_next_approval(host):
    old = approved(default_class(), host, limit=3, bottleneck="site")
    large = add_host("large", limit=16)
    approved(default_class(), large, limit=8, bottleneck="site")
    assert in_force(large).ceiling == 3
    Host.objects.filter(pk=host.pk).update(mode="retired")
    approved(default_class(), large, limit=8, bottleneck="site")
    assert in_force(large).ceiling == 8
    assert old.limit_id in logged("class.limit_approved")[-1]["ended_limits"]
