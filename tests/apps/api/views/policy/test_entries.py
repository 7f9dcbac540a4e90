"""Tests of the API's endpoints for policy entries and approvals."""

import json

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from apps.configuration.entries.fields import unflatten
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.core.models import Event
from tests.apps.configuration.support import save
from tests.support.factories.records import PAGE, Api, add_class, add_user


@pytest.fixture
def api(admin):
    return Api(admin)


def path(key):
    return key.replace("_", "-")


def required(key):
    recurring = {"class": "default", "cron": "0 3 * * *", "job": {"url": PAGE}}
    subscription = {"events": ["alert.*"], "webhook": PAGE}
    return {"identities": {"class": "default"}, "recurring_jobs": recurring, "subscriptions": subscription}.get(key, {})


@pytest.mark.parametrize("key", ENTRY_KINDS)
def test_create_read_change_and_delete(api, key):
    body, one = {"name": "año.1", **required(key)}, f"{path(key)}/año.1"
    created = api.call("POST", f"{path(key)}?reason=Needed", body)
    assert created.status_code == 201
    assert Event.objects.get(kind__endswith=".created", subject="año.1").data["reason"] == "Needed"
    assert api.call("POST", path(key), body).json()["code"] == "conflict"
    assert created.json() in api.call("GET", path(key)).json()["results"]
    assert api.call("PATCH", one, created.json()).json() == api.call("GET", one).json() == created.json()
    assert api.call("PATCH", one, {"name": "other"}).json()["field"] == "name"
    statuses = api.call("DELETE", one).status_code, api.call("PATCH", one, {}).status_code
    assert statuses == ((405, 200) if key == "users" else (204, 404))


@pytest.mark.parametrize("key", ENTRY_KINDS)
def test_a_list_takes_no_more_queries_for_more_rows(admin, api, key):
    counts = []
    for name in "abc":
        save(admin, key, name, **required(key))
        with CaptureQueriesContext(connection) as queries:
            assert api.call("GET", path(key)).status_code == 200
        counts.append(len(queries))
    assert counts[0] == counts[-1]


def test_confirmation_and_history(api):
    add_class("c", isolation="host")
    refused = api.call("PATCH", "classes/c", {"isolation": "context"})
    assert (refused.status_code, refused.json()["code"]) == (409, "confirmation_required")
    assert api.call("PATCH", "classes/c?confrim=true", {"isolation": "context"}).json()["field"] == "confrim"
    assert api.call("PATCH", "classes/c?confirm=true", {"isolation": "context"}).json()["isolation"] == "context"
    first = api.call("GET", "classes/c/history?limit=1").json()
    history = first["results"] + api.get(first["next"]).json()["results"]
    assert [event["kind"] for event in history] == ["class.changed", "profile.approved"]


def test_a_viewer_sees_no_representative_and_no_address(admin):
    save(admin, "classes", "default", representative={"url": PAGE})
    viewer = Api(save(admin, "users", "viewer", roles=["viewer"], email="viewer@example.com"))
    for where in ("classes", "classes/default", "classes/default/history", "users", "users/viewer", "events"):
        response = viewer.call("GET", where)
        assert response.status_code == 200 and "example" not in response.text


def test_approvals(admin):
    save(admin, "profiles", "p")
    approver, viewer = Api(add_user("approver", "approver")), Api(add_user("viewer", "viewer"))
    body = {"profile": "p", "class": "default", "region": "local", "release": 156}
    assert viewer.call("POST", "approvals", body).status_code == 403
    approval = approver.call("POST", "approvals", body).json()
    assert (approval["class"], approval["release"], approval["approved_by"]) == ("default", "156.0.1", "approver")
    listing = "approvals?in_force=true&profile=p&class=default"
    assert viewer.call("GET", listing).json()["results"] == [approval]
    assert viewer.call("POST", f"approvals/{approval['id']}/revoke").status_code == 403
    assert approver.call("POST", f"approvals/{approval['id']}/revoke?reason=Done").json()["end_reason"] == "revoked"
    assert viewer.call("GET", listing).json()["results"] == []


ODD = ["\0", "\ud800", "", "x" * 9999, 10**400, -1, 0.5, True, None, [], {}, ["\0"], [None], {"\ud800": "\0"}]
ODD += [[{"class": "\ud800"}], json.loads("[" * 300 + "]" * 300)]


@pytest.mark.parametrize("key", ENTRY_KINDS)
def test_no_value_in_any_field_breaks_the_server(api, key):
    bodies = [unflatten({field: odd}) for field in ENTRY_KINDS[key].entry(name="x").flatten() for odd in ODD]
    if key == "classes":
        fields = ("url", "html", "headers", "auth", "origins", "assets", "identity", "class", "steps", "output")
        bodies += [{"representative": {"html": "x", field: odd}} for field in fields for odd in ODD]
    for body in [*({"name": "x", **required(key)} | body for body in bodies), *ODD, {"name": "x", "\ud800": 1}]:
        with transaction.atomic():
            response = api.generic("POST", f"/api/v1/{path(key)}", json.dumps(body))
            assert response.status_code in (201, 400, 413), body
            transaction.set_rollback(True)


def test_no_address_or_parameter_breaks_the_server(admin, api):
    save(admin, "identities", "i", **{"class": "default"})
    for method, where, body in [
        ("GET", "routes/%00", None),
        ("GET", "identities?class=%00", None),
        ("GET", f"approvals/{'9' * 30}", None),
        ("PATCH", "routes/default?reason=%00", {}),
        ("PATCH", "routes/default", []),
        ("PUT", "identities/i/secrets/%00", {"value": "a"}),
        ("PUT", "identities/i/secrets/k", {"value": "\ud800"}),
        ("PUT", "identities/i/secrets/k", {"value": ""}),
        ("PUT", "identities/i/session", None),
        ("DELETE", "identities/i/session?profile=%00", None),
        ("DELETE", "identities/i/session?profile=", None),
        ("POST", "approvals", {"profile": "\ud800", "class": "a", "region": "b", "release": 10**400}),
    ]:
        assert api.call(method, where, body).status_code in (400, 404), where
