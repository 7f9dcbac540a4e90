"""The `approved` benchmark: compare throughput at a measurement's recommended limit with other limits."""

import asyncio
import json
import math
import statistics
import time
from typing import Any

from benchmarks.support.client import Client
from tests.support.servers import known_sites
from tests.support.servers.sites import Site
from tests.support.system import System

_WARM_S = 5
# Each with its objective for p95, in seconds.
_PAGES = {
    "computing": (known_sites.CPU_BOUND, {}, 2),
    "site_of_8": (known_sites.serving_only(8, 1.5), {}, 3),
    "waiting": (known_sites.MOSTLY_WAITING, {"wait_for": "#done"}, 4),
}


def run(load_s: int = 10) -> dict[str, Any]:
    """Measures three classes and approves each one's limit, then loads it through the API at that limit and others."""
    results = {}
    with Site() as site, System() as system:
        for name, (page, options, p95_s) in _PAGES.items():
            job = {"url": site.add(f"/{name}", page), **options}
            policy = {
                "routes": [{"name": "default", "allow_private": [site.address]}],
                "classes": [{"name": name, "representative": job, "objectives": {"p95_s": p95_s}}],
            }
            system.cli("apply", "-", input=json.dumps(policy))
            results[name] = _sweep(system, name, job | {"class": name}, p95_s, load_s)
    return results


def measure_and_approve(system: System, name: str) -> dict[str, Any]:
    report = json.loads(system.cli("measure", name, "--quick", "--yes", "--json", timeout=300).stdout)
    request = system.api.post("limit-requests", json={"measurement": report["id"]}).raise_for_status().json()
    system.api.post(f"limit-requests/{request['id']}/approve", json={}).raise_for_status()
    return report


def force_limit(system: System, limit: int, per_group: int) -> None:
    """Set the limit in SQL, since no command sets one without a measurement."""
    system.sql(
        "UPDATE fleet_limit SET per_host = %s, carried = %s, per_group = %s, ceiling = NULL", [limit, limit, per_group]
    )


def _sweep(system: System, name: str, job: dict[str, Any], p95_s: float, load_s: int) -> dict[str, Any]:
    report = measure_and_approve(system, name)
    approved, job_s = report["recommended_limit"], report["recommendation"]["mean_s"]
    # Warm up: the measurement has left no browser open, and jobs that start cold together stay in lockstep.
    asyncio.run(_load(system, job, approved, job_s, math.ceil(2 * job_s)))
    loads = {approved: asyncio.run(_load(system, job, approved, job_s, load_s))}
    others = {max(1, round(approved * share)) for share in (0.6, 0.85, 1.15, 1.4, 2)} | {approved + 1}
    for limit in sorted(others - {approved}):
        force_limit(system, limit, min(8, limit))
        loads[limit] = asyncio.run(_load(system, job, limit, job_s, load_s))
    within = [rate for rate, slow_s, failures in loads.values() if slow_s <= p95_s and not failures]
    rate, slow_s, failures = loads[approved]
    return {
        "approved": approved,
        "share_of_best": rate / max(within),
        "p95_s": slow_s,
        "objective_s": p95_s,
        "failures": failures,
        "jobs_per_s": {limit: loads[limit][0] for limit in sorted(loads)},
    }


async def _load(system: System, job: dict[str, Any], limit: int, job_s: float, load_s: int) -> tuple[float, float, int]:
    """Keep every slot busy with one caller more than the limit. Return jobs/s, the callers' p95 and the failures."""
    callers, times, failures = limit + 1, [], 0
    since = time.monotonic() + _WARM_S + job_s

    async def caller(client: Client, number: int) -> None:
        nonlocal failures
        await asyncio.sleep(job_s * number / callers)
        while (began := time.monotonic()) < since + load_s:
            failures += (await client.post("screenshot", job)).status != 200
            if since < time.monotonic() < since + load_s:
                times.append(time.monotonic() - began)

    async with Client(system) as client:
        await asyncio.gather(*(caller(client, number) for number in range(callers)))
    return callers / statistics.fmean(times), statistics.quantiles(times, n=20, method="inclusive")[-1], failures
