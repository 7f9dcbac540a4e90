"""Tests of identities' sessions and secrets, and of re-encrypting them."""

import io
import json
import threading
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection, transaction

from apps.configuration import key_rotation
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.core import encryption
from apps.core.errors import Conflict, Forbidden, Invalid, NotFound
from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event
from apps.egress.traffic import Traffic
from apps.identities import credentials, secrets, sessions
from apps.identities.models import Secret, StoredSession
from apps.jobs.scheduling import claims
from apps.policies.models import Route
from controlplane.config.data_folder import DataFolder
from tests.apps.configuration.support import save
from tests.support.factories.records import Api, add_group, add_user, create_system, finish, submit
from tests.support.racing import race
from tests.support.waiting import until

COOKIES = b"shop.example\tFALSE\t/\tTRUE\t0\tsid\thunter2\nshop.example\tFALSE\t/\tTRUE\t1\tstale\thunter2\n"


def add_identity(admin):
    return save(admin, "identities", "shop", **{"class": "default"})


@pytest.fixture
def identity(admin):
    return add_identity(admin)


@pytest.fixture
def keys_file():
    yield (path := DataFolder.current().keys_file)
    path.unlink(missing_ok=True)


def binding():
    return sessions.SessionKey(*StoredSession.objects.values_list("identity", "profile", "region").get())


def test_import_reports_dropped_cookies_by_name(identity, tmp_path, capsys):
    (file := tmp_path / "cookies.txt").write_bytes(COOKIES)
    call_command("identity", "import", "shop", str(file))
    printed = capsys.readouterr().out
    assert "as default in local" in printed and "Dropped 'stale'" in printed
    assert [cookie["value"] for cookie in sessions.check_out(binding()).storage["cookies"]] == ["hunter2"]
    assert Event.objects.get(kind="identity.session_imported").data["dropped"] == 1
    assert "hunter2" not in printed + str(list(Event.objects.values_list("data")))


def test_a_file_with_nothing_usable_replaces_nothing(admin, identity):
    credentials.import_session(admin, identity, COOKIES)
    with pytest.raises(Invalid, match="'stale'"):
        credentials.import_session(admin, identity, COOKIES.splitlines()[1])
    assert sessions.check_out(binding()).storage["cookies"]


@pytest.mark.parametrize(("typed", "value"), [(b"a b\n", "a b"), (b" a \r\n", " a "), (b"a\n\n", "a\n"), (b"a", "a")])
def test_a_secret_comes_from_standard_input(identity, monkeypatch, typed, value):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    call_command("identity", "secret", "shop", "password")
    assert secrets.get_values(identity.pk) == {"password": value}
    add_user("viewer", "viewer")
    with pytest.raises(Forbidden):
        call_command("identity", "secret", "shop", "password", "--delete", "--as", "viewer")
    call_command("identity", "secret", "shop", "password", "--delete")
    with pytest.raises(NotFound):
        call_command("identity", "secret", "shop", "password", "--delete")


def test_a_running_job_keeps_its_session_when_another_is_imported_or_forgotten(admin, host, identity):
    save(admin, "profiles", "p")
    credentials.import_session(admin, identity, COOKIES)
    submit(identity="shop")
    claim = claims.claim_job(add_group(host))
    credentials.import_session(admin, identity, COOKIES, profile="p")
    credentials.forget_sessions(admin, identity, profile="p")
    finish(claim, session={"cookies": ["newer"]})
    assert sessions.check_out(binding()).storage == {"cookies": ["newer"]}


@pytest.mark.parametrize("is_first", [False, True])
def test_a_running_job_does_not_bring_back_a_forgotten_session(admin, host, identity, is_first):
    group = add_group(host)
    if not is_first:
        credentials.import_session(admin, identity, COOKIES)
    submit(identity="shop")
    claim = claims.claim_job(group)
    call_command("identity", "forget", "shop")
    finish(claim, session=claim.session.storage)
    assert Api(admin).call("GET", "identities/shop/status").json()["sessions"] == []
    submit(identity="shop")
    claim = claims.claim_job(group)
    assert claim.session.storage == {}
    finish(claim, session={"cookies": [], "origins": []})
    assert StoredSession.objects.get().state == "saved"


def test_only_a_kept_session_stands_in_the_way_of_deleting_a_profile(admin, identity):
    profile = save(admin, "profiles", "p")
    credentials.import_session(admin, identity, COOKIES, profile="p")
    with pytest.raises(Conflict, match="shop as p in local"):
        ENTRY_KINDS["profiles"].delete(admin, profile)
    assert credentials.forget_sessions(admin, identity, profile="default") == 0
    assert credentials.forget_sessions(admin, identity, profile="p") == 1
    ENTRY_KINDS["profiles"].delete(admin, profile)


def test_status_and_route_stats(admin, host, identity):
    api, group = Api(admin), add_group(host)
    assert api.put("/api/v1/identities/shop/session", COOKIES, "text/plain").json()["dropped"][0]["name"] == "stale"
    assert api.call("PUT", "identities/shop/secrets/pin", {"value": "hunter2"}).status_code == 204
    jobs = [submit(identity="shop") for _ in range(4)]
    finish(claims.claim_job(group), traffic=Traffic(connected=3, connect_ms=30))
    failure = Failure(ErrorKind.APPLICATION, "http_error", "No.")
    finish(claims.claim_job(group), failure=failure, traffic=Traffic(connected=1, failed=2, denied=5, connect_ms=50))
    claims.claim_job(group)

    status = api.call("GET", "identities/shop/status").json()
    assert (status["holder"]["job"], status["waiting_jobs"], status["recent_attempts"]) == (str(jobs[2].pk), 1, 2)
    assert (status["sessions"][0]["state"], status["secrets"][0]["key"]) == ("saved", "pin")
    assert status["wait"]["max_ms"] > 0 and status["hold"]["median_ms"] > 0
    assert "hunter2" not in json.dumps(status)

    first = jobs[0].attempts.get()
    jobs[0].attempts.update(started_at=first.started_at - timedelta(hours=2))
    stats = api.call("GET", "routes/default/stats").json()
    assert stats["day"] == {
        "attempts": 2,
        "succeeded": 1,
        "errors": {"application": 1},
        "connections": 4,
        "connections_failed": 2,
        "connections_denied": 5,
        "mean_connect_ms": 20,
    }
    assert (stats["hour"]["attempts"], stats["hour"]["mean_connect_ms"]) == (1, 50)


def test_after_rotation_only_the_new_key_opens_anything(admin, identity, keys_file, settings):
    save(admin, "routes", "default", proxy="http://u:hunter2@proxy.example:1")
    credentials.import_session(admin, identity, COOKIES)
    credentials.set_secret(admin, identity, "pin", "hunter2")
    call_command("rotate-key")
    call_command("rotate-key")
    new, old = keys_file.read_text().split()
    assert keys_file.stat().st_mode & 0o077 == 0
    stored = [(row.sealed, row.seal_place) for row in (Secret.objects.get(), StoredSession.objects.get())]
    stored.append((Route.objects.get().sealed_proxy, Route.objects.get().seal_place))
    for sealed in stored:
        settings.ENCRYPTION_KEYS = lambda: [old]
        with pytest.raises(encryption.CannotDecrypt):
            encryption.decrypt(*sealed)
        settings.ENCRYPTION_KEYS = lambda: [new]
        assert "hunter2" in encryption.decrypt(*sealed)


def test_with_keys_in_the_environment_it_only_encrypts_again(admin, identity, keys_file, monkeypatch):
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "lost")
    credentials.set_secret(admin, identity, "early", "a")
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "old")
    credentials.set_secret(admin, identity, "late", "b")
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "new,old")
    with pytest.raises(encryption.CannotDecrypt, match="opens: the secret early of shop\\."):
        call_command("rotate-key")
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "new,lost")
    assert secrets.get_values(identity.pk) == {"early": "a", "late": "b"}
    assert not keys_file.exists()


@pytest.mark.django_db(transaction=True)
def test_rotation_waits_for_a_session_that_was_sealed_with_the_old_key(settings):
    admin = create_system()
    settings.ENCRYPTION_KEYS = lambda: ["old"]
    credentials.import_session(admin, add_identity(admin), COOKIES)
    copy, sealed = sessions.check_out(binding()), threading.Event()

    def someone_waits():
        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM pg_locks WHERE NOT granted")
            return cursor.fetchone()[0]

    @transaction.atomic
    def job_ends():
        sessions.check_in(copy, {"cookies": ["newer"]}, uncertain=False)
        sealed.set()
        until(someone_waits)

    def rotate():
        until(sealed.is_set)
        settings.ENCRYPTION_KEYS = lambda: ["new", "old"]
        return key_rotation.reencrypt_all(admin).values

    assert race(job_ends, rotate) == [None, 2]  # with the default class's representative job
    settings.ENCRYPTION_KEYS = lambda: ["new"]
    assert sessions.check_out(binding()).storage == {"cookies": ["newer"]}
