"""Migrate the database to this version of Loadline, or check that it is already at this version."""

import contextlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator

from django.apps import apps
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from apps.configuration.backups import unfinished_restore
from apps.core.db import connections, pooler_check
from apps.core.errors import Conflict, DatabaseNotSetUp
from apps.core.models import Installation
from apps.policies import admin_password

_ADVISORY_LOCK_ID = int.from_bytes(b"loadline")


def prepare() -> None:
    """Migrate the database and create the first records."""
    with migration_lock():
        _require_no_unfinished_restore()
        if has_pending_migrations():
            if sys.stderr.isatty():
                print("Preparing the database.", file=sys.stderr)
            with connections.no_query_timeout():
                call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        if Installation.objects.exists():
            admin_password.set_from_environment()
        else:
            from apps.configuration.bootstrap import bootstrap  # noqa: PLC0415 (it imports most of the apps)

            bootstrap()


def require_current() -> None:
    """Raise an error unless the database is set up, fully migrated and not in the middle of a restore."""
    with checked_connection():
        # Try without the lock first: a host that is cut off while holding it would block every other host.
        if not has_pending_migrations() and Installation.objects.exists() and not unfinished_restore.exists():
            return
    with migration_lock():  # web may be migrating
        _require_no_unfinished_restore()
        if Installation._meta.db_table not in connection.introspection.table_names():
            raise DatabaseNotSetUp
        if has_pending_migrations():
            raise Conflict(
                "The database's schema is older than this Loadline. "
                "Start this version's `loadline web` to upgrade it, or install the fleet's version here."
            )
        if not Installation.objects.exists():
            raise DatabaseNotSetUp


def _require_no_unfinished_restore() -> None:
    if unfinished_restore.exists():
        raise Conflict("A restore into this system was cut off. Run `loadline restore` again.")


def has_pending_migrations() -> bool:
    """Return true if migrations are pending. Raise Conflict if the database is from a newer version."""
    if MigrationRecorder(connection).applied_migrations().keys() == set(_list_migration_files()):
        return False  # the usual case, which needs no migration to be imported
    executor = MigrationExecutor(connection)
    loader = executor.loader
    replaced = {old for migration in loader.replacements.values() for old in migration.replaces}
    if unknown := sorted(loader.applied_migrations.keys() - loader.disk_migrations.keys() - replaced):
        raise Conflict(f"The database is from a newer Loadline (it has {'.'.join(unknown[0])}). Upgrade this one.")
    return bool(executor.migration_plan(loader.graph.leaf_nodes()))


def _list_migration_files() -> Iterator[tuple[str, str]]:
    for app in apps.get_app_configs():
        package, _ = MigrationLoader.migrations_module(app.label)
        if package and (spec := importlib.util.find_spec(package)):
            yield from ((app.label, module.name) for module in pkgutil.iter_modules(spec.submodule_search_locations))


@contextlib.contextmanager
def checked_connection() -> Iterator[None]:
    """Refuse an unsuitable pooler, and close the connection afterwards: the command may fork or turn on the pool."""
    pooler_check.require_session_mode()
    with contextlib.closing(connection):
        yield


@contextlib.contextmanager
def migration_lock() -> Iterator[None]:
    """Hold the advisory lock that serialises migrations and restores."""
    # The lock has its own connection, so it is held whatever a migration does to Django's.
    parameters = connection.get_connection_params()
    with checked_connection(), connections.Connection.connect(**parameters, autocommit=True) as holder:
        holder.query_timeout_s = None  # another process may hold the lock for a long migration
        holder.execute("SET idle_session_timeout = 0")
        holder.execute("SELECT pg_advisory_lock(%s)", [_ADVISORY_LOCK_ID])
        yield
