"""The parts `rates` and `alone` of the `speed` benchmark, on `/report`, `/invoice` and `/dashboard`."""

import hashlib
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from benchmarks.contenders.launch import BARE_LOOP, Contender
from benchmarks.corpus import comparison
from benchmarks.support import rounds, usage
from benchmarks.support.client import Client
from benchmarks.support.closed_loop import Batch
from benchmarks.support.rounds import FRESH, WARM, RunBatch
from tests.support.system import System

OUTPUTS = {"report": "screenshot", "invoice": "pdf", "dashboard": "screenshot", "lively": "screenshot"}
PAGES = ("report", "invoice", "dashboard")
CLASSES = {FRESH: "default", WARM: "warm"}
_CONTROL_PLANE = ("web", "database", "workers")
_PAUSE_S = 0.3
_LAST_ATTEMPT = "SELECT coalesce(max(id), 0) FROM jobs_attempt"
_WARM_ATTEMPTS = "SELECT count(*) FILTER (WHERE warm), count(*) FROM jobs_attempt WHERE id > %s"


class _Page:
    """Runs each contender's batches on one page, and records their CPU time and Loadline's captures."""

    def __init__(self, system: System, output: str, ours: Collection[str], others: Mapping[str, Contender]) -> None:
        self._system, self._output = system, output
        self.cpu_ms: dict[str, list[Counter[str]]] = defaultdict(list)
        """For each contender and batch, the CPU time of a job by the role of the process."""
        self.captures: dict[str, Counter[bytes]] = defaultdict(Counter)
        self._warm_attempts: list[tuple[int, int]] = []
        self.contenders: dict[str, RunBatch] = {
            name: partial(self._with_cpu, name, partial(usage.parts, system), partial(self._run_loadline, name))
            for name in ours
        }
        for name, other in others.items():
            processes = partial(usage.group_descendants, [(name, other.pid)])
            self.contenders[name] = partial(self._with_cpu, name, processes, partial(other.shoot, output=output))

    def _with_cpu(self, name: str, processes: Callable[[], usage.Parts], run_batch: RunBatch, *order: Any) -> Batch:
        before = usage.cpu_s(processes())
        batch = run_batch(*order)
        used, jobs = usage.cpu_s(processes()) - before, len(batch.times_s) + batch.failures
        self.cpu_ms[name].append(Counter({part: 1000 * seconds / jobs for part, seconds in used.items()}))
        return batch

    def _run_loadline(self, name: str, url: str, jobs: int, at_once: int, pause_s: float = 0) -> Batch:
        async def job(client: Client, url: str) -> bool:
            if capture := await client.capture(self._output, url, CLASSES[name]):
                self.captures[name][capture] += 1
            return bool(capture)

        ((last_attempt,),) = self._system.sql(_LAST_ATTEMPT)
        batch = rounds.through_the_api(self._system, job, url, jobs, at_once, pause_s)
        time.sleep(rounds.SETTLE_S if at_once > 1 else _PAUSE_S)
        if name == WARM:
            self._warm_attempts += self._system.sql(_WARM_ATTEMPTS, [last_attempt])
        return batch

    def check_warm_jobs(self, what: str) -> dict[str, Any]:
        """Return the share of the timed attempts that were warm, and how many warm captures no fresh one equals."""
        if WARM not in self.contenders:
            return {}
        warm, attempts = map(sum, zip(*self._warm_attempts[1:], strict=True))
        results: dict[str, Any] = {f"{what}_share_of_attempts_warm": warm / attempts}
        if FRESH in self.contenders:
            fresh = set(map(_hash_pixels, self.captures[FRESH]))
            different = sum(n for capture, n in self.captures[WARM].items() if _hash_pixels(capture) not in fresh)
            results[f"{what}_warm_captures"] = {"compared": self.captures[WARM].total(), "different": different}
        return results


def _hash_pixels(capture: bytes) -> tuple[tuple[int, int], bytes]:
    image = comparison.to_image(capture)
    return image.size, hashlib.sha256(image.tobytes()).digest()


def measure_rates(
    system: System, url: str, ours: Collection[str], others: Mapping[str, Contender], round_count: int, jobs: int
) -> dict[str, Any]:
    name = url.rpartition("/")[2]
    page = _Page(system, OUTPUTS[name], ours, others)
    results = rounds.rates(name, rounds.alternate(page.contenders, round_count, url, jobs, rounds.AT_ONCE))
    timed = {contender: batches[1:] for contender, batches in page.cpu_ms.items()}  # without the warm-up
    results[f"{name}_cpu_ms"] = {
        contender: statistics.median(map(Counter.total, batches)) for contender, batches in timed.items()
    }
    for contender in ours:
        batches = timed[contender]
        results[f"{name}_cpu_ms_of_{contender}"] = {
            "control_plane": statistics.median(sum(batch[part] for part in _CONTROL_PLANE) for batch in batches),
            **{part: statistics.median(batch[part] for batch in batches) for part in sum(batches, Counter())},
        }
    return results | page.check_warm_jobs(name)


def measure_alone(system: System, url: str, ours: Collection[str], bare: Contender, round_count: int) -> dict[str, Any]:
    """Time one job at a time, each after a pause, from its request to the last byte of its capture."""
    name = url.rpartition("/")[2]
    page = _Page(system, OUTPUTS[name], ours, {BARE_LOOP: bare})
    batches = rounds.alternate(page.contenders, round_count, url, rounds.ALONE_JOBS, 1, _PAUSE_S)
    return rounds.median_times(f"{name}_alone", batches) | page.check_warm_jobs(f"{name}_alone")


def summarize(results: Mapping[str, Any]) -> dict[str, Any]:
    """Return the figures that have targets, for as many of the three pages as were measured."""
    summary: dict[str, Any] = {}
    for title, suffix, ours, worst, target in (
        ("fresh_rate", "", FRESH, min, "at least 1.1 and 1.0"),
        ("warm_rate", "", WARM, min, "at least 2.0 and 1.7"),
        ("one_warm_job", "_alone", WARM, max, "at most 0.5"),
    ):
        keys = [rounds.ratio_key(page + suffix, ours, BARE_LOOP) for page in PAGES]
        if ratios := [results[key]["median"] for key in keys if key in results]:
            summary[f"{title}_to_bare_loop"] = {
                "geometric_mean": statistics.geometric_mean(ratios),
                "lowest" if worst is min else "highest": worst(ratios),
                "pages": len(ratios),
                "target": target,
            }
    keys = {ours: f"report_cpu_ms_of_{ours}" for ours in CLASSES}
    if cpu_ms := {ours: results[key]["control_plane"] for ours, key in keys.items() if key in results}:
        summary["control_plane_cpu_ms_for_report"] = cpu_ms | {"target": "at most 24"}
    if "peak_mb" in results:
        summary["peak_pss_mb_on_app"] = {FRESH: results["peak_mb"][FRESH], "target": "at most 850"}
    return summary
