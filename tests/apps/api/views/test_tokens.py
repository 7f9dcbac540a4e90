"""Tests of API tokens' lifetimes and revocation, through the command, the API and the console."""

import json
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from apps.core.auth import tokens
from apps.core.errors import ConfirmationRequired, Invalid, NotFound
from apps.core.models import Token
from tests.apps.console.support import ConsoleClient, page_text
from tests.support.commands import command
from tests.support.entries import save_entry
from tests.support.factories.records import Api, add_user


@pytest.fixture
def app(admin):
    return save_entry("users", admin, {"name": "app", "service": True, "submits_to": ["default"]})


def newest_lifetime():
    """Return the newest token's lifetime in days, or None if it is permanent."""
    expires_at = Token.objects.latest("pk").expires_at
    return expires_at and round((expires_at - timezone.now()) / timedelta(days=1))


def permanent_client(user):
    return Client(headers={"Authorization": f"Bearer {tokens.issue(user, user, permanent=True)[1]}"})


@pytest.mark.parametrize(
    ("user", "days", "permanent", "lifetime"),
    [("admin", None, False, 30), ("admin", 90, False, 90), ("admin", None, True, None), ("app", None, False, None)],
)
def test_the_command_the_api_and_the_console_give_the_same_lifetime(admin, app, user, days, permanent, lifetime):
    command("token", user, *["--expires", days] * bool(days), *["--permanent"] * permanent)
    assert newest_lifetime() == lifetime

    body = {"user": user, "expires_days": days, "permanent": permanent}
    assert permanent_client(admin).post("/api/v1/tokens", body, "application/json").json()["warning"] is None
    assert newest_lifetime() == lifetime

    page = ConsoleClient(admin).fill(Token, "add", user=user, expires=days or "", permanent=permanent)
    assert ("It expires on" if lifetime else "It never expires") in page_text(page)
    assert newest_lifetime() == lifetime


def test_a_token_that_expires_cannot_make_a_permanent_one_and_says_so(admin, app):
    api = Api(admin)
    refused = api.call("POST", "tokens", {"user": "app", "permanent": True})
    assert (refused.status_code, "cannot make a permanent one" in refused.text) == (400, True)
    assert "`loadline token app` makes a permanent one" in api.call("POST", "tokens", {"user": "app"}).json()["warning"]
    assert newest_lifetime() == 30


def test_a_token_is_not_both_permanent_and_expiring(admin):
    with pytest.raises(Invalid, match="one or the other"):
        tokens.issue(admin, admin, days=1, permanent=True)


def test_one_command_revokes_the_permanent_tokens_of_people_and_no_others(admin, app):
    viewer = add_user("viewer", "viewer")
    personal = [tokens.issue(admin, user, permanent=True)[0] for user in (admin, viewer)]
    others = {tokens.issue(admin, user)[0] for user in (admin, app)}

    listed = json.loads(command("tokens", "list", "--permanent", "--json"))["results"]
    assert [token["id"] for token in listed] == [token.pk for token in personal]
    assert "1 active token." in command("tokens", "list", "--as", "viewer")
    with pytest.raises(ConfirmationRequired):
        command("tokens", "revoke", "--permanent")
    assert "Revoked 2 tokens." in command("tokens", "revoke", "--permanent", "--yes")
    assert set(tokens.get_active()) == others


def test_tokens_are_revoked_by_id_only_by_their_user_or_an_admin(admin):
    viewer = add_user("viewer", "viewer")
    own, other = tokens.issue(admin, viewer)[0], tokens.issue(admin, admin)[0]
    with pytest.raises(NotFound):
        command("tokens", "revoke", own.pk, other.pk, "--as", "viewer")
    with pytest.raises(Invalid, match="Give either"):
        command("tokens", "revoke", "--yes")
    assert tokens.get_active().count() == 2

    command("tokens", "revoke", own.pk, "--as", "viewer")
    assert list(tokens.get_active()) == [other]


def test_the_api_and_the_console_filter_permanent_tokens(admin, app):
    tokens.issue(admin, app, label="for ever")
    tokens.issue(admin, app, days=1, label="for a day")
    listed = Api(admin).call("GET", "tokens?permanent=true&user=app").json()["results"]
    assert [token["label"] for token in listed] == ["for ever"]
    page = page_text(ConsoleClient(admin).get("/admin/core/token/?lifetime=permanent"))
    assert "for ever" in page and "for a day" not in page
