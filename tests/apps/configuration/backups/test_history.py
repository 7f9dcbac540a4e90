"""Tests of which backups count as a success."""

import contextlib
import io
import json
import os
import re
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import transaction

from apps.configuration.backups import history
from apps.configuration.readiness.system_checks import check_latest_backup
from apps.core.db import clock
from apps.core.errors import Conflict, Forbidden, Invalid
from apps.core.events import event_log
from apps.core.models import Event
from controlplane.management.commands import backup
from tests.apps.configuration.backups.support import open_backup
from tests.support.factories.records import Api, add_user

VARIABLE = "LOADLINE_BACKUP_PASSPHRASE"


@pytest.fixture(autouse=True)
def _keys_in_the_data_folder(move_to, admin, settings, monkeypatch):
    for name in ("LOADLINE_SECRET_KEY", "LOADLINE_ENCRYPTION_KEYS", "LOADLINE_DATABASE_URL", VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LOADLINE_DATA", str(settings.DATA.path))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    settings.ENCRYPTION_KEYS = settings.DATA.encryption_keys
    settings.DATA.create(with_key=False)
    (settings.DATA.path / "postgres").mkdir()

    def database_of(folder):
        assert VARIABLE not in os.environ, "PostgreSQL would inherit it"
        return contextlib.nullcontext()

    monkeypatch.setattr(backup, "ensure_database", database_of)


@pytest.fixture
def back_up(tmp_path):
    def run():
        out, status = io.StringIO(), 0
        try:
            call_command(backup.Command(), str(tmp_path / "b"), "--json", "--overwrite", stdout=out)
        except SystemExit as stop:
            status = stop.code
        return status, json.loads(out.getvalue())

    return run


def printed_code():
    call_command("confirm-keys", stdout=(out := io.StringIO()))
    return re.search(r"loadline confirm-keys (\w+)", out.getvalue())[1]


def confirm():
    call_command("confirm-keys", printed_code())


def log_as_version_0_1_0():
    with transaction.atomic():
        event_log.record("system.backed_up", "loadline", as_of=clock.now() - timedelta(hours=1), rows=1)


def test_a_backup_is_written_but_counts_only_once_its_keys_are_confirmed(back_up, admin, tmp_path):
    assert check_latest_backup().message == "No backup has been made."
    status, outcome = back_up()
    assert (status, outcome["success"], outcome["error"]["code"]) == (3, False, "keys_unconfirmed")
    assert f"confirm-keys {printed_code()}" in outcome["error"]["message"]
    assert open_backup((tmp_path / "b").read_bytes()).verify()
    assert "\nloadline_backup_age_seconds " not in Api(admin).get("/metrics").text
    assert check_latest_backup().status == "to_do"
    assert not Event.objects.filter(kind="system.backed_up").exists()

    confirm()
    assert Event.objects.get(kind="system.keys_confirmed").actor == "admin"
    assert "\nloadline_backup_age_seconds " in Api(admin).get("/metrics").text
    assert check_latest_backup().status == "done"
    status, outcome = back_up()
    assert (status, outcome["success"], "error" in outcome) == (0, True, False)


def test_a_rotation_needs_a_new_confirmation(back_up):
    old_code = printed_code()
    confirm()
    back_up()
    call_command("rotate-key")
    assert back_up()[0] == 3
    assert [logged.keys_confirmed for logged in history.get_recent_backups()] == [False, True]
    assert history.get_latest_age_s() > history.get_recent_backups()[0].age_s + 0.01
    assert check_latest_backup().status == "to_do"
    with pytest.raises(Conflict, match="not the one for the current keys"):
        call_command("confirm-keys", old_code)
    confirm()
    assert [made.keys_confirmed for made in history.get_recent_backups()] == [True, True]


def test_only_an_admin_confirms():
    with pytest.raises(Forbidden):
        history.confirm(add_user("olga", "operator"), printed_code())


def test_a_backup_with_a_passphrase_counts_but_does_not_vouch_for_the_next(back_up, monkeypatch):
    monkeypatch.setenv(VARIABLE, "a long enough passphrase")
    assert (back_up()[0], check_latest_backup().status) == (0, "done")
    assert history.get_latest_age_s() is not None
    assert (back_up()[0], check_latest_backup().status) == (3, "to_do")


@pytest.mark.parametrize("first_has_passphrase", [True, False])
def test_an_unconfirmed_backup_does_not_replace_a_restorable_one(back_up, monkeypatch, tmp_path, first_has_passphrase):
    if first_has_passphrase:
        monkeypatch.setenv(VARIABLE, "a long enough passphrase")
    else:
        confirm()
    assert back_up()[0] == 0
    restorable = (tmp_path / "b").read_bytes()
    call_command("rotate-key")
    status, outcome = back_up()
    assert (tmp_path / "b").read_bytes() == restorable
    assert (status, outcome["file"]) == (3, str(tmp_path / "b.unconfirmed"))
    assert open_backup((tmp_path / "b.unconfirmed").read_bytes()).verify()
    confirm()
    assert back_up()[1]["file"] == str(tmp_path / "b")
    assert (tmp_path / "b").read_bytes() != restorable


def test_an_unconfirmed_backup_replaces_another_or_a_file_that_is_no_backup(back_up, tmp_path):
    (tmp_path / "b").touch()
    assert [back_up()[1]["file"] for _ in range(2)] == [str(tmp_path / "b")] * 2


@pytest.mark.parametrize(("passphrase", "complaint"), [("", "set but blank"), (" \n", "blank"), ("short", "too short")])
def test_a_bad_passphrase_writes_nothing(back_up, monkeypatch, tmp_path, passphrase, complaint):
    monkeypatch.setenv(VARIABLE, passphrase)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(Invalid, match=complaint):
        back_up()
    assert set(tmp_path.rglob("*")) == before


def test_keys_from_the_environment_count_and_readiness_still_asks_for_a_copy(back_up, monkeypatch, settings):
    monkeypatch.setenv("LOADLINE_SECRET_KEY", settings.SECRET_KEY)
    assert (back_up()[0], check_latest_backup().status) == (0, "to_do")
    assert history.get_latest_age_s() is not None
    confirm()
    assert check_latest_backup().status == "done"
    call_command("rotate-key")  # its new key is only in the data folder
    assert back_up()[0] == 3


def test_a_backup_by_version_0_1_0_counts_once_the_keys_are_confirmed():
    log_as_version_0_1_0()
    assert history.get_latest_age_s() is None
    confirm()
    assert history.get_latest_age_s() == pytest.approx(3600, abs=600)


def test_a_backup_by_version_0_1_0_with_earlier_keys_does_not_count():
    log_as_version_0_1_0()
    call_command("rotate-key")
    confirm()
    assert history.get_latest_age_s() is None
