"""Which encryption keys a machine may join a fleet with."""

import pytest
from django.core.management import call_command

from apps.configuration import key_rotation
from apps.core.errors import Conflict
from apps.core.models import Installation, Keyring
from apps.fleet import encryption_keys, hosts
from apps.fleet.models import Host
from tests.support.factories.records import add_host


@pytest.fixture
def start(admin, settings):
    """A fleet on the key `old`. `start(holder, keys)` starts one of its parts again, and leaves those keys set."""

    def start(holder, setting):
        settings.ENCRYPTION_KEYS = setting.split
        encryption_keys.register(holder)

    settings.ONE_MACHINE = False
    settings.ENCRYPTION_KEYS = "old".split
    encryption_keys.adopt(admin)
    key_rotation.reencrypt_all(admin)
    for name in ("a", "b"):
        add_host(name)
    for holder in (encryption_keys.WEB_HOLDER, "a", "b"):
        start(holder, "old")
    return start


def test_the_rolling_rotation(start, admin):
    for setting in ("old new", "new old"):
        for holder in ("a", encryption_keys.WEB_HOLDER, "b"):
            start(holder, setting)
    with pytest.raises(Conflict, match="lacks an encryption key"):
        start("a", "new")
    start("a", "new old")
    assert key_rotation.reencrypt_all(admin).outdated_hosts == []
    for holder in (encryption_keys.WEB_HOLDER, "a", "b"):
        start(holder, "new")
    with pytest.raises(Conflict, match="lacks an encryption key"):
        start("c", "old")


def test_no_process_encrypts_with_a_key_that_a_running_one_lacks(start, admin):
    start("a", "old new")
    with pytest.raises(Conflict, match=r"others lack: b, loadline web\."):
        start("a", "new old")
    with pytest.raises(Conflict, match=r"others lack: b, loadline web\."):
        start(encryption_keys.WEB_HOLDER, "new old")
    with pytest.raises(Conflict, match=r"others lack: b\."):
        key_rotation.reencrypt_all(admin)
    start("b", "old")


def test_a_stopped_fleet_rotates_in_one_step(start, admin, settings):
    for host in Host.objects.all():
        hosts.mark_stopped(host)
    settings.ENCRYPTION_KEYS = "new old".split
    key_rotation.reencrypt_all(admin)
    start(encryption_keys.WEB_HOLDER, "new")
    start("a", "new")
    assert len(Installation.objects.get().keys_in_use) == 1


def test_a_key_stays_in_use_while_a_host_encrypts_with_it(start, monkeypatch):
    for holder, setting in (
        (encryption_keys.WEB_HOLDER, "old new"),
        ("a", "old new"),
        ("b", "old new"),
        ("a", "new old"),
    ):
        start(holder, setting)
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "new,old")
    with pytest.raises(Conflict, match=r"still encrypt with an older key: b\."):
        call_command("rotate-key")
    with pytest.raises(Conflict, match="lacks an encryption key"):
        start("a", "new")


def test_adopting_is_the_way_out_of_lost_keys(start, settings, capsys):
    settings.SECRET_KEY = "another"
    with pytest.raises(Conflict, match="secret key is not the fleet's"):
        start("a", "fresh")
    call_command("adopt", "keys")
    assert "a key that was in use is not among them" in capsys.readouterr().out
    start("a", "fresh")


def test_no_key_is_stored(start, settings):
    stored = str([*Installation.objects.values_list(), *Keyring.objects.values_list()])
    assert "old" not in stored
    assert settings.SECRET_KEY not in stored
