"""Tests of restoring a backup, and of undoing a restore that fails."""

import errno
import importlib
import io
import shutil
import textwrap
import uuid

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.management import call_command
from django.db import transaction
from django.db.migrations.loader import MigrationLoader

from apps.configuration.backups import post_restore, restore_journal, stored_files, tables, unfinished_restore
from apps.configuration.backups.archive import CHUNK_BYTES, BackupDamaged
from apps.configuration.sql import run
from apps.core.auth import tokens
from apps.core.errors import Conflict
from apps.core.models import Installation
from apps.core.storage import marker as storage_marker
from apps.core.storage.errors import StorageUnavailable
from apps.core.storage.local import DurableStorage
from apps.identities import certificates, credentials, secrets
from apps.identities.models import Identity
from apps.incidents.models import Incident
from apps.jobs.models import Job
from apps.machine import browser_builds
from apps.policies.models import Release, WorkloadClass
from apps.rollouts.promotion import services as promotion_services
from controlplane.launcher import schema
from tests.apps.configuration.backups.support import (
    add_identity,
    back_up,
    dump_system,
    finish_job_with_artifact,
    read_stored_files,
    restore,
    table_names,
)
from tests.apps.incidents.support import run_cycles, short_of_memory
from tests.apps.notifications.support import happen, subscribe
from tests.support.factories import evidence, rollouts
from tests.support.factories.records import add_group, add_host, add_user, submit
from tests.support.servers.s3 import BUCKET, S3
from tests.support.servers.tls import make_ca
from tests.support.system import CHECKOUT


@pytest.fixture
def group(move_to, host):
    return add_group(host)


def give_a_browser(release, folder, monkeypatch):
    monkeypatch.setattr(browser_builds, "_read_version", lambda path: release.version)
    (folder / "lib").mkdir(parents=True)
    (folder / "icudtl.dat").write_text(release.version)
    (folder / "lib" / "data").symlink_to("../icudtl.dat")
    (folder / "chrome").touch(0o755)
    Release.objects.filter(pk=release.pk).update(digest=browser_builds.store_build(folder / "chrome").digest)


def test_every_row_sequence_constraint_and_file_comes_back_in_a_bucket(
    admin, group, move_to, monkeypatch, settings, tmp_path
):
    default, first = WorkloadClass.objects.get(), Release.objects.get()
    tokens.issue(admin, add_user("olga", "operator"))
    client, origin = make_ca().issue_client(), "https://site.example"
    credentials.set_certificate(admin, add_identity(admin, "shop"), [origin], client.pkcs12())
    subscribe()
    with transaction.atomic():
        happen()
    for size in (0, 100, 9 * CHUNK_BYTES):
        finish_job_with_artifact(group, size)
    rollouts.compared(second := rollouts.candidate("157.0.1", group.host), default, files=True)
    evidence.approved(default, group.host, release=second)
    promotion_services.approve_profiles(admin, second, default, group.host.region)
    assert promotion_services.promote(admin, second, confirmed=True).done
    with transaction.atomic():
        run_cycles()
        short_of_memory(add_host("two"))
    submit(html="<p>kept", assets={"a.css": "cHt9"})
    for release in (first, second, rollouts.candidate("158.0.1")):
        give_a_browser(release, tmp_path / release.name, monkeypatch)
    (settings.FUNCTIONS / "shop").mkdir(parents=True)
    (settings.FUNCTIONS / "shop" / "orders.py").write_text("ORDERS = 1")
    data, backup = back_up()
    before, mark, loaded = dump_system(), Installation.objects.get().storage_mark, []
    assert Incident.objects.exists()
    assert len(before["files"]) == backup.files > 3

    def settle(*args, settle=post_restore.clean_up, **options):
        loaded.append(dump_system())
        return settle(*args, **options)

    monkeypatch.setattr(post_restore, "clean_up", settle)
    with S3() as s3:
        move_to("new", s3.url(f"{BUCKET}/restored"))
        restored = restore(data)
        assert loaded == [before]
        assert (restored.rows, restored.files, restored.lacking_releases) == (backup.rows, backup.files, [])
        assert secrets.get_values(Identity.objects.get().pk) == {"password": "password of shop"}
        assert certificates.get_client_certificates(Identity.objects.get().pk) == (client.offered_to(origin),)
        assert (settings.FUNCTIONS / "shop" / "orders.py").read_text() == "ORDERS = 1"
        assert [row.name for row in Release.objects.order_by("pk") if browser_builds.find_stored_build(row.digest)] == [
            "156.0.1",
            "157.0.1",
        ]
        assert Installation.objects.get().storage_mark != mark, "or a host of either could use the other's storage"
        storage_marker.verify(may_be_first=False)
        schema.require_current()
        with pytest.raises(Conflict, match="only into an empty system"):
            restore(data)
        assert read_stored_files() == before["files"]
        assert Job.objects.count() == 4


def later_version(tmp_path, monkeypatch, settings, **migrations):
    """Simulate a later version of Loadline, with more migrations in `identities`."""
    package = tmp_path / f"later_{uuid.uuid4().hex}"
    shutil.copytree(CHECKOUT / "apps" / "identities" / "migrations", package)
    for name, body in migrations.items():
        head = "from django.db import migrations, models\nclass Migration(migrations.Migration):\n"
        (package / f"{name}.py").write_text(head + textwrap.indent(textwrap.dedent(body), "    "))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    settings.MIGRATION_MODULES = {"identities": package.name}


def test_a_later_version_builds_the_backups_schema_and_migrates_on(
    admin, group, move_to, monkeypatch, settings, tmp_path
):
    add_identity(admin, "shop")
    finish_job_with_artifact(group)
    data, before = back_up()[0], read_stored_files()
    ours = sorted(key for key in MigrationLoader(None).graph.nodes if key[0] == "identities")
    table = "identities_secret"
    later_version(
        tmp_path,
        monkeypatch,
        settings,
        **{
            "0900_rename": f"""
                dependencies = [{ours[-1]}]
                operations = [
                    migrations.RenameField("secret", "key", "label"),
                    migrations.AddField("secret", "length", models.IntegerField(null=True)),
                    migrations.RunSQL("UPDATE {table} SET length = length(label)"),
                ]""",
            "0901_index": f"""
                atomic = False
                dependencies = [("identities", "0900_rename")]
                operations = [migrations.RunSQL("CREATE INDEX CONCURRENTLY by_length ON {table} (length)")]""",
            # It has squashed the backup's last migration together with a later one.
            "0902_squashed": f"""
                from importlib import import_module
                parts = map(import_module, [__package__ + ".{ours[-1][1]}", __package__ + ".0900_rename"])
                first, second = (module.Migration for module in parts)
                replaces = [{ours[-1]}, ("identities", "0900_rename")]
                dependencies, operations = first.dependencies, first.operations + second.operations""",
        },
    )
    move_to("new")
    restore(data)
    assert run(f"SELECT label, length FROM {table}") == [("password", 8)]
    assert run("SELECT to_regclass('by_length')::text") == [("by_length",)]
    assert read_stored_files() == before
    call_command("migrate", check_unapplied=True)


class InterruptedInput(io.BytesIO):
    """An input that raises KeyboardInterrupt while a table is being loaded."""

    def read(self, count):
        if self.tell() > len(self.getvalue()) - self.left:
            raise KeyboardInterrupt
        return super().read(count)


def test_whatever_stops_a_restore_it_can_be_run_again(admin, group, move_to, monkeypatch, settings):
    monkeypatch.setattr(stored_files, "_BATCH_FILES", 2)
    for _ in range(5):
        finish_job_with_artifact(group, 20_000)
    settings.FUNCTIONS.mkdir()
    (settings.FUNCTIONS / "orders.py").touch()
    data, before = back_up()[0], read_stored_files()
    folder = move_to("new")
    run("CREATE FUNCTION the_databases_own() RETURNS int RETURN 1")

    def assert_empty():
        assert table_names() == []
        assert [path for path in folder.rglob("*") if path.is_file()] == []

    source = InterruptedInput(data)
    source.left = 5 * 20_000 + 3000
    with pytest.raises(KeyboardInterrupt):
        restore(source)
    assert_empty()

    def fill_up(storage, name, content, save=DurableStorage._save):
        saved = save(storage, name, content)
        if len(read_stored_files()) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return saved

    with monkeypatch.context() as patch, pytest.raises(StorageUnavailable, match="No space left"):
        patch.setattr(DurableStorage, "_save", fill_up)
        restore(data)
    assert_empty()

    with monkeypatch.context() as patch, pytest.raises(BackupDamaged, match="cut short"):
        patch.setattr("apps.configuration.backups.restore_backup._undo", lambda _: None)  # as after kill -9
        restore(data[:-1])
    assert read_stored_files()
    assert settings.DATA.stored_keys() == (settings.SECRET_KEY, []), "or the next command would make up another"
    for start in (schema.prepare, schema.require_current):
        with pytest.raises(Conflict, match="Run `loadline restore` again"):
            start()

    restore(data)
    assert read_stored_files() == before
    assert run("SELECT the_databases_own()") == [(1,)]
    assert not unfinished_restore.exists()


def test_one_that_is_stopped_as_it_commits_keeps_its_keys(admin, group, move_to, monkeypatch, settings):
    data = back_up()[0]
    move_to("new")

    def interrupt():
        raise KeyboardInterrupt

    def close(close=restore_journal.close):
        close()
        transaction.on_commit(interrupt)

    monkeypatch.setattr(restore_journal, "close", close)
    with pytest.raises(KeyboardInterrupt):
        restore(data)
    schema.require_current()
    assert settings.DATA.stored_keys() == (settings.SECRET_KEY, [])


def test_a_storage_that_holds_anything_is_refused_and_kept(admin, group, move_to):
    finish_job_with_artifact(group)
    data = back_up()[0]
    move_to("new")
    default_storage.save("deep/down/theirs", ContentFile(b"x"))
    with pytest.raises(Conflict, match="deep/down/theirs"):
        restore(data)
    assert (table_names(), read_stored_files(), storage_marker.read()) == ([], {"deep/down/theirs": b"x"}, None)


def test_undoing_deletes_nothing_in_another_storage(move_to):
    move_to("new")
    restore_journal.begin()
    restore_journal.record_keys(["ab/in-use"])
    storage_marker.write(theirs := uuid.uuid4())
    default_storage.save("ab/in-use", ContentFile(b"x"))
    restore_journal.undo()
    assert (table_names(), read_stored_files(), storage_marker.read()) == ([], {"ab/in-use": b"x"}, theirs.hex.encode())


def test_values_do_not_depend_on_how_either_server_shows_them(db):
    twice = "twice float8 GENERATED ALWAYS AS (share * 2) STORED"
    run(f"CREATE TABLE odd (at timestamptz, span interval, share float8, raw bytea, {twice})")
    run("INSERT INTO odd VALUES ('2027-02-01 03:04:05.678901Z', '-1 day -2 hours', 0.1::float8 + 0.2, '\\x005c0a')")
    before = run("SELECT * FROM odd")
    with transaction.atomic():
        run("SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard; SET extra_float_digits = 0")
        tables.configure_session()
        content = list(tables.TableDump("odd", table := tables.describe("odd")).content())
    run("DELETE FROM odd; SET DateStyle = 'ISO, MDY'; SET IntervalStyle = postgres; SET extra_float_digits = 1")
    assert tables.load("odd", table, content) == 1
    assert run("SELECT * FROM odd") == before
