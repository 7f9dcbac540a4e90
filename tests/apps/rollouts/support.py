"""Helpers for the tests of rollouts."""

import pytest
from django.contrib.auth.models import User

from apps.fleet import limits_in_force
from apps.policies.models import Profile, Region, Release, Route, WorkloadClass
from apps.rollouts.promotion import gate
from apps.rollouts.promotion import services as promotion_services
from tests.support.factories.records import add_host

OLD = "156.0.1"


def old():
    return Release.objects.get(name=OLD)


def unmet(scope, release):
    """Return the status and fixes of each unmet gate item, keyed by its need."""
    return {item.need: (item.status, *item.fixes) for item in gate.build_checklist(scope.reload(), release).unmet}


def edit(workload_class, **fields):
    WorkloadClass.objects.filter(pk=workload_class.pk).update(**fields)
    workload_class.refresh_from_db()


def add_region(name):
    """Add a region with a route and a host of the same name, and return the host."""
    Route.objects.create(name=name, region=Region.objects.create(name=name))
    return add_host(name, region=name)


def add_profile(name):
    return Profile.objects.create(name=name)


def running_on(host, workload_class):
    """Return the release and the limit that a claim would use."""
    in_force = limits_in_force.load(host.region_id)
    limit = in_force.get_configured_limit(host, workload_class.pk)
    return Release.objects.get(pk=in_force.get_active_release_id(workload_class.pk)).name, limit.per_host, limit.basis


def refused(kind, scope, release):
    """Assert that an admin's promotion is refused, and return the message."""
    before = scope.get_active_release()
    with pytest.raises(kind) as refusal:
        promotion_services.promote(User.objects.get(username="admin"), release, scope.workload_class, scope.region)
    assert scope.get_active_release() == before
    return str(refusal.value)
