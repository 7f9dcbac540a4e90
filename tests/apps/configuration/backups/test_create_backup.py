"""Tests of writing a backup while the system is running."""

import contextlib
import io
import os
import re
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.apps import apps
from django.core.files.storage import default_storage
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models.functions import Now

from apps.configuration import sql
from apps.configuration.backups import create_backup, history, stored_files, tables
from apps.configuration.backups.archive import CHUNK_BYTES, BackupTooNew, EntryType
from apps.core.db import raw_sql
from apps.core.db.connections import Connection
from apps.core.errors import Conflict, Forbidden, Unavailable
from apps.core.storage import backup_lock
from apps.core.storage import marker as storage_marker
from apps.core.storage.errors import StorageUnavailable
from apps.jobs import retention
from apps.jobs.models import Artifact, Job
from apps.policies.models import WorkloadClass
from apps.rollouts.comparison import output_samples
from apps.rollouts.models import ComparisonFile
from controlplane.management import base
from controlplane.management.commands import backup
from tests.apps.configuration.backups.support import (
    back_up,
    finish_job_with_artifact,
    open_backup,
    read_stored_files,
    table_names,
)
from tests.support.factories import rollouts
from tests.support.factories.records import Api, add_group, add_user
from tests.support.system import CHECKOUT


@pytest.fixture
def group(move_to, host):
    return add_group(host)


def on_another_connection(step):

    def closing():
        try:
            return step()
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(closing).result(60)


def files_in(data):
    return {entry.name: b"".join(entry.content) for entry in open_backup(data).entries if entry.type == EntryType.FILE}


class OutputWithHook(io.BytesIO):
    """An output that calls a function at the backup's first write, which happens inside its snapshot."""

    def __init__(self, step):
        super().__init__()
        self._steps = [step]

    def write(self, data):
        while self._steps:
            self._steps.pop()()
        return super().write(data)


def test_no_table_sequence_or_kind_of_file_is_left_out(db):
    assert set(tables.get_table_names()) == set(table_names()) - {"django_migrations"}
    unowned = "SELECT relname FROM pg_class WHERE relkind = 'S' AND oid NOT IN (SELECT objid FROM pg_depend WHERE %s)"
    assert sql.run(unowned % "deptype IN ('i', 'a')") == []
    file_models = {
        model for model in apps.get_models() if {"key", "bytes"} <= {field.name for field in model._meta.fields}
    }
    assert file_models == {queryset.model for queryset in stored_files.KEY_QUERYSETS}
    sources = (path for package in ("apps", "controlplane") for path in (CHECKOUT / package).rglob("*.py"))
    saving = {str(path.relative_to(CHECKOUT)) for path in sources if re.search(r"storage\.save\b", path.read_text())}
    known = {
        "jobs/artifacts/storage",
        "rollouts/comparison/output_samples",
        "core/storage/marker",
        "configuration/backups/stored_files",
    }
    assert saving == {f"apps/{module}.py" for module in known}, "a new kind of stored file belongs in KEY_QUERYSETS"


def test_it_is_one_moment_with_every_file_while_jobs_end_and_retention_is_due(group):
    finish_job_with_artifact(group)
    rollouts.compared(rollouts.candidate("157.0.1", group.host), WorkloadClass.objects.get(), files=True)
    Job.objects.update(finished_at=Now() - timedelta(days=4000))
    before = read_stored_files()

    def work():
        finish_job_with_artifact(group)
        retention.sweep()
        output_samples.delete_expired_files()

    data, result = back_up(
        OutputWithHook(lambda: on_another_connection(work)), report_progress=lambda _: on_another_connection(work)
    )
    assert (files_in(data), result.missing_files) == (before, 0)
    assert Artifact.objects.count() == 3
    shown = ComparisonFile.objects.filter(is_shown=True).count()
    retention.sweep()
    output_samples.delete_expired_files()
    assert len(read_stored_files()) == 2 + shown < len(before)


def test_no_timeout_cuts_it_and_the_snapshot_is_let_go_before_the_files(group, monkeypatch):
    finish_job_with_artifact(group)
    monkeypatch.setattr(Connection, "query_timeout_s", 5)
    sql.run("SET idle_in_transaction_session_timeout = 300; SET statement_timeout = 5000")
    [(pid,)] = sql.run("SELECT pg_backend_pid()")
    seen = []

    def dawdle():
        time.sleep(0.5)
        seen.append((Connection.query_timeout_s, *sql.run("SHOW statement_timeout")[0]))

    def look(_):
        seen.extend(
            on_another_connection(lambda: sql.run("SELECT backend_xmin FROM pg_stat_activity WHERE pid = %s", pid))
        )

    assert back_up(OutputWithHook(dawdle), look)[1].files == 1
    assert seen == [(None, "0"), (None,)]


def test_a_second_backup_is_refused_while_one_runs(group):
    with pytest.raises(Conflict, match="Another backup"):
        back_up(OutputWithHook(lambda: on_another_connection(back_up)))
    assert back_up()[1].rows


def test_a_file_that_was_lost_is_counted_and_a_storage_that_is_away_or_another_is_a_failure(group, monkeypatch):
    default_storage.delete(finish_job_with_artifact(group).artifacts.get().key)
    finish_job_with_artifact(group)
    result = back_up()[1]
    assert (result.files, result.missing_files) == (1, 1)

    def away(key):
        raise StorageUnavailable("a test")

    with monkeypatch.context() as patch, pytest.raises(StorageUnavailable):
        patch.setattr(stored_files, "_fetch", away)
        back_up()
    default_storage.delete(storage_marker.NAME)
    with pytest.raises(Conflict, match="another storage"):
        back_up()


def test_memory_does_not_grow_with_a_file_or_a_table(group, tmp_path):
    finish_job_with_artifact(group, 40 * CHUNK_BYTES)
    sql.run(
        "INSERT INTO core_event (kind, subject, actor, data) "
        "SELECT 'x', '', '', to_jsonb(repeat(md5(n::text), 1000)) FROM generate_series(1, 1300) AS n"
    )
    with (tmp_path / "backup").open("wb") as out:
        tracemalloc.start()
        result = create_backup.write(
            WorkloadClass.objects.get().owner, out, [], with_browsers=False, report_progress=print
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert result.bytes > 40 * CHUNK_BYTES > 2 * peak


@pytest.fixture
def command(group, settings, monkeypatch):
    monkeypatch.setenv("LOADLINE_DATA", str(settings.DATA.path))
    (settings.DATA.path / "postgres").mkdir()
    monkeypatch.setenv("LOADLINE_SECRET_KEY", settings.SECRET_KEY)
    monkeypatch.setattr(backup, "ensure_database", lambda folder: contextlib.nullcontext())
    return lambda name, **options: call_command(
        backup.Command(), str(name), "--without-browsers", "--without-passphrase", **options
    )


def test_a_pipe_that_nobody_reads_ends_it_and_lets_retention_go_on(command, group, monkeypatch):
    finish_job_with_artifact(group, 2 * CHUNK_BYTES)
    monkeypatch.setattr(base, "STALLED_S", 0.2)
    unread, written = os.pipe()
    refusal = pytest.raises(Unavailable, match="No backup was made: nothing has read standard output")
    with os.fdopen(unread), os.fdopen(written, "w") as pipe, contextlib.redirect_stdout(pipe), refusal:
        command("-")
    assert on_another_connection(transaction.atomic(backup_lock.may_delete_files))
    assert history.get_latest_age_s() is None


def test_the_metrics_have_the_age_of_what_the_latest_one_holds(command, admin, tmp_path):
    def ages():
        return [
            float(age) for age in re.findall(r"\nloadline_backup_age_seconds (.+)", Api(admin).get("/metrics").text)
        ]

    assert ages() == []
    result = back_up()[1]
    result.header = result.header.model_copy(update={"created_at": result.header.created_at - timedelta(days=3)})
    create_backup.log(admin, result)
    assert ages() == [pytest.approx(3 * 86400, abs=600)]
    command(tmp_path / "new.backup")
    assert ages() == [pytest.approx(300, abs=300)]


def test_finding_the_latest_one_does_not_read_the_log(db):
    raw_sql.execute(
        "INSERT INTO core_event (kind, subject, actor, data) "
        "SELECT 'job.' || mod(n, 3), n, '', '{}' FROM generate_series(1, 5000) AS n; ANALYZE core_event"
    )
    raw_sql.execute("SET LOCAL plan_cache_mode = force_generic_plan")
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'core_event'"
    before = raw_sql.fetch_value(read)
    assert [history.get_latest_age_s() for _ in range(12)] == [None] * 12
    assert raw_sql.fetch_value(read) - before < 100


def test_one_that_cannot_be_logged_is_still_reported_as_made(command, group, tmp_path, monkeypatch):
    monkeypatch.setattr(
        create_backup, "log", lambda *_: raw_sql.fetch_all("SELECT pg_terminate_backend(pg_backend_pid())", [])
    )
    job, file, stdout = finish_job_with_artifact(group), tmp_path / "made.backup", io.StringIO()
    command(file, stdout=stdout)
    connection.close()
    assert len(files_in(file.read_bytes())) == job.artifacts.count() > 0
    assert f"Wrote {file}" in stdout.getvalue()
    assert "a database error kept it from being logged" in stdout.getvalue()


def test_it_is_for_admins(group):
    with pytest.raises(Forbidden):
        create_backup.write(add_user("olga", "operator"), io.BytesIO(), [], with_browsers=False, report_progress=print)
    with pytest.raises(Forbidden, match="--as with one of: admin"):
        open_backup(back_up()[0]).require_admin("olga")


def test_one_with_an_unknown_migration_is_refused_as_newer(group, monkeypatch):
    known = tables.get_applied_migrations()
    monkeypatch.setattr(tables, "get_applied_migrations", lambda: [*known, ("jobs", "0999_later")])
    with pytest.raises(BackupTooNew, match=r"jobs\.0999_later"):
        open_backup(back_up()[0])
