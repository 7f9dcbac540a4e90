"""A real PostgreSQL standby, which a test can promote."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import psycopg

from controlplane.config.data_folder import DataFolder
from controlplane.launcher.embedded_postgres import EmbeddedPostgres
from tests.support import database_template


def run_sql(database, statement):
    """Run the statement on the embedded PostgreSQL of the data folder `database`, and return its rows."""
    with psycopg.connect(host=str(database.sockets), user="loadline", dbname="postgres", autocommit=True) as server:
        cursor = server.execute(statement)
        return cursor.fetchall() if cursor.description else []


@contextlib.contextmanager
def standby(stopped_primary=None):
    """Run a server in recovery from a copy of that data folder's cluster, or of an empty system. Yield its folder."""
    with tempfile.TemporaryDirectory(prefix="ll-db-", dir="/tmp") as name:
        database = DataFolder(Path(name).resolve())
        database.create()
        if stopped_primary:
            shutil.copytree(stopped_primary.path / "postgres", database.path / "postgres")
        else:
            database_template.copy_to(database)
        (database.path / "postgres" / "standby.signal").touch()
        with EmbeddedPostgres(database).in_use():
            assert run_sql(database, "SELECT pg_is_in_recovery()") == [(True,)]
            yield database


def promote(database):
    assert run_sql(database, "SELECT pg_promote()") == [(True,)]
