"""The `speed` benchmark: Loadline through its HTTP API, against the scripts and libraries that could replace it."""

import asyncio
import json
import math
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import psutil

from benchmarks import approved_limit
from benchmarks.contenders import launch
from benchmarks.contenders.launch import BARE_LOOP, BROWSER_PER_JOB
from benchmarks.support import pages, usage
from benchmarks.support.client import Client
from benchmarks.support.closed_loop import Batch, closed_loop
from tests.support.system import System

OURS = "loadline"
PARTS = ("steps", "report", "idle", "app", "peak")
_AT_ONCE, _CROWD = 4, 16
_PAUSE_S = 0.3
_ALONE_JOBS = 10
_APP_JOBS_A_SLOT = 8
_PEAKS = 3
_SAMPLE_S = 0.5
_SETTLE_S = 2
_CHARGED = ("web", "database", "workers")
_STEPS = [
    {"do": "fill", "selector": "#cargo", "value": pages.CARGO},
    {"do": "select", "selector": "#port", "value": pages.PORT},
    {"do": "click", "selector": "#book"},
    {"do": "expect", "selector": "h1", "text": "confirmed"},
    {"do": "extract", "selector": "#summary", "as": "summary"},
]
_MOST_AT_ONCE = """
    SELECT max((SELECT count(*) FROM jobs_attempt other WHERE other.started_at <= recent.started_at
                                                          AND other.finished_at > recent.started_at))
    FROM (SELECT started_at FROM jobs_attempt ORDER BY id DESC LIMIT %s) recent
"""

RunBatch = Callable[..., Batch]
"""Takes the URL, the number of jobs, how many at once, and optionally a pause before each."""


def run(rounds: int = 5, jobs: int = 80, idle_s: int = 40, parts: Collection[str] = PARTS) -> dict[str, Any]:
    """Rates, the time of one job, CPU and memory, against each contender in alternating rounds. Needs Linux."""
    if not psutil.LINUX:
        raise SystemExit("Only Linux reports PSS.")
    results: dict[str, Any] = {}
    with pages.served() as address:
        if "steps" in parts:
            # Steps start Playwright's driver. They get their own system, so that no other part counts that process.
            with _system(address) as system:
                results["sandboxed"] = sandboxed = _is_sandboxed(system)
                with launch.started(launch.STEPS_COMMAND, sandboxed=sandboxed) as bare:
                    results |= _on_booking(system, bare.shoot, f"http://{address}/booking", rounds, jobs)
        if set(parts) - {"steps"}:
            results |= _without_steps(address, parts, rounds, jobs, idle_s)
    return results


@contextmanager
def _system(address: str) -> Iterator[System]:
    policy = {
        "routes": [{"name": "default", "allow_private": [address]}],
        "classes": [{"name": "app", "representative": {"url": f"http://{address}/app", "output": "screenshot"}}],
    }
    with System() as system:
        system.cli("apply", "-", input=json.dumps(policy))
        yield system


def _is_sandboxed(system: System) -> bool:
    ((sandboxed,),) = system.sql("SELECT bool_and(sandboxed) FROM fleet_group")
    return bool(sandboxed)


def _without_steps(address: str, parts: Collection[str], rounds: int, jobs: int, idle_s: int) -> dict[str, Any]:
    commands, app = launch.installed(), f"http://{address}/app"
    with _system(address) as system:
        results: dict[str, Any] = {"sandboxed": _is_sandboxed(system)}
        start = partial(launch.started, sandboxed=results["sandboxed"])
        if "report" in parts:
            with ExitStack() as stack:
                others = {name: stack.enter_context(start(command)).shoot for name, command in commands.items()}
                results |= _on_report(system, others, f"http://{address}/report", rounds, jobs)
        if "idle" in parts:
            results["idle_percent_of_a_core"] = _idle(system, idle_s)
        if "app" not in parts and "peak" not in parts:
            return results

        limit = approved_limit.measure_and_approve(system, "app")["recommended_limit"]
        ((per_group,),) = system.sql("SELECT per_group FROM fleet_limit")
        results["app_limit"] = {"per_host": limit, "per_group": per_group}
        ours = partial(_through_the_api, system, partial(Client.screenshot, workload_class="app"))
        if "app" in parts:
            with start(commands[BARE_LOOP]) as bare:
                batches = _alternate({OURS: ours, BARE_LOOP: bare.shoot}, rounds, app, limit * _APP_JOBS_A_SLOT, limit)
            results |= _rates("app", batches)
        if "peak" not in parts:
            return results

        # PSS shares a binary's pages among all who run it, so from here on only one contender is alive.
        # The crowd is spread over as many groups as the measurement chose.
        approved_limit.force_limit(system, _CROWD, math.ceil(_CROWD / math.ceil(limit / per_group)))
        by_part = _peak(ours, app, partial(usage.parts, system))
        ((results["peak_jobs_at_once"],),) = system.sql(_MOST_AT_ONCE, [4 * _CROWD])
    peaks = {OURS: by_part.total()}
    for name, command in commands.items():
        with start(command) as other:
            peaks[name] = _peak(other.shoot, app, partial(usage.group_descendants, [(name, other.pid)])).total()
    return results | {
        "peak_mb": peaks,
        "peak_mb_of_loadline": dict(by_part),
        "peak_ratio": peaks[OURS] / peaks[BROWSER_PER_JOB],
    }


def _through_the_api(
    system: System, job: Callable[[Client, str], Awaitable[bool]], url: str, jobs: int, at_once: int, pause_s: float = 0
) -> Batch:
    async def load() -> Batch:
        async with Client(system) as client:
            return await closed_loop(partial(job, client, url), jobs, at_once, pause_s=pause_s)

    return asyncio.run(load())


async def _steps(client: Client, url: str) -> bool:
    result = await client.result_with_screenshot({"url": url, "steps": _STEPS, "output": "screenshot"})
    return result == {"summary": pages.BOOKING_SUMMARY}


def _on_booking(system: System, bare: RunBatch, url: str, rounds: int, jobs: int) -> dict[str, Any]:
    def ours(*order: Any) -> Batch:
        batch = _through_the_api(system, _steps, *order)
        time.sleep(_SETTLE_S)  # keep the work that follows the jobs out of the script's round
        return batch

    contenders = {OURS: ours, BARE_LOOP: bare}
    together = _alternate(contenders, rounds, url, jobs, _AT_ONCE)
    # With no pause, since a pause would hide the time that Loadline takes to open the next context.
    alone = _alternate(contenders, rounds, url, _ALONE_JOBS, 1)
    for name in contenders:
        if failures := sum(batch.failures for batch in together[name] + alone[name]):
            raise RuntimeError(f"{failures} jobs of {name} failed, or did not extract {pages.BOOKING_SUMMARY!r}.")
    return _median_times("steps_alone", alone) | _rates("steps", together)


def _on_report(system: System, others: Mapping[str, RunBatch], url: str, rounds: int, jobs: int) -> dict[str, Any]:
    ours, spent = partial(_through_the_api, system, Client.screenshot), []

    def ours_with_its_cpu(*order: Any) -> Batch:
        before = usage.cpu_s(usage.parts(system))
        batch = ours(*order)
        time.sleep(_SETTLE_S)  # count the work that follows the jobs, and keep it out of the next contender's round
        used = usage.cpu_s(usage.parts(system)) - before
        spent.append(Counter({part: 1000 * seconds / len(batch.times_s) for part, seconds in used.items()}))
        return batch

    rates = _rates("report", _alternate({OURS: ours_with_its_cpu, **others}, rounds, url, jobs, _AT_ONCE))
    del spent[0]  # the warm-up
    for what, page in ("alone", url), ("alone_lively", url.replace("/report", "/lively")):
        alone = _alternate({OURS: ours, BARE_LOOP: others[BARE_LOOP]}, rounds, page, _ALONE_JOBS, 1, _PAUSE_S)
        rates |= _median_times(what, alone)
    return rates | {
        "cpu_ms_a_job": _spread([sum(by_part[part] for part in _CHARGED) for by_part in spent]),
        "cpu_ms_a_job_by_part": {
            part: statistics.median(by_part[part] for by_part in spent) for part in sum(spent, Counter())
        },
    }


def _alternate(
    contenders: Mapping[str, RunBatch], rounds: int, url: str, jobs: int, at_once: int, pause_s: float = 0
) -> dict[str, list[Batch]]:
    for shoot in contenders.values():
        shoot(url, min(jobs, max(40, 2 * at_once)), at_once)  # to warm up
    batches: dict[str, list[Batch]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in sorted(contenders, reverse=bool(number % 2)):
            batches[name].append(contenders[name](url, jobs, at_once, pause_s))
    return batches


def _rates(page: str, batches: Mapping[str, list[Batch]]) -> dict[str, Any]:
    rates = {name: [batch.jobs_per_s for batch in results] for name, results in batches.items()}
    failures = {name: sum(batch.failures for batch in results) for name, results in batches.items()}
    return _compared(page, "jobs_per_s", rates) | {f"{page}_failures": failures}


def _median_times(what: str, batches: Mapping[str, list[Batch]]) -> dict[str, Any]:
    times = {name: [1000 * statistics.median(batch.times_s) for batch in results] for name, results in batches.items()}
    return _compared(what, "ms", times)


def _compared(what: str, unit: str, figures: Mapping[str, list[float]]) -> dict[str, Any]:
    """Return each contender's spread, and Loadline's ratio to it. A ratio is taken within each round."""
    results = {f"{what}_{unit}_{name}": _spread(values) for name, values in figures.items()}
    for name in sorted(figures.keys() - {OURS}):
        ratios = [ours / theirs for ours, theirs in zip(figures[OURS], figures[name], strict=True)]
        results[f"{what}_ratio_to_{name}"] = _spread(ratios)
    return results


def _spread(figures: list[float]) -> dict[str, float]:
    return {"median": statistics.median(figures), "lowest": min(figures), "highest": max(figures)}


def _idle(system: System, idle_s: int) -> dict[str, float]:
    time.sleep(idle_s / 4)  # the last jobs' events are still being counted, and their pages written
    before, began = usage.cpu_s(usage.parts(system)), time.monotonic()
    time.sleep(idle_s)
    used, took_s = usage.cpu_s(usage.parts(system)) - before, time.monotonic() - began
    return {part: 100 * seconds / took_s for part, seconds in {"all": used.total(), **used}.items()}


def _peak(shoot: RunBatch, url: str, parts: Callable[[], usage.Parts]) -> Counter[str]:
    """Run the load several times, and return the median of the runs' highest memory samples."""
    peaks = []
    with ThreadPoolExecutor(1) as thread:
        for _ in range(_PEAKS):
            load, samples = thread.submit(shoot, url, 4 * _CROWD, _CROWD), []
            while wait([load], _SAMPLE_S).not_done:
                samples.append(usage.megabytes(parts()))
            assert not load.result().failures
            peaks.append(max(samples, key=Counter.total))
    return sorted(peaks, key=Counter.total)[_PEAKS // 2]
