"""Fill a system with finished or queued jobs, by copying the rows of one real job."""

from tests.support.system import System

_BATCH = 100_000
_JOBS_A_GROUP = 1000
ERROR_CODE = "http_error"
"""The error of one job in fifty."""

# In order, and spread over the whole range as random ids are. Random ones would take several times as long to index.
_ID = "(lpad(to_hex(n * (4294967295 / {total})), 8, '0') || substr(md5(n::text), 9))::uuid"
_FAILS = "n % 50 = 0"


def _copy(system: System, table: str, source: str, first: int, last: int, **values: str) -> None:
    """Insert a copy of the row that `source` selects for each `n`. A new column needs no change here."""
    described = "SELECT column_name FROM information_schema.columns WHERE table_name = %s AND is_generated = 'NEVER'"
    columns = {name: f'source."{name}"' for (name,) in system.sql(described, [table]) if name != "id"} | values
    names = ", ".join(f'"{name}"' for name in columns)
    # The checks of foreign keys would take most of the time, but the triggers that tally the queue must run.
    role = "origin" if "is_behind" in values else "replica"
    system.sql(
        f"SET session_replication_role = {role}; SET synchronous_commit = off; "
        f"INSERT INTO {table} ({names}) SELECT {', '.join(columns.values())} "
        f"FROM (SELECT * FROM {table} WHERE {source} OFFSET 0) AS source, "
        f"generate_series({first}::bigint, {last}) AS n ORDER BY n"
    )


def fill(system: System, like: str, total: int) -> None:
    """Insert one job a second up to now, each with an attempt, a lease and three events. Their content has expired."""
    [(now, attempt, group)] = system.sql("SELECT now(), id, group_id FROM jobs_attempt WHERE job_id = %s", [like])
    job_id, groups = _ID.format(total=total), total // _JOBS_A_GROUP + 1
    began = f"'{now}'::timestamptz - ({total} - n + 1) * interval '1 s'"
    ended = f"{began} + interval '0.7 s'"
    error_code = f"CASE WHEN {_FAILS} THEN '{ERROR_CODE}' ELSE '' END"
    error = f"""'{{"kind": "application", "code": "{ERROR_CODE}", "message": "The site answered 500."}}'"""
    state = f"CASE WHEN {_FAILS} THEN 'failed' ELSE 'succeeded' END"
    first_attempt, first_group = _reserve(system, "jobs_attempt", total), _reserve(system, "fleet_group", groups)
    attempt_id, group_id = f"{first_attempt} + n", f"{first_group} + 1 + n / {_JOBS_A_GROUP}"
    closed = {"state": "'closed'", "closed_at": "now()"}
    _copy(system, "fleet_group", f"id = {group}", 1, groups, id=f"{first_group} + n", **closed)
    copies = {
        ("jobs_job", f"id = '{like}'"): {
            "id": job_id,
            "idempotency_key": f"CASE WHEN source.idempotency_key = '' THEN '' ELSE {job_id}::text END",
            "state": state,
            "error_code": error_code,
            "error": f"CASE WHEN {_FAILS} THEN {error} ELSE source.error END",
            "finished_at": ended,
            **dict.fromkeys(["created_at", "queued_at", "due_at"], began),
            **dict.fromkeys(["artifacts_removed", "diagnostics_removed", "input_removed"], "true"),
        },
        ("jobs_attempt", f"id = {attempt}"): {
            "id": attempt_id,
            "job_id": job_id,
            "group_id": group_id,
            "started_at": began,
            "finished_at": ended,
            "error_code": error_code,
        },
        ("jobs_lease", f"attempt_id = {attempt}"): {
            "attempt_id": attempt_id,
            "job_id": job_id,
            "group_id": group_id,
            **dict.fromkeys(["ended_at", "released_at"], ended),
        },
        ("core_event", f"subject = '{like}'"): {
            "subject": f"{job_id}::text",
            "at": began,
            "kind": f"CASE WHEN source.kind = 'job.succeeded' THEN 'job.' || {state} ELSE source.kind END",
        },
    }
    for first in range(1, total + 1, _BATCH):
        for (table, source), values in copies.items():
            _copy(system, table, source, first, min(first + _BATCH - 1, total), **values)
    system.sql("VACUUM ANALYZE")


def queue(system: System, like: str, count: int, *, is_behind: bool = False) -> None:
    """Insert more queued jobs, right after one that was really submitted."""
    job_id = f"md5('{like}' || n)::uuid"
    times = {name: f"source.{name} + n * interval '1 microsecond'" for name in ("created_at", "queued_at", "due_at")}
    own = {"id": job_id, "idempotency_key": f"{job_id}::text", "is_behind": str(is_behind)}
    _copy(system, "jobs_job", f"id = '{like}'", 1, count, **own, **times)
    _copy(system, "jobs_jobinput", f"job_id = '{like}'", 1, count, job_id=job_id)
    _copy(system, "core_event", f"subject = '{like}'", 1, count, subject=f"{job_id}::text")


def restore_content(system: System, like: str, count: int) -> None:
    """Give the newest jobs of the history an input and an artifact again, with a file."""
    newest = f"SELECT id FROM jobs_job WHERE input_removed ORDER BY created_at DESC LIMIT {count}"
    system.sql(
        f"""
        WITH job AS (
            UPDATE jobs_job SET artifacts_removed = false, diagnostics_removed = false, input_removed = false
            WHERE id IN ({newest}) RETURNING id
        ), input AS (
            INSERT INTO jobs_jobinput (job_id, wrapped_key, encrypted_work, terms, acts)
            SELECT job.id, wrapped_key, encrypted_work, terms, acts FROM job, jobs_jobinput WHERE job_id = '{like}')
        INSERT INTO jobs_artifact (job_id, name, purpose, content_type, bytes, key)
        SELECT job.id, name, purpose, content_type, bytes, 'history/' || job.id
        FROM job, jobs_artifact WHERE job_id = '{like}'
        """
    )
    (system.data / "artifacts" / "history").mkdir()
    for (key,) in system.sql("SELECT key FROM jobs_artifact WHERE key LIKE 'history/%'"):
        (system.data / "artifacts" / key).write_bytes(b"simulated")
    system.sql("VACUUM ANALYZE")


def _reserve(system: System, table: str, count: int) -> int:
    """Reserve `count` ids from the table's sequence, and return the id before the first."""
    sequence = f"pg_get_serial_sequence('{table}', 'id')"
    return int(system.sql(f"SELECT setval({sequence}, nextval({sequence}) + {count})")[0][0]) - count
