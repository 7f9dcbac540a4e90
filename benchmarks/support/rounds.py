"""Run contenders in alternating rounds, and compare their figures within each round."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Any

from benchmarks.support.client import Client
from benchmarks.support.closed_loop import Batch, closed_loop
from tests.support.system import System

FRESH, WARM = "loadline", "loadline_warm"
AT_ONCE = 4
ALONE_JOBS = 10
SETTLE_S = 2
"""How long Loadline is given for the work that follows its jobs, before the next contender's round."""
_WARM_UP_JOBS = 24

RunBatch = Callable[..., Batch]
"""Takes the URL, the number of jobs, how many at once, and optionally a pause before each."""


def through_the_api(
    system: System, job: Callable[[Client, str], Awaitable[bool]], url: str, jobs: int, at_once: int, pause_s: float = 0
) -> Batch:
    async def load() -> Batch:
        async with Client(system) as client:
            return await closed_loop(partial(job, client, url), jobs, at_once, pause_s=pause_s)

    return asyncio.run(load())


def in_turn(names: Collection[str], round_number: int) -> list[str]:
    """Return the order of a round, which is the reverse of the round before."""
    return sorted(names, reverse=bool(round_number % 2))


def alternate(
    contenders: Mapping[str, RunBatch], rounds: int, url: str, jobs: int, at_once: int, pause_s: float = 0
) -> dict[str, list[Batch]]:
    """Warm each contender up with one batch, and return the batches of the rounds that follow."""
    for run_batch in contenders.values():
        run_batch(url, min(jobs, max(_WARM_UP_JOBS, 2 * at_once)), at_once)
    batches: dict[str, list[Batch]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in in_turn(contenders, number):
            batches[name].append(contenders[name](url, jobs, at_once, pause_s))
    return batches


def rates(page: str, batches: Mapping[str, list[Batch]]) -> dict[str, Any]:
    figures = {name: [batch.jobs_per_s for batch in results] for name, results in batches.items()}
    failures = {name: sum(batch.failures for batch in results) for name, results in batches.items()}
    return _compare(page, "jobs_per_s", figures) | {f"{page}_failures": failures}


def median_times(what: str, batches: Mapping[str, list[Batch]]) -> dict[str, Any]:
    for name, results in batches.items():
        if failures := sum(batch.failures for batch in results):
            raise RuntimeError(f"{failures} jobs of {name} failed in {what}.")
    times = {name: [1000 * statistics.median(batch.times_s) for batch in results] for name, results in batches.items()}
    return _compare(what, "ms", times)


def _compare(what: str, unit: str, figures: Mapping[str, list[float]]) -> dict[str, Any]:
    """Return each contender's spread, and Loadline's ratios to the others. A ratio is taken within each round."""
    results = {f"{what}_{unit}_{name}": spread(values) for name, values in figures.items()}
    for ours in sorted(figures.keys() & {FRESH, WARM}):
        for name in sorted(figures.keys() - {FRESH, WARM}):
            ratios = [mine / theirs for mine, theirs in zip(figures[ours], figures[name], strict=True)]
            results[ratio_key(what, ours, name)] = spread(ratios)
    return results


def ratio_key(what: str, ours: str, other: str) -> str:
    return f"{what}_{'warm_' if ours == WARM else ''}ratio_to_{other}"


def spread(figures: list[float]) -> dict[str, float]:
    return {"median": statistics.median(figures), "lowest": min(figures), "highest": max(figures)}
