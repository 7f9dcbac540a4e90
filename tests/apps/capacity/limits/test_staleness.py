"""What makes evidence stale, and what that does to limits and requests."""

from datetime import timedelta

import pytest
from django.db.models import F

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.capacity.limits import staleness
from apps.capacity.models import Measurement
from apps.core import errors
from apps.fleet.models import Host
from apps.policies import releases
from apps.policies.models import ClassRelease, IsolationPolicy, Profile, Region, Release, Route, WorkloadClass
from tests.apps.capacity.support import default_class, in_force, logged
from tests.apps.configuration.support import save
from tests.support.factories.evidence import approved, measured, requested
from tests.support.factories.records import PAGE, add_class, add_host, add_user
from tests.support.racing import race


def change_release():
    place = {"workload_class": default_class(), "region": Region.objects.get()}
    ClassRelease.objects.create(**place, release=Release.objects.default(), state="retired")
    ClassRelease.objects.create(**place, release=releases.register("157.0.1", "digest-of-157", ""), state="active")


def setting(model, **fields):
    return lambda: model.objects.update(**fields)


CHANGES = {
    "moved from the release “156.0.1” to “157.0.1”": ("release", change_release),
    "OS image has changed": ("release", setting(Host, os_image="Another")),
    "No host has the measured shape": ("host_shape", setting(Host, cpus=8)),
    "job was a document": (
        "representative",
        setting(WorkloadClass, representative={"url": f"{PAGE}2"}),
    ),
    "profile has been edited": ("profile", setting(Profile, locale="es-ES")),
    "route has been edited": ("route", setting(Route, max_jobs=100)),
    "isolation has been edited": ("isolation", setting(IsolationPolicy, boundary="instance")),
    "objectives are stricter": ("objectives", setting(WorkloadClass, objective_p95_s=1)),
    "more than 90 days old": ("age", setting(Measurement, finished_at=F("finished_at") - timedelta(days=91))),
}


def causes(measurement):
    return [change.cause for change in conditions.find_changes(Measurement.objects.get(pk=measurement.pk))]


@pytest.mark.parametrize("message", CHANGES)
def test_stale_evidence_says_what_changed_marks_its_limit_and_supports_nothing_new(admin, host, message):
    cause, change = CHANGES[message]
    first = approved(default_class(), host, limit=8, terms={"per_host": 5})
    pending = requested(first.measurement, per_host=7)
    staleness.update_staleness()
    assert logged("measurement.stale") == []
    change()
    with pytest.raises(errors.EvidenceStale, match=message):
        limit_services.approve(admin, pending)
    with pytest.raises(errors.EvidenceStale, match=message):
        requested(Measurement.objects.get())
    staleness.update_staleness()
    staleness.update_staleness()
    assert logged("measurement.stale") == [
        {"causes": [cause], "class": "default", "owner": "admin", "limit_in_force": change is not change_release}
    ]
    assert limit_services.get_limits_in_force().values_list("per_host", "basis").get() == (5, "stale")


def test_undoing_the_change_makes_it_current_again(host):
    approved(default_class(), host)
    for max_jobs, basis in ((100, "stale"), (None, "approved")):
        Route.objects.update(max_jobs=max_jobs)
        staleness.update_staleness()
        assert in_force(host).basis == basis
    assert len(logged("measurement.current")) == 1


def test_what_bears_on_no_figure_or_is_not_asked_for_leaves_it_current(admin, host):
    measurement = measured(default_class(), host)
    save(admin, "classes", "default", weight=5, objectives={"success_rate": 0.9}, remeasure_on=["profile"])
    Route.objects.update(max_jobs=100)
    add_host("large", limit=16)
    assert causes(measurement) == []


@pytest.mark.parametrize(("change", "cause"), [({"cpus": 8}, "host_shape"), ({"os_image": "Another"}, "release")])
def test_a_host_that_was_replaced_or_cannot_run_the_class_does_not_keep_it_current(host, change, cause):
    measurement = measured(default_class(), host)
    add_host("dedicated", dedicated_to=add_class("other").name)
    Host.objects.filter(pk=add_host("successor").pk).update(**change)
    old = Host.objects.filter(pk=host.pk)
    old.update(state="stopped", heartbeat_at=F("heartbeat_at") - timedelta(minutes=5))
    assert causes(measurement) == []
    old.update(heartbeat_at=F("heartbeat_at") - timedelta(hours=1))
    assert causes(measurement) == [cause]


@pytest.mark.django_db(transaction=True)
def test_the_owner_is_told_once_however_many_hosts_look(host):
    add_user("owner")
    shop = add_class("shop", owner="owner")
    measured(shop, host)
    measured(shop, host)
    Route.objects.update(max_jobs=100)
    assert race(*[staleness.update_staleness] * 4) == [None] * 4
    assert logged("measurement.stale") == [
        {"causes": ["route"], "class": "shop", "owner": "owner", "limit_in_force": False}
    ]
