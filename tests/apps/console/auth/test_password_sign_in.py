"""Signing in with a password, the lockout, and changing a password."""

from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from django.core.management import call_command
from django.db.models import F

from tests.apps.console.support import ConsoleClient, field_errors, form_values, page_text
from tests.support.factories.records import add_user

PASSWORD = "a long and rare password"


def with_password(user):
    user.set_password(PASSWORD)
    user.save()
    return user


@pytest.fixture
def viewer(admin):
    return with_password(add_user("viewer", "viewer"))


def sign_in(name, password=PASSWORD, console=None):
    console = console or ConsoleClient()
    return console.send(console.get("/admin/login/"), username=name, password=password)


def test_the_root_leads_to_signing_in(admin):
    assert ConsoleClient().get("/", follow=True).request["PATH_INFO"] == "/admin/login/"


def test_a_role_is_enough_to_sign_in_and_out(viewer):
    console = ConsoleClient()
    assert not viewer.is_staff
    assert sign_in("viewer", console=console).url == "/admin/"
    console.post("/admin/logout/", form_values(console.get("/admin/")))
    assert console.get("/admin/").status_code == 302


def test_a_user_without_a_role_is_told_so(admin):
    with_password(add_user("newcomer"))
    assert "has no role yet" in page_text(sign_in("newcomer"))
    assert "has no role yet" not in page_text(sign_in("newcomer", "a guess"))


def test_five_wrong_passwords_lock_a_user_out_for_a_while(viewer):
    with_password(add_user("neighbour", "viewer"))
    assert [sign_in("viewer", "a guess").status_code for _ in range(5)] == [200, 200, 200, 200, 429]

    locked = sign_in("viewer")
    assert locked.status_code == 429
    assert "After 5 wrong passwords" in page_text(locked)
    assert "15 minutes" in page_text(locked)
    assert sign_in("neighbour").status_code == 302
    assert "a guess" not in str(list(AccessAttempt.objects.values()))

    AccessAttempt.objects.update(attempt_time=F("attempt_time") - timedelta(minutes=16))
    assert sign_in("viewer").status_code == 302


def test_the_command_that_the_lock_out_page_names_ends_the_wait(viewer):
    assert "axes_reset_username" in page_text([sign_in("viewer", "a guess") for _ in range(5)][-1])
    call_command("axes_reset_username", "viewer")
    assert sign_in("viewer").status_code == 302


def test_changing_ones_password_needs_the_old_one_and_ends_other_sessions(viewer):
    here, elsewhere = ConsoleClient(viewer), ConsoleClient(viewer)
    new = {"password": PASSWORD * 2, "again": PASSWORD * 2}
    assert field_errors(here.fill(viewer, "password", new, current="a guess")).keys() == {"current"}
    assert field_errors(here.fill(viewer, "password", new, current=PASSWORD, again="other")).keys() == {"again"}
    assert (
        "too short"
        in field_errors(here.fill(viewer, "password", current=PASSWORD, password="x", again="x"))["password"]
    )

    assert here.fill(viewer, "password", new, current=PASSWORD).status_code == 302
    assert (here.get("/admin/").status_code, elsewhere.get("/admin/").status_code) == (200, 302)
    assert sign_in("viewer", PASSWORD * 2).status_code == 302


def test_guesses_at_the_current_password_count_against_the_limit(viewer):
    console = ConsoleClient(viewer)
    for _ in range(5):
        console.fill(viewer, "password", current="a guess", password=PASSWORD * 2, again=PASSWORD * 2)
    assert sign_in("viewer").status_code == 429


@pytest.mark.parametrize(
    "path", ["nowhere/", "auth/group/", "jobs/job/x/", "fleet/host/x/", "fleet/host/%00/", f"fleet/host/{10**30}/"]
)
def test_an_unknown_address_is_a_page_that_says_so(console, path):
    response = console.get(f"/admin/{path}")
    assert response.status_code == 404
    assert "Not found" in page_text(response)
    assert ConsoleClient().get(f"/admin/{path}").status_code == 302
