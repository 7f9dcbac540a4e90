"""Each role's access to the URLs of incidents and notifications."""

import pytest
from django.db import transaction
from django.urls import reverse

from apps.console.components import cells
from apps.core.models import Event
from apps.incidents import services as incident_services
from apps.incidents.models import Incident
from apps.notifications.models import Delivery, Reason
from apps.notifications.queue import backlog
from apps.notifications.sending import signing
from tests.apps.console.test_release_roles import ROLES, shop  # noqa: F401 (a fixture)
from tests.apps.console.test_roles import (
    ADMIN,
    ANY_ROLE,
    APPROVERS,
    MANAGERS,
    OPERATORS,
    assert_refused,
    console_of,
    filled_in,
)
from tests.apps.incidents.support import group_on, verified
from tests.apps.notifications.support import HOOK, happen, subscribe
from tests.support.factories.records import claim_all, finish, submit

READS = {
    # URL name: its row, and the roles that may read it
    "incidents_incident_markdown": ("declared", ANY_ROLE),
    "notifications_subscription_changelist": (None, ANY_ROLE),
    "notifications_subscription_change": ("subscription", ANY_ROLE),
    "notifications_delivery_changelist": (None, ANY_ROLE),
    "notifications_delivery_undelivered": (None, ANY_ROLE),
    "notifications_delivery_change": ("delivery", ANY_ROLE),
}
ACTIONS = {
    # URL name: its row, the form data, and the roles that succeed
    "incidents_incident_open": (None, {"reason": "It smokes."}, OPERATORS),
    "incidents_incident_note": ("declared", {"text": "Seen."}, APPROVERS | OPERATORS),
    "incidents_incident_review": ("declared", {"reason": "It is over."}, MANAGERS | OPERATORS),
    "incidents_incident_authorise": ("verified", {}, APPROVERS | OPERATORS),
    "notifications_subscription_add": (None, {"name": "new", "webhook": HOOK}, ADMIN),
    "notifications_subscription_edit": ("subscription", {"events": ["job.*"]}, ADMIN),
    "notifications_subscription_delete": ("subscription", {}, ADMIN),
    "notifications_subscription_test": ("subscription", {}, OPERATORS),
    "notifications_subscription_secret": ("subscription", {}, ADMIN),
    "notifications_subscription_replace_secret": ("subscription", {}, ADMIN),
    "notifications_subscription_revoke_previous": ("subscription", {}, ADMIN),
    "notifications_delivery_resend": ("delivery", {}, OPERATORS),
    "notifications_delivery_resend_all": (None, {}, OPERATORS),
}
ONLY_SHOWS, AFTER_THE_SECRET = "notifications_subscription_secret", "notifications_subscription_replace_secret"


@pytest.fixture
def rows(admin, shop, host):  # noqa: F811
    submit("shop")
    finish(*claim_all(group_on(host)))
    created = {"verified": verified(host), "subscription": subscribe()}
    signing.get_subscription_secret(admin, created["subscription"], replace=True)
    happen()
    backlog.give_up(Delivery.objects.all(), Reason.TOO_OLD)
    return created | {
        "delivery": Delivery.objects.get(),
        "declared": incident_services.declare(admin, shop, "It smokes."),
    }


def url_of(rows, name, row):
    url = reverse(f"admin:{name}", args=[rows[row].pk] if row else [])
    return f"{url}?host=one" if name == "incidents_incident_open" else url


def test_each_role_gets_and_is_offered_exactly_its_access(rows, shop, host):  # noqa: F811
    logged = Event.objects.count()
    sent = {name: filled_in(url_of(rows, name, row), typed) for name, (row, typed, _) in ACTIONS.items()}
    for role in ROLES:
        console, pages = console_of(role), ""
        for name, (row, allowed) in READS.items():
            response = console.get(url_of(rows, name, row))
            if role not in allowed:
                assert_refused(response, role, name)
            assert (response.status_code == 200) == (role in allowed)
            pages += response.text
        pages += "".join(console.open(row).text for row in (rows["declared"], rows["verified"], host))
        for name, (row, _, allowed) in ACTIONS.items():
            url = url_of(rows, name, row)
            assert (f'"{url}"' in pages) == (role in allowed and name != AFTER_THE_SECRET), (role, name)
            with transaction.atomic():
                response = console.post(url, sent[name])
                done_by = set(Event.objects.order_by("id")[logged:].values_list("actor", flat=True)) - {""}
                if role in allowed:
                    assert response.status_code in (200, 302), (role, name)
                else:
                    assert_refused(response, role, name)
                assert done_by == ({role} if role in allowed and name != ONLY_SHOWS else set()), (role, name)
                transaction.set_rollback(True)


def test_an_owner_is_offered_only_its_own_classes(shop, host):  # noqa: F811
    of_shop, of_host = (f'{cells.url(Incident, "open")}?{query}"' for query in ("class=shop", "host=one"))
    for role, expected in (("owner", [True, False]), ("operator", [True, True]), ("viewer", [False, False])):
        page = console_of(role).open(Incident, "open").text
        assert [link in page for link in (of_shop, of_host)] == expected
        assert (cells.url(Incident, "open") in console_of(role).open(Incident).text) == any(expected)


def test_nothing_changes_by_get_or_without_the_csrf_token(rows):
    logged, console = Event.objects.count(), console_of("admin")
    for name, (row, typed, _) in ACTIONS.items():
        sent = filled_in(url := url_of(rows, name, row), typed)
        assert "whsec_" not in console.get(url, sent | {"host": "one"}).text
        assert console.post(url, sent | {"csrfmiddlewaretoken": ""}).status_code == 403, name
    assert Event.objects.count() == logged
