"""The SQL of backups and restores that the ORM cannot express: catalogs, COPY, DDL and session settings."""

from collections.abc import Iterable

from django.db import connection
from psycopg.sql import SQL, Composed, Identifier

# For each kind, its latest events. With a plain `=`, PostgreSQL may scan the whole log by id in search of a rare kind.
RECENT_EVENTS = """
    SELECT id, recent.kind, data::json,
        extract(epoch FROM statement_timestamp() - (data ->> 'as_of')::timestamptz)::float
    FROM unnest(%s::text[]) AS wanted (kind), LATERAL (
        SELECT * FROM core_event WHERE kind = ANY(ARRAY[wanted.kind]) ORDER BY kind DESC, id DESC LIMIT 100) recent
    ORDER BY id DESC
"""

# Dumping and loading tables.
SET_KNOWN_SETTINGS = """
    SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS wanted (name, value)
    JOIN pg_settings USING (name)
"""
BEGIN_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
LOCK_TABLES = "LOCK TABLE {} IN ACCESS SHARE MODE"
COLUMNS_WITH_SEQUENCES = """
    SELECT attname, pg_sequence_last_value(pg_get_serial_sequence(attrelid::regclass::text, attname))
    FROM pg_attribute
    WHERE attrelid = quote_ident(%s)::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
    ORDER BY attnum
"""
FOREIGN_KEY_STATEMENTS = """
    SELECT format('ALTER TABLE %%s DROP CONSTRAINT %%I', conrelid::regclass, conname),
        format('ALTER TABLE %%s ADD CONSTRAINT %%I %%s', conrelid::regclass, conname, pg_get_constraintdef(oid))
    FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 AND conrelid = quote_ident(%s)::regclass
"""
PING = "SELECT"
COPY_OUT = "COPY (SELECT {} FROM {}) TO STDOUT"
COPY_IN = "COPY {} ({}) FROM STDIN"
TRUNCATE = "TRUNCATE {}"
DISABLE_TRIGGERS = "ALTER TABLE {} DISABLE TRIGGER USER"
ENABLE_TRIGGERS = "ALTER TABLE {} ENABLE TRIGGER USER"
ANALYZE = "ANALYZE {}"
SET_SEQUENCE = "SELECT setval(pg_get_serial_sequence(quote_ident(%s), %s), %s)"

# The restore's journal. Its first row has the storage's marker and the database's objects, and the others have keys.
_JOURNAL = "loadline_unfinished_restore"
JOURNAL_EXISTS = f"SELECT to_regclass('{_JOURNAL}') IS NOT NULL"
CREATE_JOURNAL = f"CREATE TABLE {_JOURNAL} (id serial PRIMARY KEY, mark uuid, there_before text[], keys text[])"
DROP_JOURNAL = f"DROP TABLE {_JOURNAL}"
INSERT_JOURNAL_START = f"INSERT INTO {_JOURNAL} (mark, there_before) VALUES (%s, %s)"
INSERT_JOURNAL_KEYS = f"INSERT INTO {_JOURNAL} (keys) VALUES (%s)"
JOURNAL_START = f"SELECT mark, there_before FROM {_JOURNAL} WHERE mark IS NOT NULL"
JOURNAL_KEYS_AFTER = f"SELECT id, keys FROM {_JOURNAL} WHERE id > %s AND mark IS NULL ORDER BY id LIMIT 100"
SCHEMA_OBJECTS = """
    SELECT object.type, object.identity
    FROM pg_depend own, pg_identify_object(own.classid, own.objid, 0) AS object
    WHERE own.refclassid = 'pg_namespace'::regclass AND own.refobjid = to_regnamespace(quote_ident(current_schema()))
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (own.classid, own.objid, 'e'))
    ORDER BY object.identity
"""
DROP_OBJECT = "DROP {type} IF EXISTS {identity} CASCADE"  # filled with a row of SCHEMA_OBJECTS


def compose(template: str, *name_lists: Iterable[str]) -> Composed:
    """Fill each `{}` with a comma-separated list of quoted identifiers."""
    return SQL(template).format(*(SQL(", ").join(map(Identifier, names)) for names in name_lists))


def run(statement: str | Composed, *values: object) -> list[tuple]:
    """Execute a statement directly on the psycopg connection, and return its rows if it has any."""
    connection.ensure_connection()
    cursor = connection.connection.execute(statement, values or None)
    return cursor.fetchall() if cursor.description else []
