"""The forms that create, edit and delete policy entries."""

import io
import json
import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db.models.functions import Now

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.entry_forms.schema_fields import get_field_schemas
from apps.console.pages.base_admin import get_admin
from apps.core.auth import tokens
from apps.core.models import Event, Token
from apps.egress.proxy_url import parse_proxy
from apps.egress.traffic import Traffic
from apps.identities import secrets
from apps.policies.models import Profile, ProfileApproval, Route, WorkloadClass
from tests.apps.console.support import ConsoleClient, field_errors, form_values, page_text, run_job
from tests.support import entries
from tests.support.factories.recordings import change, export, navigate
from tests.support.factories.records import PAGE, add_class, add_group, add_user
from tests.support.servers.tls import make_ca

PASSWORD = "p@ss:/#%25 x-telltale"
FULL = {
    "users": {"email": "a@site.example", "roles": ["viewer", "approver"], "submits_to": ["default"]},
    "routes": {"allow": ["a.example", "b.example"], "proxy": "http://u:telltale@proxy.example:3128", "max_jobs": 2},
    "isolation_policies": {"boundary": "instance", "require_sandbox": True},
    "profiles": {"locale": "es-ES", "scale": 1.5, "geolocation": {"latitude": 0, "longitude": -3.7}},
    "classes": {
        "retry": {"errors": ["timeout", "network"], "backoff_s": 0},
        "representative": {"url": "https://site.example/é", "headers": {"Authorization": "telltale"}},
        "login": {
            "logged_out": {"selector": "#pin", "title": "Sign in"},
            "recording": export(navigate(PAGE), change("telltale", "#pin", "text/telltale")),
        },
    },
}


def save_entry(key, name="it", **fields):
    return entries.save_entry(key, User.objects.get(username="admin"), {"name": name, **fields})


def get_stored(key, name="it"):
    return ENTRY_KINDS[key].get_stored_values(next(row for row in ENTRY_KINDS[key].get_queryset() if str(row) == name))


def confirmation(page):
    return re.search('name="confirmed" value="([^"]+)"', page.text)[1]


@pytest.mark.parametrize("key", ENTRY_KINDS)
def test_every_field_of_an_entry_has_a_place_on_its_form(console, key):
    assert console.open(ENTRY_KINDS[key].model, "add").status_code == 200
    placed = {path for labels in get_admin(ENTRY_KINDS[key].model).layout.values() for path in labels}
    # A class's `route` is short for `routes`, approvals have pages of their own, and a secret is never shown.
    apart = {"classes": "route", "profiles": "approved", "subscriptions": "secret"}
    assert placed == get_field_schemas(ENTRY_KINDS[key].entry).keys() - {"name", apart.get(key)}


@pytest.mark.parametrize("key", FULL)
def test_an_untouched_form_changes_nothing_and_shows_no_credential(console, key):
    row = save_entry(key, **FULL[key])
    logged = Event.objects.count()
    pages = [console.open(row), console.open(row, "edit"), console.open(type(row)), console.open(Event)]
    assert not [page for page in pages if "telltale" in page.text]
    assert console.fill(row, "edit").status_code == 302
    assert Event.objects.count() == logged


@pytest.mark.parametrize("key", FULL)
def test_a_form_with_only_a_name_gives_the_defaults_that_it_showed(console, key):
    shown = form_values(console.open(ENTRY_KINDS[key].model, "add"))
    assert console.fill(ENTRY_KINDS[key].model, "add", name="typed").status_code == 302
    row = save_entry(key)
    assert get_stored(key, "typed") == get_stored(key) | {"name": "typed"}
    editing = form_values(console.open(row, "edit"))
    assert all(shown[name] == editing[name] for name in editing.keys() - {"shown", "csrfmiddlewaretoken"})


def test_reuse_is_a_checkbox_with_limits_and_turning_it_on_needs_confirmation(console):
    row = save_entry("isolation_policies")
    assert "only if this is on" in field_errors(console.fill(row, "edit", {"reuse.max_jobs": "5"}))["reuse"]
    assert (
        "at least 1" in field_errors(console.fill(row, "edit", {"reuse.max_jobs": "0"}, reuse="on"))["reuse.max_jobs"]
    )
    asked = console.fill(row, "edit", {"reuse.max_jobs": "5"}, reuse="on")
    assert "would reuse browser contexts" in page_text(asked)
    assert get_stored("isolation_policies")["reuse"] is None
    assert console.send(asked, confirmed=confirmation(asked)).status_code == 302
    assert console.fill(row, "edit", {"reuse.max_age_s": "60"}).status_code == 302
    assert console.fill(row, "edit").status_code == 302
    assert get_stored("isolation_policies")["reuse"] == {"max_jobs": 5, "max_age_s": 60, "max_memory_mb": 256}
    assert "Reuse contexts yes Maximum jobs 5 Maximum age (s) 60" in page_text(console.open(row))
    assert "warm, for up to 5 jobs" in page_text(console.open(type(row)))
    assert "needs the `context` boundary" in field_errors(console.fill(row, "edit", boundary="host"))["reuse"]
    assert console.fill(row, "edit", reuse=[]).status_code == 302
    assert get_stored("isolation_policies")["reuse"] is None


def test_adding_never_overwrites(console):
    assert "exists already" in field_errors(console.fill(Profile, "add", name="default", locale="de"))["name"]


def test_a_change_is_in_the_history_with_who_from_to_and_why(console):
    row = save_entry("classes")
    typed = {"queue.max_jobs": "7", "retry.errors": [], "reason": "<b>Quiet</b> week"}
    page = console.get(console.fill(row, "edit", typed).url)
    assert get_stored("classes")["retry.errors"] == []
    assert re.search("Class changed it admin .*queue max jobs 1000 → 7 .*reason <b>Quiet</b> week", page_text(page))
    assert "<b>Quiet" not in page.text


@pytest.mark.parametrize(
    ("key", "typed", "field", "message"),
    [
        ("profiles", {"timezone": "Europe/Madird"}, "timezone", "Did you mean Europe/Madrid?"),
        ("profiles", {"geolocation.latitude": "1"}, "geolocation.latitude", "Give both"),
        ("profiles", {"scale": "nan"}, "scale", "Enter a number"),
        ("classes", {"queue.max_jobs": "0"}, "queue.max_jobs", "1"),
        ("classes", {"representative": "{"}, "representative", "not JSON"),
        ("classes", {"representative": "[" * 100_000}, "representative", "not JSON"),
        ("classes", {"representative": '{"url": "https://a.example", "outptu": 1}'}, "representative", "outptu"),
        ("classes", {"reason": "x" * 501, "weight": "2"}, "reason", "at most 500"),
        ("routes", {"deny": "a.example\r\nnot a name"}, "deny", "Entry 2"),
        ("routes", {"proxy_resolves": "on"}, "proxy_resolves", "proxy"),
        ("users", {"email": "nobody"}, "email", "e-mail address"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_is_shown_beside_its_field(console, key, typed, field, message):
    row = save_entry(key)
    before = get_stored(key)
    page = console.fill(row, "edit", typed)
    assert page.status_code == 400
    assert message in field_errors(page)[field]
    assert form_values(page).items() >= {name: value for name, value in typed.items() if value != "on"}.items()
    assert get_stored(key) == before


def test_a_routes_authorities_are_pasted_and_listed_and_a_private_key_is_not_shown_again(console):
    ca, route = make_ca("<b>Corp</b>"), save_entry("routes")
    refused = console.fill(route, "edit", {"trusted_cas": ca.pem + ca.key_pem})
    assert "private key" in field_errors(refused)["trusted_cas"]
    assert ca.key_pem.splitlines()[1] not in refused.text
    page = console.get(console.fill(route, "edit", {"trusted_cas": ca.pem.replace("\n", "\r\n")}).url)
    assert get_stored("routes")["trusted_cas"] == ca.pem
    assert "Corp" in page_text(page) and "<b>Corp" not in page.text


def test_a_stale_form_keeps_what_someone_else_changed(console):
    page = console.open(save_entry("classes"), "edit")
    save_entry("classes", weight=5, isolation="instance")
    refused = console.send(page, attempts="0")
    assert console.send(refused, attempts="2").status_code == 302
    assert [get_stored("classes")[field] for field in ("weight", "isolation", "attempts")] == [5, "instance", 2]


def test_a_stale_form_asks_before_it_replaces_the_same_field(console):
    page = console.open(save_entry("users", roles=["admin"]), "edit")
    save_entry("users", roles=["operator"])
    asked = console.send(page, roles=["admin", "viewer"])
    assert "changed this to operator" in field_errors(asked)["roles"]
    assert get_stored("users")["roles"] == ["operator"]
    assert console.send(asked, roles=["viewer"]).status_code == 302
    assert get_stored("users")["roles"] == ["viewer"]


def test_a_stale_form_does_not_bring_back_what_was_deleted(console, admin):
    page = console.open(row := save_entry("routes"), "edit")
    ENTRY_KINDS["routes"].delete(admin, row)
    assert console.send(page, max_jobs="1").status_code == 404


def test_lowering_a_boundary_needs_a_confirmation_of_that_very_change(console):
    asked = console.fill(save_entry("classes", isolation="host"), "edit", isolation="instance")
    assert asked.status_code == 409
    assert "isolation" in field_errors(asked)
    assert console.send(asked).status_code == 409
    assert console.send(asked, isolation="context", confirmed=confirmation(asked)).status_code == 409
    assert get_stored("classes")["isolation"] == "host"
    assert console.send(asked, confirmed=confirmation(asked)).status_code == 302
    assert get_stored("classes")["isolation"] == "instance"


def test_an_owner_changes_the_class_but_not_its_boundary(admin):
    owner = add_user("owner")
    row = add_class("it", owner="owner", isolation="instance")
    assert ConsoleClient(owner).fill(row, "edit", weight="3", isolation="context", routes_0="other").status_code == 302
    assert [get_stored("classes")[field] for field in ("weight", "isolation", "routes")] == [3, "instance", ["default"]]


def test_the_first_route_of_a_class_is_the_one_chosen(console):
    save_entry("regions", "eu")
    save_entry("routes", "paris", region="eu")
    row = save_entry("classes")
    console.fill(row, "edit", routes_0="paris", routes_1=["default", "paris"])
    assert get_stored("classes")["routes"] == ["paris", "default"]
    assert console.fill(row, "edit", weight="2").status_code == 302
    assert get_stored("classes")["routes"] == ["paris", "default"]


def test_private_fields_are_only_for_those_who_may_change_them(console):
    owner = add_user("owner")
    row = save_entry("classes", owner="owner", representative={"url": "https://site.example/private-page"})
    user = save_entry("users", email="private@site.example")
    viewer = ConsoleClient(add_user("approver", "approver"))
    assert "private-page" in ConsoleClient(owner).open(row).text
    assert "private@" in console.open(user).text
    for target in (row, user, WorkloadClass, User, Event):
        assert not re.search("private[-@]", viewer.open(target).text)


def test_what_is_in_use_is_not_deleted(console):
    route = save_entry("routes")
    save_entry("classes", route="it")
    page = console.fill(route, "delete")
    assert page.status_code == 409
    assert "still used by" in page_text(page)


def test_a_proxys_password_is_typed_as_it_is_and_kept_through_other_changes(console):
    typed = {"proxy": "socks5://proxy.example:1080", "proxy_user": "crawler", "proxy_password": PASSWORD}
    console.fill(Route, "add", typed, name="it")
    row = Route.objects.get(name="it")
    console.fill(row, "edit", max_jobs="3")
    assert parse_proxy(get_stored("routes")["proxy"]).password == PASSWORD
    console.fill(row, "edit", proxy_user="crawler", proxy_password="another")
    assert get_stored("routes")["proxy"] == "socks5://crawler:another@proxy.example:1080"
    console.fill(row, "edit", proxy="")
    assert get_stored("routes")["proxy"] is None


@pytest.mark.parametrize(
    "typed",
    [
        {"proxy": "http://proxy.example:3128", "proxy_user": "crawler", "proxy_password": PASSWORD},
        {"proxy": "http://crawler:telltale@proxy.example:3128"},
        {"proxy": "proxy.example:3128:crawler:telltale"},
        {"proxy": "", "proxy_user": "crawler", "proxy_password": PASSWORD},
    ],
)
def test_a_refused_form_neither_shows_the_proxys_password_nor_saves_without_it(console, typed):
    refused = console.fill(save_entry("routes"), "edit", typed, max_jobs="0")
    assert refused.status_code == 400
    assert "telltale" not in refused.text
    assert console.send(refused, max_jobs="1").status_code == 400


def test_credentials_without_a_proxy_are_refused(console):
    assert "proxy" in field_errors(
        console.fill(save_entry("routes"), "edit", proxy_user="crawler", proxy_password=PASSWORD)
    )


def test_a_routes_page_has_its_outcomes_and_connect_times(console, host):
    run_job(add_group(host), outcome={"traffic": Traffic(connected=4, failed=1, denied=2, connect_ms=50)})
    assert "hour 1 1 — 4 1 2 12.5 ms" in page_text(console.open(Route.objects.get()))
    assert "1 of 1 succeeded 12.5 ms" in page_text(console.open(Route))


def test_a_busy_routes_figures_are_of_its_latest_attempts_and_say_so(console, host, monkeypatch):
    monkeypatch.setattr("apps.console.pages.policy.route_admin._MAX_ATTEMPTS", 2)
    group = add_group(host)
    for minutes in (30, 20, 10, 5):
        run_job(group).attempts.update(started_at=Now() - timedelta(minutes=minutes))
    assert "day only the last 20 min 2 2" in page_text(console.open(Route.objects.get()))
    assert "2 of 2 succeeded only the last 20 min" in page_text(console.open(Route))


def test_a_profile_is_approved_warned_about_and_revoked(console):
    profile = save_entry("profiles")
    console.send(console.open(ProfileApproval, "add", profile="it"), workload_class="default", region="local")
    assert "ends this profile's approvals" in page_text(console.open(profile, "edit"))
    console.fill(profile.approvals.get(), "revoke", reason="Wrong locale")
    assert profile.approvals.get().end_reason == "revoked"
    assert "Wrong locale" in page_text(console.open(profile))


def test_an_import_names_dropped_cookies_and_shows_no_value(console):
    identity = save_entry("identities", **{"class": "default"})
    cookie = {"value": "telltale", "domain": "site.example", "path": "/"}
    session = json.dumps([cookie | {"name": "kept"}, cookie | {"name": "<i>old", "expirationDate": 1000}])
    done = console.fill(identity, "import", file=io.BytesIO(session.encode()))
    assert "Cookies kept: 1" in page_text(done)
    assert "<i>old" in page_text(done)
    assert "telltale" not in done.text + console.open(identity).text
    assert "default local Saved" in page_text(console.open(identity))

    assert "UTF-8" in page_text(console.fill(identity, "import", file=io.BytesIO(b"\xff\xfe")))
    console.send(console.open(identity, "forget", identity.sessions.get().pk))
    assert "default local Saved" not in page_text(console.open(identity))


def test_a_secret_goes_in_and_never_comes_out(console):
    identity = save_entry("identities", **{"class": "default"})
    refused = console.fill(identity, "set_secret", key="no good", value=" telltale ")
    assert field_errors(refused).keys() == {"key"}
    saved = console.get(console.fill(identity, "set_secret", key="clé", value=" telltale ").url)
    assert secrets.get_values(identity.pk) == {"clé": " telltale "}
    assert "telltale" not in refused.text + saved.text
    console.send(console.open(identity, "delete_secret", "clé"))
    assert secrets.get_values(identity.pk) == {}


def test_a_token_is_shown_once_and_works_until_it_is_revoked(console, admin):
    viewer = add_user("viewer", "viewer")
    own = ConsoleClient(viewer)
    tokens.issue(admin, admin, label="the admin's own")
    assert "expires" in field_errors(own.fill(Token, "add", expires="-1"))
    created = own.fill(Token, "add", user="admin", label="nightly")
    assert "no-store" in created["Cache-Control"]
    secret = re.search(r"ll_[\w-]{40,}", created.text)[0]
    token = tokens.authenticate(secret)
    assert token.user == viewer
    assert secret not in own.open(token).text + own.open(Token).text
    assert "the admin's own" not in page_text(own.open(Token))
    assert "nightly" in page_text(console.open(Token))
    own.fill(token, "revoke")
    assert tokens.authenticate(secret) is None
