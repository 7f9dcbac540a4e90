"""Starting, sharing, stopping and recovering the embedded PostgreSQL."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from apps.core.errors import Refusal
from apps.core.system import processes
from controlplane.config.data_folder import DataFolder
from controlplane.launcher.embedded_postgres import EmbeddedPostgres


def connect(folder):
    entry = folder.database_settings()
    return psycopg.connect(
        host=entry["HOST"], port=entry["PORT"], user=entry["USER"], dbname=entry["NAME"], autocommit=True
    )


def ask(folder, query):
    with connect(folder) as database:
        return database.execute(query).fetchone()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Under private folders, with a path that no socket could have and that a shell would misread."""
    folder = DataFolder(tmp_path_factory.mktemp("private") / ("long " * 40) / 'it\'s "$HOME" é')
    folder.create()

    def visit(number):
        with EmbeddedPostgres(folder).in_use():
            return ask(folder, f"SELECT {number}")[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(visit, range(4))) == [0, 1, 2, 3]
    with EmbeddedPostgres(folder).in_use(), connect(folder) as database:
        database.execute("CREATE TABLE kept AS SELECT 'safe' AS word")
    yield folder
    shutil.rmtree(folder.path)


def test_it_is_durable_private_and_speaks_unicode(folder):
    with EmbeddedPostgres(folder).in_use():
        settings = "SELECT current_setting('fsync'), current_setting('listen_addresses'), upper('é')"
        assert ask(folder, settings) == ("on", "", "É")
        assert EmbeddedPostgres(folder).process().find().uids().real != 0
        for private in (folder.sockets, folder.path, folder.path.parents[1]):
            assert private.stat().st_mode & 0o777 == 0o700


def test_the_folders_format_stands_for_one_major_version_of_postgresql(folder):
    """No server opens another major's files, and only the old one can back them up. A new major needs a way across."""
    assert [(folder.path / name).read_text() for name in ("format", "postgres/PG_VERSION")] == ["1\n", "18\n"]


def test_the_last_user_to_leave_stops_it_whoever_started_it(folder):
    first = EmbeddedPostgres(folder).in_use()
    first.__enter__()
    everyone = processes.get_process_tree([EmbeddedPostgres(folder).process()])
    with EmbeddedPostgres(folder).in_use():
        first.__exit__(None, None, None)
        assert ask(folder, "SELECT word FROM kept") == ("safe",)
    assert not any(process.find() for process in everyone)
    assert not folder.sockets.exists()


def test_a_killed_user_does_not_keep_it_running(folder):
    code = (
        "import os; from controlplane.launcher.embedded_postgres import *\n"
        "with EmbeddedPostgres(DataFolder.current()).in_use(): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"LOADLINE_DATA": str(folder.path)})
    orphan = EmbeddedPostgres(folder).process()
    with EmbeddedPostgres(folder).in_use():
        assert EmbeddedPostgres(folder).process() == orphan
    assert not orphan.find()


def kill_the_server_and_reuse_its_id(folder):
    processes.kill([EmbeddedPostgres(folder).process()])
    stale = folder.path / "postgres" / "postmaster.pid"
    stale.write_bytes(b"%d\n" % os.getpid() + stale.read_bytes().partition(b"\n")[2])


def kill_the_server_but_not_a_frozen_child(folder):
    server = EmbeddedPostgres(folder).process()
    server.find().children()[0].suspend()
    server.find().kill()
    assert processes.wait_for_exit([server], 30)


def lose_the_record(folder):
    (folder.run / "postgres.json").unlink()


def clean_tmp(folder):
    shutil.rmtree(folder.sockets)


@pytest.mark.parametrize(
    "fault", [kill_the_server_and_reuse_its_id, kill_the_server_but_not_a_frozen_child, lose_the_record, clean_tmp]
)
def test_it_recovers_with_its_data(folder, fault):
    database = EmbeddedPostgres(folder)
    with database.in_use():
        old = processes.get_process_tree([database.process()])
        fault(folder)
        database.ensure_running()
        assert ask(folder, "SELECT word FROM kept") == ("safe",)
        assert not any(process.find() for process in old)


def test_a_copy_of_the_folder_works(folder, tmp_path):
    copy = DataFolder(shutil.copytree(folder.path, tmp_path / "copy"))
    with EmbeddedPostgres(folder).in_use(), EmbeddedPostgres(copy).in_use():
        assert ask(copy, "SELECT word FROM kept") == ("safe",)
        assert EmbeddedPostgres(copy).process() != EmbeddedPostgres(folder).process()
    shutil.rmtree(copy.path)


def test_a_socket_folder_that_is_not_ours_is_refused_and_left_alone(folder, tmp_path):
    folder.sockets.symlink_to(tmp_path)
    try:
        with pytest.raises(Refusal, match="not a private folder"), EmbeddedPostgres(folder).in_use():
            pass
        assert tmp_path.stat().st_uid == os.geteuid()
    finally:
        folder.sockets.unlink()


def test_a_server_that_cannot_start_says_why(folder):
    settings = folder.path / "postgres" / "postgresql.auto.conf"
    settings.write_text("shared_buffers = plenty\n")
    try:
        with pytest.raises(Refusal, match=r"did not start: .*contains errors"), EmbeddedPostgres(folder).in_use():
            pass
    finally:
        settings.write_text("")


@pytest.mark.parametrize(
    "setting", ["PGHOSTADDR=127.0.0.1", "PGSERVICE=other", "PGTARGETSESSIONATTRS=standby", "PGOPTIONS=-c search_path=x"]
)
def test_settings_for_another_database_do_not_reach_it(folder, monkeypatch, setting):
    with EmbeddedPostgres(folder).in_use():
        monkeypatch.setenv("LOADLINE_DATA", str(folder.path))
        monkeypatch.setenv(*setting.split("=", 1))
        assert ask(DataFolder.current(), "SELECT word FROM kept") == ("safe",)
