"""The `web-limits` benchmark: web's threads and memory with many waiting clients, and with many large bodies."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from tests.support.system import System
from tests.support.waiting import until
from tests.support.web import PAGE, Web, count_statuses, large_requests, readable, stopped_system, upload

_HOLD_S = 15
_REST_S = 5
_PATIENCE_S = 600


def run(waiting_clients: int = 5000, large_bodies: int = 20, body_mb: int = 45) -> dict[str, Any]:
    """Web's threads and resident memory under waiting clients, and under large bodies sent at once. Needs Linux."""
    if not psutil.LINUX:
        raise SystemExit("Only Linux reports a process's peak memory.")
    with stopped_system() as system:
        results = {"waiting": _waiting(system, waiting_clients)}
        for name, request in large_requests(body_mb).items():
            results[f"bodies_{name}"] = _bodies(system, request, large_bodies)
        return results


def _waiting(system: System, clients: int) -> dict[str, Any]:
    """Each client asks for a screenshot. No worker runs, so they wait until they hang up."""
    with Web(system) as web, web.thread_counts() as threads:
        idle_mb = web.memory_mb()
        connections = [web.post("screenshot", PAGE) for _ in range(clients)]
        until(lambda: web.count_jobs() + len(readable(connections)) >= clients, _PATIENCE_S)
        cpu_s = sum(web.process.cpu_times()[:2])
        time.sleep(_HOLD_S)
        cpu_percent = 100 * (sum(web.process.cpu_times()[:2]) - cpu_s) / _HOLD_S
        result = {
            "held": clients - len(readable(connections)),
            "healthz": web.probe("healthz"),
            "most_threads": max(threads),
            "idle_mb": round(idle_mb),
            "peak_mb": round(web.peak_memory_mb()),
            "cpu_percent_while_waiting": round(cpu_percent),
        }
        web.hang_up()
        until(lambda: not web.count_jobs(), _PATIENCE_S)
        time.sleep(_REST_S)
        return result | {"afterwards_mb": round(web.memory_mb())}


def _bodies(system: System, request: tuple[str, str, bytes], count: int) -> dict[str, Any]:
    with Web(system) as web, web.thread_counts() as threads, ThreadPoolExecutor(count) as senders:
        sending = [senders.submit(upload, web, *request) for _ in range(count)]
        statuses = count_statuses(future.result() for future in sending)
        time.sleep(_REST_S)
        system.sql("TRUNCATE jobs_jobinput CASCADE")  # or the database would grow by a gigabyte for each form
        return {
            "statuses": {f"http_{status}": number for status, number in statuses.items()},
            "most_threads": max(threads),
            "peak_mb": round(web.peak_memory_mb()),
            "afterwards_mb": round(web.memory_mb()),
        }
