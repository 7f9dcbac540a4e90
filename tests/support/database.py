"""A pytest plugin that gives each run a data folder of its own, and a real PostgreSQL once a test asks for one.

It is loaded with `-p`, so that the environment is clean before Django reads its settings.
"""

import os
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest
from django.core.management import call_command
from django.db import connection, connections, transaction
from django.test import TransactionTestCase

from controlplane.config.data_folder import DataFolder
from controlplane.launcher.embedded_postgres import EmbeddedPostgres
from tests.support import database_template
from tests.support.servers.aws import AWS_ENV

_MIGRATED = {"django_content_type", "auth_permission"}


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config):
    # LOADLINE_BROWSER describes the machine. Every other setting could point to the developer's own system.
    for name in [name for name in os.environ if name.startswith("LOADLINE_") and name != "LOADLINE_BROWSER"]:
        del os.environ[name]
    folder = Path(tempfile.mkdtemp(prefix="loadline-test-"))
    early_config.add_cleanup(lambda: shutil.rmtree(folder))
    os.environ.update(LOADLINE_DATA=str(folder), LOADLINE_SECRET_KEY=secrets.token_urlsafe(48))
    if "PYTEST_XDIST_WORKER" not in os.environ:
        (folder / "template").mkdir()
        os.environ[database_template.FOLDER_VARIABLE] = str(folder / "template")
    # boto3 must never reach the developer's own cloud, nor look for one.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ENV)
    return (yield)


@pytest.fixture(scope="session")
def django_db_setup(django_test_environment, django_db_blocker):
    """Tests use the server's main database, so a command that a test starts sees what the test has committed."""
    folder = DataFolder.current()
    folder.create()
    database_template.copy_to(folder)
    del connection.settings_dict["OPTIONS"]["options"]  # a test's own transaction idles while its browser works
    with EmbeddedPostgres(folder).in_use(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransactionTestCase, "_fixture_teardown", _delete_rows)
        with django_db_blocker.unblock(), connection.cursor() as cursor:
            # Nothing here outlives a crash. The systems that tests kill have servers of their own, which do sync.
            cursor.execute("ALTER SYSTEM SET synchronous_commit = off")
            cursor.execute("SELECT pg_reload_conf()")
            if not connection.introspection.table_names():
                call_command("migrate", verbosity=0)
        yield
        with django_db_blocker.unblock():
            connections.close_all()
            connection.close_pool()


def _delete_rows(_test):
    """Delete all rows, in place of Django's flush, which recreates every table's files and then every permission."""
    tables = set(connection.introspection.django_table_names(only_existing=True, include_views=False)) - _MIGRATED
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL session_replication_role = replica")  # so that foreign keys impose no order
        cursor.execute("; ".join(f'DELETE FROM "{table}"' for table in sorted(tables)))
