"""Only passing the gate, or one rollback, changes a class's active release."""

import threading
from functools import partial

import pytest
from django.db import transaction

from apps.core.errors import Conflict, EvidenceMissing, EvidenceStale, Invalid
from apps.policies import releases
from apps.policies.models import ClassRelease, Release
from apps.rollouts.models import Promotion
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.promotion.rollback import roll_back
from apps.rollouts.releases import active_release
from tests.apps.configuration.support import apply, faults, save
from tests.apps.console.support import ConsoleClient
from tests.apps.rollouts.support import OLD, add_region, refused
from tests.support.factories.records import PAGE, Api, add_class
from tests.support.factories.rollouts import candidate, evidenced, place_of
from tests.support.racing import race
from tests.support.waiting import until

ACTIVE = {"state": "active", "is_default": True, "release": "157.0.1"}


def assert_nothing_moved():
    assert {scope.get_active_release().name for scope in active_release.get_class_regions()} == {OLD}
    assert list(Release.objects.exclude(state="candidate").values_list("name", "is_default")) == [(OLD, True)]
    assert not ClassRelease.objects.exists()


def test_the_services(admin, new, scope):
    for act in (partial(promotion_services.promote, confirmed=True), promotion_services.start_canaries):
        with pytest.raises(EvidenceMissing):
            act(admin, new, reason="It is urgent")
    with pytest.raises(EvidenceMissing):
        canaries.start(admin, scope, new, for_evidence=True)
    with pytest.raises(Conflict):
        roll_back(admin, new)
    assert_nothing_moved()


def test_the_api(admin, new):
    api = Api(admin)
    for path in ("releases", "releases/157.0.1", "releases/rollback", "classes", "classes/default"):
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            assert 400 <= api.call(method, path, {"name": "default", **ACTIVE}).status_code < 500, (method, path)
    assert api.call("DELETE", f"releases/{OLD}").status_code == 405
    assert_nothing_moved()


@pytest.mark.parametrize(
    "text",
    [
        "releases: [{name: 157.0.1, state: active}]",
        "classes: [{name: default, release: 157.0.1}]",
        "regions: [{name: local, release: 157.0.1}]",
    ],
)
def test_a_policy_file_has_no_word_for_it(admin, new, text):
    assert "release" in faults(admin, text, Invalid)[0]
    assert_nothing_moved()


def test_approving_a_profile_on_it(admin, new):
    save(admin, "profiles", "default", approved=[{"class": "default", "region": "local", "release": "157"}])
    assert_nothing_moved()


def test_the_consoles_forms(admin, new, scope, settings):
    settings.WHITENOISE_AUTOREFRESH = True
    console = ConsoleClient(admin)
    form = console.open(scope.workload_class, "edit")
    assert console.send(form, ACTIVE).status_code == 302
    sent = {"name": new.name, "csrfmiddlewaretoken": console.cookies[settings.CSRF_COOKIE_NAME].value, **ACTIVE}
    assert console.post(console.open(new).wsgi_request.path, sent).status_code in (403, 405)
    assert_nothing_moved()


def test_a_new_build_even_on_the_only_host(host, scope):
    new = releases.register("157.0.1", "another digest", "Another image")
    twin = releases.register(OLD, "a rebuild of the same version", "A test image")
    host.releases.set([new, twin])
    assert twin.name != OLD
    assert_nothing_moved()


def test_a_new_class_or_route_begins_on_the_release_that_all_have(admin, host, new):
    reports = add_class("reports")
    evidenced(new, reports, host)
    promotion_services.promote(admin, new, reports)
    far = add_region("far")
    apply(admin, "classes: [{name: reports, routes: [default, far]}, {name: later, owner: admin}]")
    assert {str(scope): scope.get_active_release().name for scope in active_release.get_class_regions()} == {
        "default in local": OLD,
        "later in local": OLD,
        "reports in far": OLD,
        "reports in local": "157.0.1",
    }
    refused(EvidenceMissing, place_of(reports, far.region), new)


def test_leaving_a_region_while_the_others_move_on(admin, host, new, scope):
    add_region("far")
    reports = add_class("reports", routes=("default", "far"))
    for workload_class in (reports, scope.workload_class):
        evidenced(new, workload_class, host)
    promotion_services.promote(admin, new, reports)
    save(admin, "classes", "reports", routes=["default"])
    promotion_services.promote(admin, new)
    save(admin, "classes", "reports", routes=["default", "far"])
    assert Release.objects.default() == new
    assert [class_region.get_active_release().name for class_region in active_release.get_class_regions(reports)] == [
        OLD,
        "157.0.1",
    ]


def test_a_rollback_goes_one_step_back_and_never_forward(admin, host, new, scope):
    for release in (new, later := candidate("158.0.1", host)):
        evidenced(release, scope.workload_class, host)
        promotion_services.promote(admin, release)
    with pytest.raises(Conflict):
        roll_back(admin, new)
    roll_back(admin)
    for release in (None, new, later):
        with pytest.raises(Conflict):
            roll_back(admin, release)
    assert scope.get_active_release() == new
    assert "has been rolled back since" in refused(EvidenceStale, scope, later)
    refused(EvidenceMissing, scope, Release.objects.get(name=OLD))


@pytest.mark.django_db(transaction=True)
def test_of_promotions_or_rollbacks_that_race_one_counts(admin, host, new, scope):
    later = candidate("158.0.1", host)
    for release in (new, later):
        evidenced(release, scope.workload_class, host)
    outcomes = race(*(partial(promotion_services.promote, admin, release) for release in (new, later, new, later)))
    assert sorted(type(outcome).__name__ for outcome in outcomes) == [
        "Conflict",
        "EvidenceStale",
        "EvidenceStale",
        "PerClassResult",
    ]
    assert Promotion.objects.get().release == scope.get_active_release()
    outcomes = race(*[partial(roll_back, admin)] * 3)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Conflict", "Conflict", "PerClassResult"]
    assert scope.get_active_release().name == OLD


def _is_waited_for():
    with transaction.get_connection().cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
        return cursor.fetchone()[0]


@pytest.mark.django_db(transaction=True)
def test_a_promotion_sees_an_edit_that_it_had_to_wait_for(admin, host, new, scope):
    evidenced(new, scope.workload_class, host)
    is_edited = threading.Event()

    @transaction.atomic
    def edit():
        save(admin, "classes", "default", representative={"url": PAGE})
        is_edited.set()
        until(_is_waited_for)

    def promote():
        assert is_edited.wait(60)
        return promotion_services.promote(admin, new, scope.workload_class)

    assert [type(outcome) for outcome in race(edit, promote)] == [type(None), EvidenceStale]
    assert_nothing_moved()
