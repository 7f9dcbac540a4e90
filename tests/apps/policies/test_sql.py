"""Each hand-written SQL form of a policy rule gives the same result as its ORM form."""

from datetime import timedelta
from itertools import product

import pytest
from django.contrib.auth.models import User
from django.db.models.functions import Now

from apps.core.auth import accounts
from apps.core.db import raw_sql
from apps.core.models import ProviderAccount, ServiceAccount
from apps.fleet import limits_in_force
from apps.policies import permissions, profile_approvals, releases, sql
from apps.policies.models import ClassRelease, Profile, Region, Release, ReleaseState, Role, WorkloadClass
from tests.support.factories.records import add_class, add_user


@pytest.fixture
def candidate(admin):
    return releases.register("157.0.1", "digest-of-157", "")


def add_sso_user(name, *roles, expires_in):
    user = add_user(name, *roles)
    ProviderAccount.objects.create(user=user, issuer="https://id.example", subject=name, expires_at=Now() + expires_in)


@pytest.mark.parametrize("state", ReleaseState)
def test_active_release(candidate, state):
    reports, eu = add_class("reports"), Region.objects.create(name="eu")
    ClassRelease.objects.create(workload_class=reports, region=eu, release=candidate, state=state)
    for workload_class, region in product(WorkloadClass.objects.all(), Region.objects.all()):
        is_promoted = (workload_class, region, state) == (reports, eu, ReleaseState.ACTIVE)
        expected = Release.objects.active_for(workload_class, region)
        assert expected == (candidate if is_promoted else Release.objects.default())
        assert raw_sql.fetch_value(f"SELECT {sql.active_release_id(workload_class.pk, region.pk)}") == expected.pk
        assert limits_in_force.load(region.pk).get_active_release_id(workload_class.pk) == expected.pk


def test_approved_profiles(admin, candidate):
    add_class("reports")
    Region.objects.create(name="eu")
    scopes = list(product(WorkloadClass.objects.all(), Region.objects.all(), Release.objects.all()))
    for number, scope in enumerate(scopes):
        profile_approvals.approve(admin, Profile.objects.create(name=f"approved-{number}"), *scope)
        revoked = profile_approvals.approve(admin, Profile.objects.create(name=f"revoked-{number}"), *scope)
        profile_approvals.revoke(admin, revoked)

    for workload_class, region, release in scopes:
        for release_ids in ([release.pk], [release.pk, candidate.pk]):
            array = sql.approved_profile_ids(workload_class.pk, region.pk, *map(str, release_ids))
            approvals = profile_approvals.in_force().filter(workload_class=workload_class, region=region)
            expected = {approval.profile_id for approval in approvals.filter(release__in=release_ids)}
            assert expected
            assert set(raw_sql.fetch_value(f"SELECT {array}")) == expected


def test_expired_access(admin):
    add_sso_user("current", expires_in=timedelta(hours=1))
    add_sso_user("expired", expires_in=timedelta(0))
    rows = raw_sql.fetch_all(f"SELECT username FROM auth_user WHERE {sql.access_has_expired('auth_user.id')}")
    assert rows == list(User.objects.filter(accounts.EXPIRED).values_list("username")) == [("expired",)]


def test_can_approve_agrees_with_the_list_of_approvers(admin):
    add_user("owner"), add_user("approver", Role.APPROVER), add_user("operator", Role.OPERATOR)
    User.objects.filter(pk=add_user("disabled", Role.APPROVER).pk).update(is_active=False)
    ServiceAccount.objects.create(user=add_user("robot", Role.APPROVER))
    add_sso_user("current", Role.APPROVER, expires_in=timedelta(hours=1))
    add_sso_user("expired", Role.APPROVER, expires_in=timedelta(0))
    reports = add_class("reports", owner="owner")

    one_by_one = {user.username for user in User.objects.all() if permissions.can_approve(user, reports)}
    listed = {user.username for user in permissions.get_approvers(reports)}
    assert one_by_one == listed == {"admin", "owner", "approver", "current"}
