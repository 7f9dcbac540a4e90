"""The `speed` benchmark: Loadline through its HTTP API, against the scripts and libraries that could replace it."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import psutil

from benchmarks import approved_limit, three_pages
from benchmarks.contenders import launch
from benchmarks.contenders.launch import BARE_LOOP, BROWSER_PER_JOB
from benchmarks.support import pages, usage
from benchmarks.support.client import Client
from benchmarks.support.closed_loop import Batch
from benchmarks.support.rounds import (
    ALONE_JOBS,
    AT_ONCE,
    FRESH,
    SETTLE_S,
    WARM,
    RunBatch,
    alternate,
    median_times,
    rates,
    through_the_api,
)
from tests.support.system import System

PARTS = ("rates", "alone", "steps", "idle", "app", "peak")
CONTENDERS = (FRESH, WARM, *launch.SCRIPTS, *launch.LIBRARIES)
_CROWD = 16
_APP_JOBS_A_SLOT = 8
_PEAKS = 3
_SAMPLE_S = 0.5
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


def run(
    rounds: int = 5,
    jobs: int = 80,
    idle_s: int = 40,
    parts: Collection[str] = PARTS,
    paths: Collection[str] = tuple(three_pages.OUTPUTS),
    compare: Collection[str] = CONTENDERS,
) -> dict[str, Any]:
    """Rates, the time of one job, CPU and memory, against each contender in alternating rounds. Needs Linux."""
    if not psutil.LINUX:
        raise SystemExit("Only Linux reports PSS.")
    ours = [name for name in (FRESH, WARM) if name in compare]
    commands = {name: command for name, command in launch.installed().items() if name in (BARE_LOOP, *compare)}
    results: dict[str, Any] = {}
    with pages.served() as address:
        if {"rates", "alone", "idle"} & set(parts):
            with _system(address, WARM in ours) as system, ExitStack() as stack:
                results["sandboxed"] = sandboxed = launch.is_sandboxed(system)
                others = {
                    name: stack.enter_context(launch.started(command, sandboxed=sandboxed))
                    for name, command in commands.items()
                }
                for path in paths:
                    url = f"http://{address}/{path}"
                    if "rates" in parts and path in three_pages.PAGES:
                        results |= three_pages.measure_rates(system, url, ours, others, rounds, jobs)
                    if "alone" in parts:
                        results |= three_pages.measure_alone(system, url, ours, others[BARE_LOOP], rounds)
                stack.close()
                if "idle" in parts:
                    results["idle_percent_of_a_core"] = _idle(system, idle_s)
        # Each has its own system, so that no part counts the warm contexts or the Playwright driver of another.
        if "steps" in parts:
            results |= _on_booking(address, rounds, jobs)
        if {"app", "peak"} & set(parts):
            results |= _on_app(address, parts, commands, rounds)
    return results | three_pages.summarize(results)


@contextmanager
def _system(address: str, with_warm_class: bool = False) -> Iterator[System]:
    """A warm class has a pool of its own, and so a second worker, which costs CPU and memory even without jobs."""
    policy = {
        "routes": [{"name": "default", "allow_private": [address]}],
        "classes": [
            {"name": "app", "representative": {"url": f"http://{address}/app", "output": "screenshot"}},
            *([{"name": three_pages.CLASSES[WARM], "isolation": "warm"}] if with_warm_class else []),
        ],
    }
    with System() as system:
        system.cli("apply", "-", "--yes", input=json.dumps(policy))
        yield system


def _on_app(address: str, parts: Collection[str], commands: Mapping[str, list[str]], rounds: int) -> dict[str, Any]:
    app = f"http://{address}/app"
    with _system(address) as system:
        results: dict[str, Any] = {"sandboxed": launch.is_sandboxed(system)}
        start = partial(launch.started, sandboxed=results["sandboxed"])
        limit = approved_limit.measure_and_approve(system, "app")["recommended_limit"]
        ((per_group,),) = system.sql("SELECT per_group FROM fleet_limit")
        results["app_limit"] = {"per_host": limit, "per_group": per_group}
        ours = partial(through_the_api, system, partial(Client.screenshot, workload_class="app"))
        if "app" in parts:
            with start(commands[BARE_LOOP]) as bare:
                batches = alternate({FRESH: ours, BARE_LOOP: bare.shoot}, rounds, app, limit * _APP_JOBS_A_SLOT, limit)
            results |= rates("app", batches)
        if "peak" not in parts:
            return results

        # PSS shares a binary's pages among all who run it, so from here on only one contender is alive.
        # The crowd is spread over as many groups as the measurement chose.
        approved_limit.force_limit(system, _CROWD, math.ceil(_CROWD / math.ceil(limit / per_group)))
        by_part = _peak(ours, app, partial(usage.parts, system))
        ((results["peak_jobs_at_once"],),) = system.sql(_MOST_AT_ONCE, [4 * _CROWD])
    peaks = {FRESH: by_part.total()}
    for name, command in commands.items():
        with start(command) as other:
            peaks[name] = _peak(other.shoot, app, partial(usage.group_descendants, [(name, other.pid)])).total()
    if BROWSER_PER_JOB in peaks:
        results["peak_ratio"] = peaks[FRESH] / peaks[BROWSER_PER_JOB]
    return results | {"peak_mb": peaks, "peak_mb_of_loadline": dict(by_part)}


async def _steps(client: Client, url: str) -> bool:
    result = await client.result_with_screenshot({"url": url, "steps": _STEPS, "output": "screenshot"})
    return result == {"summary": pages.BOOKING_SUMMARY}


def _on_booking(address: str, rounds: int, jobs: int) -> dict[str, Any]:
    def ours(*order: Any) -> Batch:
        batch = through_the_api(system, _steps, *order)
        time.sleep(SETTLE_S)
        return batch

    url = f"http://{address}/booking"
    with _system(address) as system:
        sandboxed = launch.is_sandboxed(system)
        with launch.started(launch.STEPS_COMMAND, sandboxed=sandboxed) as bare:
            contenders = {FRESH: ours, BARE_LOOP: bare.shoot}
            together = alternate(contenders, rounds, url, jobs, AT_ONCE)
            # With no pause, since a pause would hide the time that Loadline takes to open the next context.
            alone = alternate(contenders, rounds, url, ALONE_JOBS, 1)
    for name in contenders:
        if failures := sum(batch.failures for batch in together[name] + alone[name]):
            raise RuntimeError(f"{failures} jobs of {name} failed, or did not extract {pages.BOOKING_SUMMARY!r}.")
    return {"sandboxed": sandboxed} | median_times("steps_alone", alone) | rates("steps", together)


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
