"""The `memory` benchmark: whether Loadline's own processes grow with use, on default settings."""

import asyncio
from functools import partial
from typing import Any

import psutil

from benchmarks.support import pages, usage
from benchmarks.support.client import Client
from benchmarks.support.closed_loop import closed_loop
from tests.support.servers.sites import Site
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

_OURS = ("launcher", "web", "agent", "cluster", "workers", "drivers")
"""A role with no process, such as "drivers" while no job needs Playwright, is reported as 0."""
_APART = ("browsers", "database")
_AT_ONCE = 4
_EARLY = 20


def run(first_job: int = 500, last_job: int = 5000) -> dict[str, Any]:
    """PSS at rest after the first job, around every as many again, and after the last. Needs Linux."""
    if not psutil.LINUX:
        raise SystemExit("Only Linux reports PSS.")
    marks = sorted({first_job, *range(first_job, last_job, first_job), last_job})
    # A group is at its largest just before it retires, and the marks above may all miss that.
    marks = sorted({*marks, *(mark - _EARLY for mark in marks if mark - _EARLY > first_job)})
    with Site() as site, System() as system:
        system.cli("allow", site.address)
        url, samples, failures = site.add("/note", pages.NOTE), {}, 0
        for done, mark in zip([0, *marks], marks, strict=False):
            failures += asyncio.run(_screenshots(system, url, mark - done))
            until(lambda: _is_settled(system), PATIENCE_S)
            samples[mark] = usage.megabytes(usage.parts(system))
        ((retired,),) = system.sql("SELECT count(*) FROM fleet_group WHERE state = 'closed'")
    ours = {mark: sum(sample[part] for part in _OURS) for mark, sample in samples.items()}
    first, last = marks[0], marks[-1]
    return {
        **{f"{part}_mb": {f"job_{mark}": samples[mark][part] for mark in (first, last)} for part in _OURS + _APART},
        "ours_mb": {f"job_{mark}": total for mark, total in ours.items()},
        # A group retires by its count of jobs, so the last sample may well be of a new worker.
        "growth_percent": {
            "at_the_end": 100 * (ours[last] / ours[first] - 1),
            "highest": 100 * (max(ours.values()) / ours[first] - 1),
        },
        "groups_retired": retired,
        "failures": failures,
    }


async def _screenshots(system: System, url: str, jobs: int) -> int:
    async with Client(system) as client:
        return (await closed_loop(partial(client.screenshot, url), jobs, _AT_ONCE)).failures


def _is_settled(system: System) -> bool:
    """Return true if no group is starting or closing."""
    return system.sql("SELECT DISTINCT state, reason FROM fleet_group WHERE state <> 'closed'") == [("active", "")]
