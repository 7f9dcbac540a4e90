"""Each role's access to the URLs of releases. Each action needs the release at a different step."""

import html

import pytest
from django.contrib.auth.models import User
from django.db import transaction

from apps.console.components import cells
from apps.console.pages.releases.rollout_base import form_url
from apps.core.models import Event
from apps.rollouts.comparison import output_samples
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services
from tests.apps.console import test_roles
from tests.apps.console.support import form_values
from tests.apps.console.test_roles import ADMIN, ANY_ROLE, APPROVERS, MANAGERS, OPERATORS, OUTSIDERS
from tests.support.factories.evidence import approved
from tests.support.factories.records import PAGE, add_class, add_user
from tests.support.factories.rollouts import candidate, compared, comparing, evidenced, place_of

ROLES = (ANY_ROLE | OUTSIDERS) - {"its_submitter", "other_submitter"}


def untouched(release, shop, host):
    return release


def ready(release, shop, host):
    evidenced(release, shop, host)
    return release


def unrehearsable(release, shop, host):
    shop.representative = None
    shop.save()
    promotion_services.approve_profiles(shop.owner, release, shop)
    return release


def promoted(release, shop, host):
    promotion_services.promote(shop.owner, ready(release, shop, host), shop)
    return release


def running(release, shop, host):
    return comparing(release, shop)[0]


def blocked(release, shop, host):
    approved(shop, host, release=release)
    return compared(release, shop, "blocked")


def in_canary(release, shop, host):
    return canaries.start(shop.owner, place_of(shop), ready(release, shop, host))


ACTIONS = {
    # URL name: the function that creates its row, and the roles that succeed
    "policies_release_compare": (untouched, MANAGERS | OPERATORS),
    "policies_release_profiles": (untouched, APPROVERS),
    "policies_release_canary": (ready, APPROVERS),
    "policies_release_evidence": (unrehearsable, {"owner"}),
    "policies_release_promote": (ready, APPROVERS),
    "policies_release_rollback": (promoted, APPROVERS | OPERATORS),
    "policies_release_discard": (untouched, ADMIN),
    "rollouts_comparison_cancel": (running, MANAGERS | OPERATORS),
    "rollouts_comparison_accept": (blocked, {"owner"}),
    "rollouts_canary_stop": (in_canary, APPROVERS | OPERATORS),
}
READS = {
    **{
        f"rollouts_{model}_{view}": ANY_ROLE
        for model in ("comparison", "canary", "promotion")
        for view in ("changelist", "change")
    },
    "rollouts_comparison_file": MANAGERS,
}


@pytest.fixture
def shop(host):
    for role in ("owner", "other_owner"):
        add_user(role)
    for role in ("viewer", "approver", "operator"):
        add_user(role, role)
    add_class("other", owner="other_owner", routes=())
    shop = add_class("shop", owner="owner", representative={"url": PAGE})
    add_user("submitter", submits_to=["shop"])
    User.objects.create_user("no_role", is_staff=True)
    User.objects.create_superuser("disabled", is_active=False)
    return shop


@pytest.mark.parametrize("name", ACTIONS)
def test_each_role_is_offered_and_can_take_exactly_its_actions(shop, host, name):
    (make, allowed), view = ACTIONS[name], name.rpartition("_")[2]
    release = candidate("157.0.1", host)
    row = make(release, shop, host)
    url = form_url(row, view, place_of(shop)) if row == release and view != "discard" else cells.object_url(row, view)
    entitled, logged = test_roles.console_of(min(allowed)), Event.objects.count()
    sent = form_values(entitled.get(url)) | {"reason": "It is due.", "csrfmiddlewaretoken": "t" * 32}
    assert entitled.post(url, sent | {"csrfmiddlewaretoken": ""}).status_code == 403
    assert Event.objects.count() == logged

    for role in sorted(ROLES):
        console = test_roles.console_of(role)
        if role in ("viewer", "operator", "approver", "owner"):
            for page in {row} if view == "cancel" else {release, row}:
                assert (f'"{html.escape(url)}"' in console.open(page).text) == (role in allowed), role
        with transaction.atomic():
            response = console.post(url, sent)
            done_by = set(Event.objects.order_by("id")[logged:].values_list("actor", flat=True))
            if role in allowed:
                assert (response.status_code, done_by - {""}) == (302, {role})
            else:
                test_roles.assert_refused(response, role, name)
                test_roles.assert_refused(console.get(url), role, name)
                assert not done_by, role
            transaction.set_rollback(True)


def test_each_role_reads_exactly_its_pages(shop, host):
    release = candidate("157.0.1", host)
    comparison = compared(release, shop, files=True)
    rows = [comparison, in_canary(release, shop, host), promotion_services.promote(shop.owner, release, shop).done[0]]
    urls = {
        "rollouts_comparison_file": cells.object_url(
            comparison, "file", output_samples.get_shown_files(shop.owner, comparison)[0].pk
        )
    }
    for row in rows:
        page = f"rollouts_{row._meta.model_name}"
        urls |= {f"{page}_changelist": cells.url(type(row)), f"{page}_change": cells.object_url(row)}
    for role in ROLES:
        console = test_roles.console_of(role)
        for name, allowed in READS.items():
            if role in allowed:
                assert console.get(urls[name]).status_code == 200, (role, name)
            else:
                test_roles.assert_refused(console.get(urls[name]), role, name)
