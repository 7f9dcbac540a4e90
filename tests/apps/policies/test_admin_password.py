"""Tests of how the first admin gets a password, and how a generated one expires."""

import os
import pty
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest
from django.contrib import auth
from django.contrib.auth.models import User
from django.db import connection
from django.db.models.functions import Now
from django.test import RequestFactory
from django.utils import timezone

from apps.configuration.bootstrap import bootstrap
from apps.core.errors import Invalid
from apps.core.models import TemporaryPassword
from apps.policies import admin_password, passwords
from controlplane.config.data_folder import DataFolder
from controlplane.launcher.credentials import BannerCredentials, is_unlogged_terminal
from tests.apps.console.auth import test_password_sign_in
from tests.apps.console.support import ConsoleClient, page_text

CHOSEN = "a long and rare password"


def sign_in(password):
    """Return a console that is signed in as `admin`, or None if the password is refused."""
    console = ConsoleClient()
    response = test_password_sign_in.sign_in("admin", password, console)
    return console if response.status_code == 302 else None


def test_a_new_system_has_no_password_and_the_sign_in_page_says_what_to_do(admin):
    assert not admin.has_usable_password()
    page = page_text(ConsoleClient().get("/admin/login/"))
    assert "loadline changepassword admin" in page and "LOADLINE_ADMIN_PASSWORD" in page
    passwords.set_password(admin, admin, CHOSEN)
    assert "No admin has a password" not in page_text(ConsoleClient().get("/admin/login/"))


@pytest.mark.parametrize("was_generated", [False, True])
def test_the_variable_sets_the_password_at_any_start_until_one_is_chosen(admin, monkeypatch, was_generated):
    if was_generated:
        admin_password.generate(admin)
    for value in (CHOSEN, "another value at a later start"):
        monkeypatch.setenv("LOADLINE_ADMIN_PASSWORD", value)
        bootstrap()
        assert sign_in(CHOSEN)
    assert not TemporaryPassword.objects.exists()


def test_a_generated_password_and_its_sessions_end_when_it_expires(admin):
    password = admin_password.generate(admin)
    assert timedelta(days=29) < TemporaryPassword.objects.get().expires_at - timezone.now() <= timedelta(days=30)
    console = sign_in(password)
    assert console.get("/admin/").status_code == 200

    TemporaryPassword.objects.update(expires_at=Now())
    assert not auth.authenticate(RequestFactory().post("/"), username="admin", password=password)
    assert "No admin has a password" in page_text(console.get("/admin/", follow=True))


def test_a_chosen_password_does_not_expire_and_cannot_be_the_generated_one(admin):
    with pytest.raises(Invalid, match="generated password"):
        passwords.set_password(admin, admin, admin_password.generate(admin))
    assert TemporaryPassword.objects.exists()
    passwords.set_password(admin, admin, CHOSEN)
    assert not TemporaryPassword.objects.exists()


def test_up_replaces_an_expired_password_and_removes_its_file_once_one_is_chosen(admin, tmp_path):
    credentials, file = BannerCredentials(DataFolder(tmp_path)), tmp_path / "admin-password"
    credentials.ensure_password()
    first = file.read_text().strip()
    credentials.ensure_password()
    assert sign_in(first)

    TemporaryPassword.objects.update(expires_at=Now())
    credentials.ensure_password()
    assert sign_in(file.read_text().strip()) and not sign_in(first)

    passwords.set_password(admin, admin, CHOSEN)
    credentials.ensure_password()
    assert list(credentials.sign_in_rows()) == ["User"]
    assert sign_in(CHOSEN) and not file.exists()


def test_the_terminal_of_a_containers_first_process_counts_as_a_log(tmp_path):
    reader, terminal = pty.openpty()
    try:
        assert is_unlogged_terminal(terminal, container_log=tmp_path / "absent")
        assert not is_unlogged_terminal(terminal, container_log=Path(os.ttyname(terminal)))
    finally:
        os.close(reader)
        os.close(terminal)


@pytest.mark.parametrize(("origin", "expires"), [("generated", True), ("changed", False), ("variable", False)])
def test_the_upgrade_keeps_the_first_password_and_lets_it_expire_unless_it_was_chosen(
    admin, monkeypatch, origin, expires
):
    admin.set_password(CHOSEN)
    admin.save()
    if origin == "changed":
        passwords.set_password(admin, admin, CHOSEN)
    if origin == "variable":
        monkeypatch.setenv("LOADLINE_ADMIN_PASSWORD", CHOSEN)

    with connection.cursor() as cursor:
        cursor.execute(import_module("apps.core.migrations.0002_expire_access").MARK_FIRST_PASSWORD)
    bootstrap()
    assert User.objects.get().password == admin.password
    assert TemporaryPassword.objects.exists() == expires
