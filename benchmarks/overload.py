"""The `overload` benchmark: whether throughput holds when far more jobs arrive than the system can run."""

import asyncio
import json
import math
import random
import time
from collections import Counter
from typing import Any

from benchmarks.support import pages
from benchmarks.support.client import Client, Response
from benchmarks.support.closed_loop import closed_loop
from tests.support.servers.sites import Site
from tests.support.system import System

_POLICY = """
routes:
  - {name: default, allow_private: ["%s"]}
classes:
  - {name: burst, queue: {max_age_s: %d}}
"""
_MOST_JOBS_PER_S = 1000
_ENDING_S = 120


def run(seconds: int = 60, peak_seconds: int = 30, times: int = 3, queue_age: int = 5) -> dict[str, Any]:
    """Random arrivals at some times the peak rate, which wait for no answer. The peak is measured before and after."""
    with Site() as site, System() as system:
        system.cli("apply", "-", input=_POLICY % (site.address, queue_age))
        job = {"url": site.add("/table", pages.TABLE), "output": "screenshot"}
        return asyncio.run(_measure(system, job, seconds, peak_seconds, times))


async def _measure(system: System, job: dict[str, Any], seconds: int, peak_seconds: int, times: int) -> dict[str, Any]:
    async with Client(system) as client:
        await _peak(system, client, job, peak_seconds / 5)  # to warm up
        before = await _peak(system, client, job, peak_seconds)
        began, cpu_before = time.time(), time.process_time()
        responses = await _open_loop(client, job | {"class": "burst"}, before * times, seconds)
        cpu = (time.process_time() - cpu_before) / (time.time() - began)
        accepted = [json.loads(response.body)["id"] for response, _ in responses if response.status == 202]
        ends = await _ends(system, accepted)
        completed = _succeeded_per_s(system, began, seconds)
        after = await _peak(system, client, job, peak_seconds)
    refusals = [(json.loads(response.body)["code"], took_s) for response, took_s in responses if response.status != 202]
    return {
        "peak_jobs_per_s": {"before": before, "after": after},
        "arrivals_per_s": len(responses) / seconds,
        "completed_jobs_per_s": completed,
        "share_of_peak": {"of_mean": completed / ((before + after) / 2), "of_higher": completed / max(before, after)},
        "refused": dict(Counter(code for code, _ in refusals)),
        "refusal_ms": _percentiles([took_s * 1000 for _, took_s in refusals]),
        "accepted": len(accepted),
        "ended_as": ends,
        "not_ended": len(accepted) - sum(ends.values()),
        "cores_for_generator_and_site": cpu,
    }


async def _peak(system: System, client: Client, job: dict[str, Any], seconds: float) -> float:
    """Return the peak rate of the same job, with every slot taken, as many jobs waiting, and none rejected."""

    async def one() -> bool:
        response = await client.post("jobs", job, Prefer="wait=120")
        assert json.loads(response.body).get("state") == "succeeded", response
        return True

    ((limit,),), began = system.sql("SELECT provisional_limit FROM fleet_host"), time.time()
    await closed_loop(one, math.ceil(seconds * _MOST_JOBS_PER_S), 2 * limit, seconds)
    return _succeeded_per_s(system, began, seconds)


async def _open_loop(client: Client, job: dict[str, Any], per_s: float, seconds: int) -> list[tuple[Response, float]]:
    """Submit at random times. A response is timed from when its request was due, so lateness is counted."""

    async def arrive(due: float) -> tuple[Response, float]:
        return await client.post("jobs", job), time.monotonic() - due

    rng, began, arrivals = random.Random(0), time.monotonic(), []
    for offset in sorted(rng.uniform(0, seconds) for _ in range(round(per_s * seconds))):
        await asyncio.sleep(began + offset - time.monotonic())
        arrivals.append(asyncio.create_task(arrive(began + offset)))
    return await asyncio.gather(*arrivals)


async def _ends(system: System, job_ids: list[str]) -> dict[str, int]:
    query = "SELECT state, count(*) FROM jobs_job WHERE id = ANY(%s::uuid[]) AND finished_at IS NOT NULL GROUP BY 1"
    for _ in range(_ENDING_S):
        await asyncio.sleep(1)
        if sum((ends := dict(system.sql(query, [job_ids]))).values()) == len(job_ids):
            break
    return ends


def _succeeded_per_s(system: System, began: float, seconds: float) -> float:
    query = (
        "SELECT count(*) FROM jobs_job WHERE state = 'succeeded' AND date_part('epoch', finished_at) BETWEEN %s AND %s"
    )
    return system.sql(query, [began, began + seconds])[0][0] / seconds


def _percentiles(values: list[float]) -> dict[str, float]:
    ranks = {"p50": 0.5, "p95": 0.95, "highest": 1} if values else {}
    return {name: sorted(values)[math.ceil(rank * len(values)) - 1] for name, rank in ranks.items()}
