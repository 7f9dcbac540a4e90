"""Signing in and out through an OpenID provider."""

import pytest
from playwright.sync_api import expect

from tests.e2e.console.support import PASSWORD, PHONE, expect_connection, faults_of, follow, press
from tests.support.servers.oidc import WARNINGS, Provider
from tests.support.system import System

pytestmark = pytest.mark.filterwarnings(WARNINGS)


@pytest.fixture(scope="module")
def provider():
    with Provider() as running:
        yield running


@pytest.fixture(scope="module")
def system(provider):
    with System(env=provider.environment) as running:
        yield running
        assert "Internal Server Error" not in running.output
        assert not [secret for secret in provider.issued if secret in running.output]


@pytest.mark.acceptance
def test_in_by_the_provider_out_when_disabled_and_the_local_admin_without_it(system, provider, visits):
    def sign_in(subject, button="Authorize"):
        page.goto("/admin/jobs/job/")
        follow(page, "Sign in with single sign-on")
        page.get_by_placeholder("sub").fill(subject)
        press(page, button)

    def expect_refusal(text):
        expect(page.get_by_role("alert")).to_contain_text(text)
        assert faults_of(page) == []

    system.cli("apply", "-", input="provider_groups: [{name: ops, roles: [operator]}]")
    provider.add("id-1", preferred_username="one", groups=["ops"])
    provider.add("id-2", groups=["lunch"])
    page = visits.stranger(PHONE)
    # The provider's form has its styles from a public site.
    page.route(lambda url: not url.startswith((system.url, provider.issuer)), lambda route: route.abort())
    page.goto("/")
    assert faults_of(page) == []

    sign_in("id-1", "Deny")
    expect_refusal("Consent was refused")
    sign_in("id-2")
    expect_refusal("none of your groups has a role")
    sign_in("id-1")
    expect_connection(page, "Live")
    assert page.url == f"{system.url}/admin/jobs/job/"
    theirs = system.client(system.token("one@sso"))
    assert theirs.get("jobs").status_code == 200

    system.api.patch("users/one@sso", json={"active": False}).raise_for_status()
    expect(page.get_by_label("Password")).to_be_visible()  # the page has left by itself
    system.api.patch("users/one@sso?confirm=true", json={"active": True}).raise_for_status()
    assert theirs.get("jobs").status_code == 401

    provider.stop()
    page.goto("/admin/jobs/job/")
    follow(page, "Sign in with single sign-on")
    expect_refusal("does not answer")
    system.cli("changepassword", "admin", input=PASSWORD)
    follow(page, "Back to signing in")
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill(PASSWORD)
    press(page, "Sign in")
    expect_connection(page, "Live")
