"""The `resume` benchmark: the time from a `kill -9` until the site sees the last interrupted job again."""

import contextlib
import secrets
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from tests.support.fleet import Fleet
from tests.support.servers.sites import Site
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

_HOSTS = ("a", "b")
_JOBS = 2
"""Few enough for one host to have room for all."""


def run(trials: int = 5) -> dict[str, Any]:
    """Kills the only browser of a host, and then every process of one host of two, while jobs run."""
    with Site() as site:
        with System() as system:
            system.cli("allow", site.address)
            browser = [_after_a_browser(system, site) for _ in range(trials)]
        with Fleet() as fleet:
            for name in _HOSTS:
                fleet.start_worker(name)
            fleet.cli("allow", site.address)
            host = [_after_a_host(fleet, site) for _ in range(trials)]
    return {
        f"after_a_{victim}_s": {"median": statistics.median(waits), "highest": max(waits), "each": waits}
        for victim, waits in (("browser", browser), ("host", host))
    }


def _after_a_browser(system: System, site: Site) -> float:
    with _held_jobs(system, site) as attempts:
        group = next(iter(attempts.values()))["group"]
        browser = ProcessRef.of(system.api.get(f"groups/{group}").json()["pids"]["browser"])
        killed_at = time.monotonic()
        browser.find().kill()
        return _seen_again(site, [path for path, attempt in attempts.items() if attempt["group"] == group]) - killed_at


def _after_a_host(fleet: Fleet, site: Site) -> float:
    fleet.wait_ready(*_HOSTS)
    with _held_jobs(fleet.front, site) as attempts:
        name = next(iter(attempts.values()))["host"]
        doomed = fleet.workers[name].processes()
        killed_at = time.monotonic()
        processes.kill(doomed)
        fleet.workers[name].power_off()
        waited = _seen_again(site, [path for path, attempt in attempts.items() if attempt["host"] == name]) - killed_at
    fleet.start_worker(name)
    fleet.wait_ready(name)
    return waited


@contextlib.contextmanager
def _held_jobs(system: System, site: Site) -> Iterator[dict[str, Any]]:
    """Yield the attempts of jobs that wait at the site, by their page's path. New leases take the longest to expire."""
    release, jobs = threading.Event(), {}
    for path in (f"/{secrets.token_hex(4)}" for _ in range(_JOBS)):
        url = site.add(path, lambda _: "<h1>Done</h1>" if release.wait(PATIENCE_S) else None)
        jobs[path] = system.api.post("jobs", json={"url": url, "timeout_s": PATIENCE_S}).json()["id"]
    try:
        until(lambda: all(map(site.visits_to, jobs)), PATIENCE_S)
        yield {path: system.api.get(f"jobs/{job}").json()["attempts"][0] for path, job in jobs.items()}
    finally:
        release.set()
    for job in jobs.values():
        ended = system.api.get(f"jobs/{job}", headers={"Prefer": "wait=100"}).json()
        assert ended["state"] == "succeeded", ended


def _seen_again(site: Site, paths: list[str]) -> float:
    until(lambda: all(len(site.visits_to(path)) > 1 for path in paths), PATIENCE_S)
    return max(site.visits_to(path)[1].at for path in paths)
