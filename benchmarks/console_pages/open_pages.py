"""Measure what open live pages cost a busy fleet, and how soon they show a change."""

import asyncio
import gzip
import itertools
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import psutil

from benchmarks.console_pages.visitor import Arrival, Visitor
from benchmarks.support.client import Client
from benchmarks.support.closed_loop import Batch, closed_loop
from tests.support.system import System

_AT_ONCE = 4
_WARM_S = 4
"""Long enough for newly opened pages to use up their initial rendering budget."""
_QUIET_S = 2.3
_JOBS, _REGIONS = "/admin/jobs/job/", "/admin/policies/region/"
_OF_FIFTY = {
    _JOBS: 10,
    _REGIONS: 1,
    "/admin/": 14,
    "/admin/fleet/host/map/": 4,
    "/admin/fleet/host/": 2,
    f"{_JOBS}?state=failed": 2,
    f"{_JOBS}?state=running": 1,
    "/admin/core/event/": 2,
}
_JOB_PAGES = 4


class _Round(NamedTuple):
    batch: Batch
    cpu_ms_per_s: dict[str, float]
    delays_s: dict[str, list[float]]
    renderings_per_s: dict[str, float]


def _spread(system: System, visitor: Visitor) -> Iterator[str]:
    """Yield a realistic mix of pages: mostly the overview, the jobs and the hosts, then single jobs and other pages."""
    for turn in range(max(_OF_FIFTY.values())):
        yield from (address for address, count in _OF_FIFTY.items() if turn < count)
    jobs = system.api.get("jobs").raise_for_status().json()["results"]
    yield from (f"{_JOBS}{job['id']}/" for job in jobs[:_JOB_PAGES])
    yield from (address for address in visitor.sidebar() if address not in _OF_FIFTY and visitor.open(address).is_live)


def _cpu_s(system: System) -> dict[str, float]:
    postgres = system.part("postgres")
    database = sum(postgres.cpu_times()[:4])  # with its children that have ended
    for child in postgres.children():
        with suppress(psutil.NoSuchProcess):
            database += sum(child.cpu_times()[:2])
    return {"web": sum(system.part("web").cpu_times()[:2]), "database": database}


def _delays_s(changes: list[tuple[str, float]], arrivals: list[Arrival], shown: str) -> list[float]:
    """Return each change's delay until the page showed it or a later one. A list has room only for the latest."""
    numbers = {name: number for number, (name, _) in enumerate(changes)}
    delays: list[float] = []
    for at, packed in arrivals:
        names = re.findall(shown, gzip.decompress(packed).decode())
        latest = max((numbers.get(name, -1) for name in names), default=-1)
        delays += [at - made for _, made in changes[len(delays) : latest + 1]]
    # A change that never arrived counts with its age.
    return delays + [time.time() - made for _, made in changes[len(delays) :]]


async def _add_regions(client: Client, added: list[tuple[str, float]]) -> None:
    while True:
        added.append((name := f"{len(added):04}-{uuid4().hex[:8]}", time.time()))
        assert (await client.post("regions", {"name": name})).status == 201
        await asyncio.sleep(_QUIET_S)


async def _round(system: System, url: str, pages: list[tuple[Visitor, str]], round_s: int) -> _Round:
    arrivals: list[list[Arrival]] = [[] for _ in pages]
    regions: list[tuple[str, float]] = []
    async with Client(system) as client, asyncio.TaskGroup() as group:
        load = partial(closed_loop, partial(client.screenshot, url), sys.maxsize, _AT_ONCE)
        tasks = [
            group.create_task(who.keep_open(at, received)) for (who, at), received in zip(pages, arrivals, strict=True)
        ]
        while not all(arrivals):
            await asyncio.sleep(0.1)
        await load(_WARM_S)
        adding = group.create_task(_add_regions(client, regions))
        began, before = time.time(), _cpu_s(system)
        batch = await load(round_s)
        ended, after = time.time(), _cpu_s(system)
        adding.cancel()
        await load(_WARM_S if pages else 0)  # so that the last changes arrive under the same load
        for task in tasks:
            task.cancel()
    submitted = "SELECT id::text, date_part('epoch', created_at) FROM jobs_job WHERE created_at > to_timestamp(%s)"
    jobs = system.sql(f"{submitted} AND trial_host_id IS NULL ORDER BY created_at", [began])
    system.sql("DELETE FROM policies_region WHERE name = ANY(%s)", [[name for name, _ in regions]])
    delays, rates = defaultdict(list), {}
    for (_, address), received in zip(pages, arrivals, strict=True):
        rates[address] = sum(began < arrival.at < ended for arrival in received) / (ended - began)
        if address == _JOBS:
            every = _delays_s(jobs, received, r"[0-9a-f]{8}-[0-9a-f-]{27}")
            delays["busy"] += [delay for delay, (_, made) in zip(every, jobs, strict=True) if made < ended]
        elif address == _REGIONS:
            delays["quiet"] += _delays_s(regions, received, r"\d{4}-[0-9a-f]{8}")
    return _Round(batch, {name: 1000 * (after[name] - before[name]) / (ended - began) for name in after}, delays, rates)


def measure(system: System, url: str, visitors: list[Visitor], count: int, pairs: int, round_s: int) -> dict[str, Any]:
    addresses = itertools.islice(itertools.cycle(_spread(system, visitors[0])), count)
    # In order of address, so that the readers of a page are different users.
    pages = list(zip(itertools.cycle(visitors), sorted(addresses)))
    rounds: dict[str, list[_Round]] = {"open": [], "closed": []}
    for number in range(pairs):
        for name in sorted(rounds, reverse=bool(number % 2)):
            rounds[name].append(asyncio.run(_round(system, url, pages if name == "open" else [], round_s)))
    rates = {name: [result.batch.jobs_per_s for result in results] for name, results in rounds.items()}
    ratios = [opened / closed for opened, closed in zip(rates["open"], rates["closed"], strict=True)]
    delays = {
        kind: [delay for result in rounds["open"] for delay in result.delays_s[kind]] for kind in ("busy", "quiet")
    }
    updates = {at: statistics.fmean(result.renderings_per_s[at] for result in rounds["open"]) for _, at in pages}
    return {
        **{f"{name}_jobs_per_s": values for name, values in rates.items()},
        "ratio": {"median": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)},
        "failures": {name: sum(result.batch.failures for result in results) for name, results in rounds.items()},
        **{
            f"{name}_cpu_ms_per_s": {
                part: statistics.median(result.cpu_ms_per_s[part] for result in results) for part in ("web", "database")
            }
            for name, results in rounds.items()
        },
        **{
            f"{kind}_page_delay_s": {"p50": statistics.median(values), "worst": max(values)}
            for kind, values in delays.items()
            if values
        },
        "updates_per_s": {address: rate for address, rate in updates.items() if rate},
    }
