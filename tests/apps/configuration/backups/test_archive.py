"""Tests of the backup file format, and of writing the file safely."""

import io
import json
import os
import unicodedata
from datetime import UTC, datetime
from pathlib import Path

import pytest

from apps.configuration.backups import archive, folders
from apps.configuration.backups.archive import (
    CHUNK_BYTES,
    ArchiveReader,
    ArchiveWriter,
    BackupDamaged,
    BackupHeader,
    BackupTooNew,
    EntryType,
    KeysMissing,
    SystemKeys,
)
from apps.configuration.backups.passphrases import WrongPassphrase
from apps.core.errors import Conflict, Invalid, Refusal
from apps.fleet.encryption_keys import fingerprint
from controlplane.management.base import open_output

KEYS = SystemKeys("the secret key", ["new", "old"])
FORMAT_1 = Path(__file__).with_name("backup-format-1.bin")


def write_archive(*entries, keys=KEYS, passphrase=None):
    header = BackupHeader(
        loadline="0.1.0",
        created_at=datetime(2027, 1, 1, tzinfo=UTC),
        secret_key=fingerprint(keys.secret),
        encryption_keys=[fingerprint(key) for key in keys.encryption],
        keys_were_in=["/data/secret-key"],
        encrypted_keys=passphrase and keys.encrypt(passphrase),
    )
    writer = ArchiveWriter(out := io.BytesIO(), header, keys)
    for name, content, *about in entries:
        writer.add(EntryType.FILE, name, [content], **dict(*about))
    writer.finish()
    assert writer.bytes == out.tell()
    return out.getvalue()


def read(data, keys=KEYS):
    return [(entry.name, b"".join(entry.content)) for entry in ArchiveReader(io.BytesIO(data), keys).entries()]


def test_entries_read_back_and_show_nothing():
    entries = [("a/empty", b""), ("große datei", os.urandom(2 * CHUNK_BYTES + 1)), ("telltale", b"session=telltale")]
    data = write_archive(*entries)
    assert read(data) == entries
    assert b"telltale" not in data
    assert KEYS.secret.encode() not in data


def test_a_file_of_the_first_format_still_opens():
    assert read(FORMAT_1.read_bytes()) == [("a/b", b"first"), ("c", b"")]


def test_any_cut_any_changed_byte_and_anything_added_is_refused():
    data = write_archive(("a", b"first"), ("b", b"second"))
    cut = (data[:at] for at in range(len(data)))
    changed = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    for spoiled in (*cut, *changed, data + b"\n", data + data, data.replace(b"\n", b"\r\n")):
        with pytest.raises(Refusal):
            read(spoiled)


def test_frames_cannot_be_dropped_reordered_or_taken_from_another_backup():
    def split(data):
        *lines, rest = data.split(b"\n", 2)
        parts = [b"\n".join(lines) + b"\n"]
        while rest:
            length = 4 + int.from_bytes(rest[:4])
            parts, rest = [*parts, rest[:length]], rest[length:]
        return parts

    head, a, first, b, second, end = split(write_archive(("a", b"first"), ("b", b"second")))
    other = split(write_archive(("a", b"other")))[2]
    assert len(read(head + a + first + b + second + end)) == 2
    for frames in (a + first, a + second + b + first, a + other + b + second):
        with pytest.raises(BackupDamaged):
            read(head + frames + end)


@pytest.mark.parametrize(
    ("keys", "lacking"),
    [(SystemKeys("another", KEYS.encryption), "secret key"), (SystemKeys(KEYS.secret, ["new"]), "encryption")],
)
def test_a_missing_key_is_named_with_where_it_was(keys, lacking):
    with pytest.raises(KeysMissing, match=f"{lacking}.*/data/secret-key.*--keys FOLDER"):
        read(write_archive(), keys)


def test_a_key_that_came_later_is_no_obstacle():
    assert read(write_archive(("a", b"x")), SystemKeys(KEYS.secret, ["newer", *KEYS.encryption])) == [("a", b"x")]


PASSPHRASE = "crème brûlée à 한글"


def read_with_passphrase(data, passphrase):
    return read(data, lambda header: SystemKeys.decrypt(header.encrypted_keys, passphrase))


def test_the_passphrase_alone_opens_the_file_however_it_is_typed_and_so_do_the_keys():
    data = write_archive(("a", b"x"), passphrase=PASSPHRASE)
    for typed in (PASSPHRASE, unicodedata.normalize("NFD", PASSPHRASE), f"{PASSPHRASE}\n"):
        assert read_with_passphrase(data, typed) == [("a", b"x")]
    assert read(data) == [("a", b"x")]
    for secret in (KEYS.secret.encode(), PASSPHRASE.encode()):
        assert secret not in data and secret.hex().encode() not in data
    with pytest.raises(WrongPassphrase):
        read_with_passphrase(data, "creme brulee a 한글")


def test_a_file_with_a_passphrase_from_an_earlier_build_still_opens():
    data = FORMAT_1.with_name("backup-format-1-passphrase.bin").read_bytes()
    assert read_with_passphrase(data, PASSPHRASE) == [("a", b"x")]


@pytest.mark.parametrize("passphrase", ["eleven char", " " * 20, "short" + " " * 20, "e\u0301" * 6])
def test_a_short_passphrase_is_refused(passphrase):
    with pytest.raises(Invalid, match="at least 12 characters"):
        write_archive(passphrase=passphrase)


@pytest.mark.parametrize(
    "change",
    [{"memory_kib": 2**32 - 1}, {"memory_kib": 0}, {"iterations": 10**6}, {"lanes": 10**4}, {"salt": ""}, {"kdf": "x"}],
    ids=str,
)
def test_key_derivation_parameters_out_of_bounds_are_refused_before_they_are_used(change):
    first, second, frames = write_archive(passphrase=PASSPHRASE).split(b"\n", 2)
    header = json.loads(second)
    header["encrypted_keys"] |= change
    with pytest.raises(BackupDamaged, match="second line"):
        read(b"\n".join([first, json.dumps(header).encode(), frames]), lambda _: pytest.fail("it must not derive"))


def test_a_header_too_long_to_read_back_is_not_written():
    with pytest.raises(Invalid, match="too many encryption keys"):
        write_archive(keys=SystemKeys("secret", [f"{number:064}" for number in range(400)]), passphrase=PASSPHRASE)


def test_a_newer_format_is_refused_by_its_first_line():
    with pytest.raises(BackupTooNew, match=f"format {archive.FORMAT + 1}.*Upgrade"):
        read(b"Loadline backup, format %d\n\xff anything" % (archive.FORMAT + 1))


@pytest.mark.parametrize("data", [b"", b"PGDMP\x01", b"\x1f\x8b" + bytes(500)])
def test_a_foreign_file_is_called_so(data):
    with pytest.raises(Invalid, match="not a backup"):
        read(data)


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "a//b", "..\\x", "a\0", ""])
def test_a_name_that_leaves_its_folder_is_refused(name):
    with pytest.raises(Invalid, match="not a path inside"):
        read(write_archive((name, b"x")))


def test_a_link_that_leaves_its_folder_is_refused_and_never_written_through(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    link, file = ("door", b"", {"link": str(outside)}), ("door/file", b"x", {"executable": False})
    for folder, entries, error in (("one", [link], Invalid), ("two", [link, file], FileExistsError)):
        with pytest.raises(error):
            folders.unpack(ArchiveReader(io.BytesIO(write_archive(*entries)), KEYS).entries(), tmp_path / folder)
    assert not list(outside.iterdir())


def test_the_file_is_private_and_replaces_another_only_when_asked_and_whole(tmp_path):
    path = tmp_path / "nightly ü.backup"
    with open_output(str(path), overwrite=False) as out:
        out.write(b"first")
        assert not path.exists()
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(Conflict, match="--overwrite"), open_output(str(path), overwrite=False):
        pytest.fail("it must not begin")
    with pytest.raises(KeyboardInterrupt), open_output(str(path), overwrite=True) as out:
        out.write(b"half")
        raise KeyboardInterrupt
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"first")]
    with open_output(str(path), overwrite=True) as out:
        out.write(b"second")
    assert path.read_bytes() == b"second"


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(Conflict), open_output(str(tmp_path / "b"), overwrite=False):
        (tmp_path / "b").write_text("theirs")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


def test_only_a_plain_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", ".", "new/", "missing/b"):
        with pytest.raises(Invalid), open_output(f"{tmp_path}/{name}", overwrite=True):
            pytest.fail("it must not begin")
