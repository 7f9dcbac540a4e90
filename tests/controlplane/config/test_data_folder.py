"""The data folder's keys, format and database settings; listen addresses; and the supervisor's backoff."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from apps.core.errors import Refusal
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress
from controlplane.launcher.supervisor import Backoff


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("LOADLINE_SECRET_KEY")
    return DataFolder(tmp_path / "my data")


def test_reading_settings_creates_nothing(folder):
    assert (folder.secret_key(), folder.encryption_keys()) == ("", [])
    assert folder.database_settings()["HOST"] == str(folder.sockets)
    assert not folder.path.exists()


def test_a_relative_path_is_exported_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOADLINE_DATA", "here")
    assert DataFolder.current().path == tmp_path / "here"
    assert os.environ["LOADLINE_DATA"] == str(tmp_path / "here")


def test_first_starts_at_once_agree_on_one_private_key(folder):
    folder.path.mkdir(0o755)
    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(lambda _: folder.create() or folder.secret_key(), range(8)))
    assert len(key) >= 50
    assert [path for path in (folder.path, *folder.path.rglob("*")) if path.stat().st_mode & 0o077] == []


def test_a_folder_with_other_things_in_it_keeps_its_mode(folder):
    folder.path.mkdir()
    folder.path.chmod(0o755)
    (folder.path / "theirs").touch(0o600)
    folder.create()
    assert folder.path.stat().st_mode & 0o777 == 0o755
    assert [path for path in folder.path.rglob("*") if path.stat().st_mode & 0o077] == []


def test_a_newer_format_is_refused_untouched(folder):
    folder.path.mkdir()
    (folder.path / "format").write_text("2\n")
    with pytest.raises(Refusal, match="has format '2'"):
        folder.create()
    assert [path.name for path in folder.path.iterdir()] == ["format"]


def test_a_file_in_the_folders_place_is_named(folder):
    folder.path.touch()
    with pytest.raises(Refusal, match=r"Cannot use .*my data as the data folder"):
        folder.create()


def test_settings_outrank_stored_keys(folder, monkeypatch):
    folder.create()
    folder.keys_file.write_bytes(b"new\r\n\r\nold\n")
    assert folder.encryption_keys() == ["new", "old"]
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "b, a,")
    monkeypatch.setenv("LOADLINE_SECRET_KEY", "shared")
    assert (folder.secret_key(), folder.encryption_keys()) == ("shared", ["b", "a"])


def test_a_fleets_key_that_was_left_blank_is_refused_and_none_is_made(folder, monkeypatch):
    monkeypatch.setenv("LOADLINE_DATABASE_URL", "postgres://me@db.test/fleet")
    monkeypatch.setenv("LOADLINE_SECRET_KEY", "")
    with pytest.raises(Refusal, match="LOADLINE_SECRET_KEY is empty"):
        folder.create()
    assert not folder.path.exists()


def test_an_external_database_keeps_its_options(folder, monkeypatch):
    monkeypatch.setenv("LOADLINE_DATABASE_URL", "postgres://me:p%40ss@db.test:6432/fleet?sslmode=require")
    entry = folder.database_settings()
    assert [entry[key] for key in ("USER", "PASSWORD", "HOST", "PORT", "NAME")] == [
        "me",
        "p@ss",
        "db.test",
        6432,
        "fleet",
    ]
    assert entry["OPTIONS"]["sslmode"] == "require"


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@db.test/x",
        "postgres://me:hunter2/x@db.test/x",
        "postgres://me:hunter2@/sockets/x",
        "hunter2",
    ],
)
def test_a_bad_database_url_is_refused_without_quoting_it(folder, monkeypatch, url):
    monkeypatch.setenv("LOADLINE_DATABASE_URL", url)
    with pytest.raises(Refusal, match="must look like") as refusal:
        folder.database_settings()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("text", ["127.0.0.1:8000", "[::1]:1", "web.test:65535"])
def test_an_address_reads_back(text):
    assert str(ListenAddress.parse(text, "--bind")) == text


@pytest.mark.parametrize("text", ["8000", ":8000", "a:", "a:0", "a:65536", "a:-1", "a:http", "a:" + "9" * 5000])
def test_a_bad_address_names_its_option(text):
    with pytest.raises(Refusal, match=r"^--bind: "):
        ListenAddress.parse(text, "--bind")


def test_backoff_grows_to_a_bound_and_forgets():
    backoff, delays = Backoff(), []
    for _ in range(8):
        backoff.failed(backoff.due + 1)
        delays.append(backoff.delay_s)
    assert delays == [0.25, 0.5, 1, 2, 4, 8, 15, 15]
    backoff.failed(backoff.due + 61)
    assert backoff.delay_s == 0.25
