"""Dump and load tables in COPY's text format, which every version of PostgreSQL reads."""

import contextlib
import select
import zlib
from collections.abc import Generator, Iterable, Iterator

from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from pydantic import BaseModel

from apps.configuration import sql
from apps.configuration.backups.archive import CHUNK_BYTES, BackupDamaged, BackupTooNew

Migration = tuple[str, str]
_TIMEOUTS = ("statement", "lock", "transaction", "idle_session", "idle_in_transaction_session")
_SESSION_SETTINGS = {
    **{f"{name}_timeout": "0" for name in _TIMEOUTS},
    # The text of a value must not depend on either server's configuration.
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "row_security": "off",
    # With timeouts off, only keepalives release the locks of a client that has died.
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
}


class TableSchema(BaseModel):
    columns: list[str]
    sequences: dict[str, int]
    """The last value of each column's sequence."""


def configure_session() -> None:
    """Turn off this connection's timeouts and fix its output formats. Settings that the server lacks are skipped."""
    sql.run(sql.SET_KNOWN_SETTINGS, list(_SESSION_SETTINGS), list(_SESSION_SETTINGS.values()))


def get_table_names() -> list[str]:
    """Return the tables of all installed models. `django_migrations` is left out: migrating rebuilds it."""
    return sorted(connection.introspection.django_table_names(only_existing=True, include_views=False))


@contextlib.contextmanager
def snapshot() -> Iterator[None]:
    lock = sql.compose(sql.LOCK_TABLES, get_table_names())
    with transaction.atomic():
        sql.run(sql.BEGIN_SNAPSHOT)
        sql.run(lock)  # blocks no writes. Without it, a table that a migration rewrote meanwhile would read as empty
        yield


def describe(name: str) -> TableSchema:
    columns = dict(sql.run(sql.COLUMNS_WITH_SEQUENCES, name))
    sequences = {column: last_value for column, last_value in columns.items() if last_value is not None}
    return TableSchema(columns=list(columns), sequences=sequences)


def get_applied_migrations() -> list[Migration]:
    return sorted(MigrationRecorder(connection).applied_migrations())


class TableDump:
    """A table's rows as compressed COPY text."""

    def __init__(self, name: str, table: TableSchema) -> None:
        self._statement = sql.compose(sql.COPY_OUT, table.columns, [name])
        self.rows = 0

    def content(self) -> Generator[bytes, None, None]:
        compressor, text = zlib.compressobj(1), bytearray()
        with connection.connection.cursor() as cursor:
            with cursor.copy(self._statement) as copy:
                for row in copy:
                    text += row
                    if len(text) >= CHUNK_BYTES:
                        yield compressor.compress(text)
                        text.clear()
            self.rows = cursor.rowcount
        yield compressor.compress(text) + compressor.flush()


def require_known_migrations(applied: Iterable[Migration], version: str) -> None:
    loader = MigrationLoader(None)
    replaced = {old for migration in loader.replacements.values() for old in migration.replaces}
    if unknown := sorted(set(applied) - loader.disk_migrations.keys() - replaced):
        raise BackupTooNew(
            f"The backup is from a newer Loadline, {version}, with {'.'.join(unknown[0])}. Upgrade this one."
        )


def build_schema(applied: Iterable[Migration]) -> None:
    """Apply exactly the given migrations to an empty database."""
    executor, wanted = MigrationExecutor(connection), set(applied)
    loader = executor.loader
    for key, squashed in loader.replacements.items():
        if wanted >= set(squashed.replaces):
            wanted = wanted - set(squashed.replaces) | {key}
    if not wanted <= loader.graph.nodes.keys():  # the backup has only some of the migrations that were later squashed
        loader.replace_migrations = False  # type: ignore[attr-defined]
        loader.build_graph()
        for key, squashed in loader.replacements.items():
            if key in wanted and set(squashed.replaces) <= loader.graph.nodes.keys():
                wanted = wanted - {key} | set(squashed.replaces)
    full_plan = executor.migration_plan(loader.graph.leaf_nodes(), clean_start=True)
    executor.migrate(sorted(wanted), [step for step in full_plan if (step[0].app_label, step[0].name) in wanted])


@contextlib.contextmanager
def bulk_load(tables: Iterable[str]) -> Iterator[None]:
    """Empty the tables, and turn off their foreign keys and triggers while they are loaded."""
    tables = list(tables)
    # Drop the foreign keys and add them again: deferring them would queue a check for every row in memory.
    foreign_keys = [statements for table in tables for statements in sql.run(sql.FOREIGN_KEY_STATEMENTS, table)]
    for drop, _ in foreign_keys:
        sql.run(drop)
    sql.run(sql.compose(sql.TRUNCATE, tables))  # removes rows that migrations inserted, which the backup also has
    for table in tables:
        sql.run(sql.compose(sql.DISABLE_TRIGGERS, [table]))
    yield
    for table in tables:
        sql.run(sql.compose(sql.ENABLE_TRIGGERS, [table]))
    sql.run(sql.compose(sql.ANALYZE, tables))
    for _, add in foreign_keys:
        sql.run(add)


def load(name: str, table: TableSchema, content: Iterable[bytes]) -> int:
    """Load a table's rows and sequences, and return the number of rows."""
    decompressor = zlib.decompressobj()
    with connection.connection.cursor() as cursor:
        with cursor.copy(sql.compose(sql.COPY_IN, [name], table.columns)) as copy:
            for compressed in content:
                while text := decompressor.decompress(compressed, CHUNK_BYTES):
                    copy.write(text)
                    compressed = decompressor.unconsumed_tail
                    _wait_until_sent()
        rows: int = cursor.rowcount
    if not decompressor.eof:
        raise BackupDamaged(f"the rows of {name} are not whole")
    for column, last in table.sequences.items():
        sql.run(sql.SET_SEQUENCE, name, column, last)
    return rows


def _wait_until_sent() -> None:
    """Flush libpq's buffer, which grows without bound while the server is slower than the client."""
    pgconn = connection.connection.pgconn
    while pgconn.flush():
        if select.select([pgconn.socket], [pgconn.socket], [])[0]:
            pgconn.consume_input()  # the server may be blocked on sending a notice
