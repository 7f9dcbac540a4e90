"""Single sign-on against a test OpenID Connect provider."""

import re
import socket
import subprocess
import sys
import time
from dataclasses import replace
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.db.models import F
from django.utils import timezone
from joserfc.jwk import RSAKey

from apps.configuration.policy_file import apply as policy_apply
from apps.configuration.policy_file import export as policy_export
from apps.configuration.policy_file.parser import PolicyFile
from apps.configuration.readiness import checklist
from apps.console.auth import oidc, sso_views
from apps.core.auth import tokens
from apps.core.errors import ConfirmationRequired, Conflict, Invalid
from apps.core.logs import RedactingFormatter
from apps.core.models import Event, ProviderAccount
from apps.policies import grants, oidc_settings, passwords, permissions
from apps.policies.models import ProviderGroup, WorkloadClass
from tests.apps.console.auth.test_password_sign_in import sign_in as sign_in_locally
from tests.apps.console.auth.test_password_sign_in import with_password
from tests.apps.console.support import ConsoleClient, page_text
from tests.support.entries import save_entry
from tests.support.factories.records import Api
from tests.support.servers.oidc import WARNINGS, Provider

pytestmark = pytest.mark.filterwarnings(WARNINGS)
PUBLIC_URL = "http://localhost"
CALLBACK = f"{PUBLIC_URL}/admin/sso/callback/"
DISCOVERY = "/.well-known/openid-configuration"


@pytest.fixture(scope="module")
def running():
    with Provider(CALLBACK) as provider:
        yield provider


@pytest.fixture
def provider(running, admin, settings):
    running.reset()
    running.add("id-1", preferred_username="one", email="one@example.com", groups=["ops", "lunch"])
    settings.OIDC, settings.PUBLIC_URL = oidc_settings.read_provider(running.environment), PUBLIC_URL
    save_entry("provider_groups", admin, {"name": "ops", "roles": ["operator"]})
    save_entry("provider_groups", admin, {"name": "platform", "value": "/staff/Platform team", "roles": ["admin"]})
    return running


def get_callback_url(provider, console, subject="id-1", **query):
    return provider.authorise(console.get("/admin/sso/start/", query).url, subject)


def sign_in(provider, subject="id-1", console=None, **query):
    console = console or ConsoleClient()
    return console.get(get_callback_url(provider, console, subject, **query))


def is_signed_in(console):
    return console.get("/admin/").status_code == 200


def person(subject="id-1"):
    return User.objects.get(provider_account__subject=subject)


def apply(actor, text, **options):
    return policy_apply.apply_policy(actor, PolicyFile("policy.yaml", text.encode(), {}), **options)


def test_a_person_signs_in_with_the_roles_of_their_groups(provider):
    console = ConsoleClient()
    assert f'href="{PUBLIC_URL}/admin/sso/start/?next=%2Fadmin%2F"' in console.get("/admin/", follow=True).text
    assert sign_in(provider, console=console, next="/admin/jobs/job/?q=a").url == "/admin/jobs/job/?q=a"

    user = person()
    assert is_signed_in(console)
    assert (user.username, user.email, grants.get_roles(user)) == ("one@sso", "one@example.com", (["operator"], []))
    log = Event.objects.filter(subject="one@sso").order_by("pk")
    assert [event.kind for event in log] == ["user.joined", "user.roles_followed", "user.signed_in"]
    assert log[1].data == {"changes": {"roles": {"from": [], "to": ["operator"]}}}
    stored = str([list(Event.objects.values()), list(ProviderAccount.objects.values()), dict(console.session)])
    assert len(provider.issued) == 4
    assert not [secret for secret in [*provider.issued, provider.client_secret] if secret in stored]


def test_without_a_public_address_the_provider_returns_to_the_one_in_use(provider, settings):
    settings.PUBLIC_URL = ""
    asked = ConsoleClient().get("/admin/sso/start/", headers={"Host": "localhost"}).url
    assert provider.authorise(asked, "id-1").startswith(CALLBACK)


def test_without_a_provider_there_is_only_the_password(admin):
    assert "single sign-on" not in page_text(ConsoleClient().get("/admin/login/"))
    assert [ConsoleClient().get(f"/admin/sso/{view}/").status_code for view in ("start", "callback")] == [404, 404]


@pytest.mark.parametrize("name", ["admin", "robot", "one", "ONE@elsewhere.example", "../<b>\0", "", "x" * 500])
def test_a_chosen_name_or_address_reaches_no_other_user(provider, admin, name):
    save_entry("users", admin, {"name": "admin", "email": "one@example.com"})
    save_entry("users", admin, {"name": "robot", "service": True})
    sign_in(provider)
    others = set(User.objects.all())
    provider.add("id-2", preferred_username=name, email="one@example.com", groups=["ops"])
    console = ConsoleClient()
    sign_in(provider, "id-2", console)

    assert console.get("/admin/").wsgi_request.user == person("id-2") not in others
    assert re.fullmatch(r"[a-z0-9-]{1,70}@sso", person("id-2").username)


def test_a_person_stays_who_they_are_under_a_new_name_but_not_at_a_new_issuer(provider, settings):
    sign_in(provider)
    provider.add("id-1", preferred_username="renamed", groups=["ops"])
    sign_in(provider)
    assert person().username == "one@sso"

    with Provider() as other:
        settings.OIDC = oidc_settings.read_provider(other.environment)
        other.add("id-1", preferred_username="one", groups=["ops"])
        sign_in(other)
    assert ProviderAccount.objects.filter(subject="id-1").count() == 2


def test_roles_follow_the_groups_at_each_sign_in(provider, admin):
    save_entry("provider_groups", admin, {"name": "reporters", "submits_to": ["default"]})
    for groups, roles in [
        (["/staff/Platform team", "ops"], (["admin", "operator"], [])),
        ("reporters", ([], ["default"])),
    ]:
        provider.add("id-1", groups=groups)
        sign_in(provider)
        assert grants.get_roles(person()) == roles
    assert permissions.can_submit(person(), WorkloadClass.objects.get())


@pytest.mark.parametrize(
    ("claims", "message"),
    [({"groups": ["lunch", "OPS"]}, "Your groups: OPS, lunch."), ({"groups": []}, "none."), ({}, "no “groups” claim")],
)
def test_someone_in_no_mapped_group_gets_nothing_and_loses_what_they_had(provider, admin, claims, message):
    earlier = ConsoleClient()
    sign_in(provider, console=earlier)
    save_entry("classes", admin, {"name": "default", "owner": "one@sso"})
    _, secret = tokens.issue(person(), person())

    for subject in ("id-1", "stranger"):
        provider.add(subject, **claims)
        refused = sign_in(provider, subject, console := ConsoleClient())
        assert (refused.status_code, is_signed_in(console)) == (403, False)
        assert message in page_text(refused)
    assert (User.objects.count(), grants.get_roles(person())) == (2, ([], []))
    assert (is_signed_in(earlier), tokens.authenticate(secret)) == (False, None)
    with pytest.raises(Invalid, match="in no group that has a role"):
        tokens.issue(admin, person())


OVERAGE = {"_claim_names": {"groups": "src1"}, "_claim_sources": {"src1": {"endpoint": "https://graph.example/groups"}}}


@pytest.mark.parametrize(
    ("claims", "userinfo", "message"),
    [
        (OVERAGE, {"sub": "id-1"}, "group overage"),
        ({"hasgroups": True}, {"sub": "id-1"}, "group overage"),
        ({}, {"sub": "id-1", **OVERAGE}, "group overage"),
        ({"groups": {"ops": True}}, {"sub": "id-1"}, "neither a string nor a list"),
        ({}, ("", 503), "fails with 503"),
        ({}, ("", 401), "answered 401"),
        ({}, {"error": "server_error"}, "Single sign-on did not let you in"),
        ({}, "<html>", "not OpenID Connect"),
    ],
)
def test_a_sign_in_with_unknown_groups_is_refused_and_changes_nothing(provider, caplog, claims, userinfo, message):
    sign_in(provider, console=(earlier := ConsoleClient()))
    _, secret = tokens.issue(person(), person())
    account = ProviderAccount.objects.values().get()
    provider.claims, provider.answers["/userinfo"] = {"groups": None} | claims, userinfo

    assert message in page_text(sign_in(provider, console=(console := ConsoleClient())))
    assert not is_signed_in(console) and "A sign-in" in caplog.text
    assert ProviderAccount.objects.values().get() == account
    assert grants.get_roles(person()).roles == ["operator"]
    assert is_signed_in(earlier) and tokens.authenticate(secret)


def test_group_overage_does_not_matter_when_roles_come_from_another_claim(provider, settings):
    settings.OIDC = replace(settings.OIDC, groups_claim="roles")
    provider.add("id-1")
    provider.claims = OVERAGE | {"hasgroups": True, "roles": ["ops"]}
    assert sign_in(provider).status_code == 302

    del provider.claims["roles"]
    assert "no “roles” claim" in page_text(sign_in(provider))
    assert grants.get_roles(person()).roles == []


def test_groups_are_asked_for_when_the_id_token_lacks_them(provider):
    provider.claims = {"groups": None}
    assert sign_in(provider).status_code == 302

    provider.answers["/userinfo"] = {"sub": "someone else", "groups": ["/staff/Platform team"]}
    assert sign_in(provider).status_code == 502
    provider.answers["/userinfo"] = ("", 503)
    assert sign_in(provider).status_code == 503
    assert grants.get_roles(person()).roles == ["operator"]


@pytest.mark.parametrize(
    ("name", "claims"),
    [
        ("realm_access.roles", {"realm_access": {"roles": ["ops"]}}),
        ("https://a.example/g", {"https://a.example/g": ["ops", {}, "\0"]}),
    ],
)
def test_the_groups_may_be_in_another_claim(provider, settings, name, claims):
    settings.OIDC = replace(settings.OIDC, groups_claim=name)
    provider.add("id-1", groups=["/staff/Platform team"], email="a@example.com", email_verified=False, **claims)
    sign_in(provider)
    assert (grants.get_roles(person()).roles, person().email) == (["operator"], "")


def test_a_changed_mapping_needs_no_sign_in(provider, admin):
    sign_in(provider, console=(console := ConsoleClient()))
    _, secret = tokens.issue(person(), person())

    moved = "provider_groups: [{name: ops, roles: []}, {name: lunch, roles: [approver], submits_to: [default]}]"
    assert apply(admin, moved, dry_run=True)[0].effects == ["makes one@sso approver, submitter to default"]
    assert grants.get_roles(person()).roles == ["operator"]
    apply(admin, moved)
    assert grants.get_roles(person()) == (["approver"], ["default"])
    assert is_signed_in(console) and tokens.authenticate(secret)

    assert Api(admin).call("DELETE", "provider-groups/lunch").status_code == 204
    save_entry("provider_groups", admin, {"name": "ops", "roles": ["viewer"]})
    assert grants.get_roles(person()).roles == ["viewer"]
    assert (is_signed_in(console), tokens.authenticate(secret)) == (False, None)


def test_the_mapping_and_its_people_are_exported_and_shown(provider, admin):
    sign_in(provider)
    policy = policy_export.get_policy(admin)
    assert {"name": "ops", "value": "ops", "roles": ["operator"], "submits_to": []} in policy["provider_groups"]
    assert not [change for change in apply(admin, policy_export.to_yaml(policy)) if change.fields or change.effects]
    assert "id-1" not in str(policy_export.get_policy(person()))
    shown = Api(admin).call("GET", "users/one@sso").json()
    assert (shown["subject"], shown["from_groups"]["roles"]) == ("id-1", ["operator"])

    console, ops = ConsoleClient(admin), ProviderGroup.objects.get(name="ops")
    assert "/staff/Platform team admin" in page_text(console.open(ProviderGroup))
    assert "one@sso" in page_text(console.open(ops))
    assert console.fill(ops, "edit", roles=["viewer"]).status_code == 302
    assert "Provider groups ops Roles, from those viewer" in page_text(console.open(person()))
    assert console.fill(person(), "edit", email="new@example.com").status_code == 302
    assert grants.get_roles(person()).roles == ["viewer"]


def test_a_person_can_be_named_before_their_first_sign_in(provider, admin):
    apply(admin, "users: [{name: lead, subject: id-1}]\nclasses: [{name: reports, owner: lead}]")
    with pytest.raises(Invalid, match="must first sign in"):
        tokens.issue(admin, person())
    assert "lead, has not signed in with a group" in str(checklist.to_dict(checklist.build_checklist()))
    sign_in(provider)
    assert "lead owns it" in str(checklist.to_dict(checklist.build_checklist()))
    assert (person().username, person().owned_classes.get().name) == ("lead", "reports")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "admin", "subject": "id-2"}, "stays local"),
        ({"name": "one@sso", "subject": ""}, "stays local"),
        ({"name": "one@sso", "roles": ["admin"]}, "only from `provider_groups`"),
        ({"name": "two@SSO"}, "for a person with a `subject`"),
        ({"name": "two", "subject": "id-1"}, "is the user one@sso already"),
        ({"name": "two", "subject": "id-2", "service": True}, "does not sign in"),
        ({"name": "two", "issuer": "https://id.example"}, "Give the `subject` too"),
    ],
)
def test_an_entry_cannot_blur_the_kinds_of_user(provider, admin, entry, message):
    sign_in(provider)
    with pytest.raises((Invalid, Conflict), match=message):
        save_entry("users", admin, entry)


def test_giving_a_user_to_another_subject_is_confirmed_and_ends_the_old_access(provider, admin):
    sign_in(provider, console=(console := ConsoleClient()))
    with pytest.raises(ConfirmationRequired):
        save_entry("users", admin, {"name": "one@sso", "subject": "id-2"})
    assert is_signed_in(console)
    save_entry("users", admin, {"name": "one@sso", "subject": "id-2"}, confirmed=True)
    assert (is_signed_in(console), grants.get_roles(person("id-2"))) == (False, ([], []))


def test_a_person_from_the_provider_has_no_password(provider, admin):
    sign_in(provider, console=(console := ConsoleClient()))
    with pytest.raises(Invalid, match="has no password here"):
        passwords.set_password(admin, person(), "a long and rare password")
    assert "/password/" not in console.open(person()).text
    assert console.open(person(), "password").status_code == 400
    assert "is wrong" in page_text(sign_in_locally(with_password(person()).username))


def test_a_disabled_person_stays_out_whatever_the_provider_says(provider, admin):
    sign_in(provider)
    save_entry("users", admin, {"name": "one@sso", "active": False})
    assert "one@sso is disabled" in page_text(sign_in(provider))
    assert Event.objects.get(kind="user.sign_in_refused").data == {"why": "disabled"}


def test_access_runs_out_unless_the_provider_vouches_again(provider, admin):
    sign_in(provider, console=(console := ConsoleClient()))
    console.session.save()
    assert timedelta(hours=7.9) < Session.objects.get().expire_date - timezone.now() <= timedelta(hours=8)

    account = ProviderAccount.objects.get()
    for days in (None, 365):
        assert tokens.issue(admin, person(), days=days)[0].expires_at == account.confirmed_at + timedelta(days=7)
    assert tokens.issue(admin, person(), days=1)[0].expires_at < account.confirmed_at + timedelta(days=2)
    ProviderAccount.objects.update(confirmed_at=F("confirmed_at") - timedelta(days=8))
    with pytest.raises(Invalid, match="must first sign in"):
        tokens.issue(person(), person())


def test_an_admin_from_the_provider_does_not_replace_the_local_one(provider):
    provider.add("id-1", groups=["/staff/Platform team"])
    sign_in(provider)
    for change in ({"active": False}, {"roles": []}):
        with pytest.raises(Conflict, match="last active admin who is a local person"):
            save_entry("users", person(), {"name": "admin"} | change)


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"iss": "https://other.example"}, "from another issuer"),
        ({"aud": "another-client"}, "for another audience"),
        ({"azp": "another-client"}, "for another audience"),
        ({"exp": int(time.time()) - 120}, "has expired"),
        ({"nbf": int(time.time()) + 86400}, "not valid yet"),
        ({"nonce": "another"}, "belongs to another sign-in"),
        ({"nonce": None}, "belongs to another sign-in"),
        ({"sub": ""}, "names nobody"),
        ({"sub": None}, "names nobody"),
    ],
)
def test_a_faulty_id_token_is_refused(provider, caplog, monkeypatch, claims, message):
    monkeypatch.setattr(caplog.handler, "formatter", RedactingFormatter(as_json=False))
    provider.claims = claims
    refused = sign_in(provider)
    assert message in page_text(refused) and message in caplog.text
    assert (refused.status_code, User.objects.count(), Session.objects.count()) == (502, 1, 0)
    assert not [secret for secret in provider.issued if secret in refused.text + caplog.text]


def test_an_id_token_signed_with_another_key_is_refused(provider):
    provider.signing_key = RSAKey.generate_key()
    assert "could not be verified (bad_signature)" in page_text(sign_in(provider))


def test_refused_consent_and_a_wrong_secret_are_named(provider, settings):
    assert "Consent was refused" in page_text(sign_in(provider, None))
    assert "call us" not in ConsoleClient().get(CALLBACK, {"error": "call us", "error_description": "call us"}).text
    settings.OIDC = replace(settings.OIDC, client_secret="wrong")
    assert "LOADLINE_OIDC_CLIENT_SECRET" in page_text(sign_in(provider))


def test_a_callback_works_once_and_only_in_the_browser_that_started_the_flow(provider, monkeypatch):
    console, other = ConsoleClient(), ConsoleClient()
    first_tab, second_tab, late = (get_callback_url(provider, console) for _ in range(3))
    others = get_callback_url(provider, other)
    assert "began in another browser" in page_text(other.get(first_tab))
    code = re.compile("code=[^&]+")
    assert "code has expired" in page_text(other.get(code.sub(code.search(first_tab)[0], others)))
    assert not is_signed_in(other)

    assert [console.get(url).status_code for url in (first_tab, second_tab, first_tab)] == [302, 302, 400]
    monkeypatch.setattr(sso_views, "FLOW_MAX_AGE", timedelta(0))
    assert console.get(late).status_code == 400


@pytest.mark.parametrize("target", ["https://other.example/", "//other.example", "/\\other.example", "javascript:1"])
def test_next_never_leaves_the_site(provider, target):
    assert sign_in(provider, console=(console := ConsoleClient()), next=target).url == "/admin/"
    assert "led on to another site" in console.get("/admin/").text


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        (DISCOVERY, ("", 503), "fails with 503"),
        (DISCOVERY, ("", 404), "answered 404"),
        (DISCOVERY, "<html>", "not OpenID Connect"),
        (DISCOVERY, [], "not OpenID Connect"),
        (DISCOVERY, {"issuer": "https://other.example"}, "calls itself otherwise"),
        ("/oauth2/token", ("", 500), "fails with 500"),
        ("/oauth2/token", {"access_token": "a", "token_type": "Bearer"}, "no ID token"),
        ("/oauth2/token", {"access_token": "a", "id_token": "nonsense"}, "could not be verified"),
        ("/jwks", {"keys": []}, "could not be verified"),
    ],
)
def test_a_provider_that_misbehaves_is_named(provider, path, answer, message):
    back = get_callback_url(provider, console := ConsoleClient())
    provider.answers[path] = answer
    assert message in page_text(console.get(back))


def test_no_secret_goes_to_an_address_without_tls(provider):
    provider.discovery = {"token_endpoint": "http://id.example/token"}
    assert "no https:// address for token_endpoint" in page_text(ConsoleClient().get("/admin/sso/start/"))


@pytest.mark.parametrize("listens", [False, True])
def test_the_local_admin_signs_in_while_the_provider_is_down(provider, admin, settings, monkeypatch, listens):
    monkeypatch.setattr(oidc, "TIMEOUT_S", 0.2)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        settings.OIDC = replace(settings.OIDC, issuer=f"http://127.0.0.1:{dead.getsockname()[1]}")
        refused = ConsoleClient().get("/admin/sso/start/")
        assert (refused.status_code, "does not answer" in page_text(refused)) == (503, True)
        assert sign_in_locally(with_password(admin).username).url == "/admin/"


def test_no_process_imports_the_library_as_it_starts():
    modules = "apps.configuration.entries.registry, apps.runner.worker.loop, controlplane.urls"
    script = f"import django, sys; django.setup(); import {modules}; sys.exit('authlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
