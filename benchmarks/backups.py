"""The `backups` benchmark: the size, time and memory of a backup and a restore, and the backup's effect on jobs."""

import contextlib
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.support import history
from tests.support.system import System

_FILE_BYTES = 50_000
_ARTIFACTS = """
    INSERT INTO jobs_artifact (job_id, name, purpose, content_type, bytes, key)
    SELECT id, 'more.png', 'step', 'image/png', %s, left(id::text, 2) || '/' || id FROM jobs_job LIMIT %s RETURNING key
"""


def _job(system: System) -> tuple[str, float]:
    began = time.monotonic()
    job = system.api.post("jobs", json={"html": "<h1>A</h1>"}, headers={"Prefer": "wait=60"}).json()
    assert job["state"] == "succeeded", job
    return job["id"], time.monotonic() - began


def _timed(system: System, *arguments: object) -> dict[str, Any]:
    began, process = time.monotonic(), system.spawn(*arguments, "--json")
    watched, peak, cpu_s = psutil.Process(process.pid), 0, 0.0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak, cpu_s = max(peak, watched.memory_info().rss), sum(watched.cpu_times()[:2])
        time.sleep(0.05)
    assert process.returncode == 0, system.output_of(process)
    result = json.loads(next(line for line in system.output_of(process).splitlines() if line.startswith("{")))
    counts = {name: result[name] for name in ("rows", "files", "bytes") if name in result}
    return {"seconds": time.monotonic() - began, "own_cpu_s": cpu_s, "peak_rss_mb": peak / 10**6, **counts}


def _spread(seconds: list[float]) -> dict[str, float]:
    return {"jobs": len(seconds), "median_s": statistics.median(seconds), "longest_s": max(seconds)}


def run(stored_jobs: int = 150_000, stored_files: int = 10_000) -> dict[str, Any]:
    """Backs up a system with a long history while it runs one job after another, and restores it."""
    env = {"LOADLINE_BACKUP_PASSPHRASE": "the benchmark's passphrase"}
    with System(env=env) as old, System(env=env, up=False) as new, ThreadPoolExecutor(1) as pool:
        history.fill(old, _job(old)[0], stored_jobs)
        for (key,) in old.sql(_ARTIFACTS, [_FILE_BYTES, stored_files]):
            (path := old.data / "artifacts" / key).parent.mkdir(exist_ok=True)
            path.write_bytes(os.urandom(_FILE_BYTES))
        [(database_bytes,)] = old.sql("SELECT pg_database_size(current_database())")
        before, during = [_job(old)[1] for _ in range(20)], []
        backup = pool.submit(_timed, old, "backup", old.root / "backup", "--without-browsers")
        while not backup.done():
            during.append(_job(old)[1])
        assert old.stop() == 0
        return {
            "database_mb": database_bytes / 10**6,
            "backup": backup.result(),
            "jobs_before": _spread(before),
            "jobs_during": _spread(during),
            "restore": _timed(new, "restore", old.root / "backup"),
        }
