"""The `growth` benchmarks: the control plane as the fleet, the history and the queue grow, with simulated browsers."""

import contextlib
import importlib
import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import django
import psutil

from benchmarks.support import history
from controlplane.config.data_folder import DataFolder
from controlplane.launcher.embedded_postgres import EmbeddedPostgres
from tests.support.system import System

_SMALL_HISTORY, _SMALL_QUEUE = 10_000, 1000
_ON_IDENTITY = 0.9
_JOBS_A_ROUND = 25
_WARM_UP_S = 12
_HOST_PROCESSES, _WEBS = 2, 3
_DAY_S = 86_400

_in_use = contextlib.ExitStack()


def _enter(env: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(env, DJANGO_SETTINGS_MODULE="controlplane.settings")
    folder = DataFolder.current()
    folder.create()
    _in_use.enter_context(EmbeddedPostgres(folder).in_use())
    django.setup()


def _leave() -> None:
    _in_use.close()


def _probe(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module("benchmarks.simulation.probes"), name)(*args, **kwargs)


class _Process:
    """A process that runs functions of `probes` on one system, since Django's settings are global to a process."""

    def __init__(self, system: System) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter, (system.env,))
        self.process = psutil.Process(self._pool.submit(os.getpid).result())

    def start(self, name: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._pool.submit(_probe, name, *args, **kwargs)

    def __call__(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.start(name, *args, **kwargs).result()

    def close(self) -> None:
        with self._pool:
            self._pool.submit(_leave).result()


class _Case:
    """A separate database with a job history and a queue."""

    def __init__(self, system: System, probe: _Process) -> None:
        self.system, self.probe, self.on_identity = system, probe, False
        self.first_job = probe("create")

    def queue(self, count: int, *, on_identity: bool) -> None:
        if on_identity:  # at the head of the queue, where every claim has to get past them
            self.on_identity, waiting = True, int(count * _ON_IDENTITY)
            self.probe("occupy_identity")
            history.queue(self.system, self.probe("submit", identity="busy"), waiting - 1, is_behind=True)
            count -= waiting
        history.queue(self.system, self.probe("submit"), count - 1)
        self.system.sql("VACUUM ANALYZE")

    def time_jobs(self) -> dict[str, list[float]]:
        return self.probe("time_jobs", _JOBS_A_ROUND, on_identity=self.on_identity)

    def process(self) -> contextlib.closing[_Process]:
        return contextlib.closing(_Process(self.system))


@contextlib.contextmanager
def _case(stored: int, queued: int = 0, *, on_identity: bool = False) -> Iterator[_Case]:
    with System(up=False) as system, contextlib.closing(_Process(system)) as probe:
        case = _Case(system, probe)
        history.fill(system, case.first_job, stored)
        if queued:
            case.queue(queued, on_identity=on_identity)
        system.sql("CHECKPOINT")
        yield case


def _alternate(rounds: int, **sides: Callable[[], dict[str, list[float]]]) -> dict[str, dict[str, float]]:
    """Run the sides in turn, and return each one's median milliseconds by step. The first round only warms up."""
    took: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in sides}
    for number in range(rounds + 1):
        for name, side in sides.items():
            for step, times in side().items():
                took[name][step] += times if number else []
    return {name: {step: statistics.median(samples) for step, samples in steps.items()} for name, steps in took.items()}


def _ratios(large: dict[str, float], small: dict[str, float]) -> dict[str, float]:
    return {step: large[step] / small[step] for step in small}


def cost(costed_jobs: int = 2000) -> dict[str, Any]:
    """CPU and statements of each step of a job, with no browser."""
    with _case(_SMALL_HISTORY) as case:
        return case.probe("cost", costed_jobs)


def run(hosts: int = 50, fleet_s: int = 40) -> dict[str, Any]:
    """Jobs a second through hosts whose browsers are simulated."""
    with _case(_SMALL_HISTORY) as case:
        return {"browsers": "simulated", **_run_fleet(case, hosts, fleet_s)}


def flatness(history_jobs: int = 1_000_000, queued_jobs: int = 100_000, turns: int = 20) -> dict[str, Any]:
    """Times of submit, claim and finish as history and queue grow, each size in a database of its own, in turns."""
    with contextlib.ExitStack() as stack:
        cases = {
            "small": _case(_SMALL_HISTORY, _SMALL_QUEUE),
            "long_history": _case(history_jobs, _SMALL_QUEUE),
            "long_queue": _case(_SMALL_HISTORY, queued_jobs),
            "small_on_identity": _case(_SMALL_HISTORY, _SMALL_QUEUE, on_identity=True),
            "long_queue_on_identity": _case(_SMALL_HISTORY, queued_jobs, on_identity=True),
        }
        ready = {name: stack.enter_context(case) for name, case in cases.items()}
        ms = _alternate(turns, **{name: case.time_jobs for name, case in ready.items()})
        [(size,)] = ready["long_history"].system.sql("SELECT pg_database_size(current_database())")
    return {
        "stored_kb_a_job": size / 1000 / history_jobs,
        **{f"{name}_ms": medians for name, medians in ms.items()},
        "history_ratio": _ratios(ms["long_history"], ms["small"]),
        "queue_ratio": _ratios(ms["long_queue"], ms["small"]),
        "identity_ratio": _ratios(ms["long_queue_on_identity"], ms["small_on_identity"]),
    }


def retention(due_jobs: int = 100_000, arrivals: int = 80, sweep_s: int = 20) -> dict[str, Any]:
    """Retention with a backlog at each of its stages: beside single jobs, then beside 50 simulated hosts."""
    with _case(2 * due_jobs + 600) as case, case.process() as sweeper:
        # The older half is due for deletion, and the newer half for the removal of its content.
        history.restore_content(case.system, case.first_job, due_jobs)
        sweeper("shorten_retention", due_jobs / _DAY_S, 600 / _DAY_S)

        def beside_retention() -> dict[str, list[float]]:
            sweeping, took = sweeper.start("sweep", time.time() + 1), defaultdict(list)
            while not sweeping.done():
                for step, times in case.time_jobs().items():
                    took[step] += times
            sweeping.result()
            return took

        ms = _alternate(5, alone=case.time_jobs, beside_retention=beside_retention)
        return {
            "browsers": "simulated",
            **{f"{name}_ms": medians for name, medians in ms.items()},
            "ratio": _ratios(ms["beside_retention"], ms["alone"]),
            **_run_fleet(case, 50, sweep_s, per_s=arrivals, sweeper=sweeper),
        }


def _cpu_s(*processes: psutil.Process) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _run_fleet(
    case: _Case, hosts: int, seconds: int, per_s: int | None = None, sweeper: _Process | None = None
) -> dict[str, Any]:
    system, server = case.system, case.system.part("postgres")
    with contextlib.ExitStack() as stack:
        follower, *others = (stack.enter_context(case.process()) for _ in range(1 + _WEBS + _HOST_PROCESSES))
        producers, workers = others[:_WEBS], others[_WEBS:]
        for process in (follower, *others):
            process("add_hosts", 0)  # it imports the code before the clock starts
        system.sql("UPDATE fleet_host SET mode = 'retired'")
        group_ids = follower("add_hosts", hosts)
        until = time.time() + _WARM_UP_S + seconds + 1
        running = [follower.start("follow", until)]
        running += [producer.start("produce", until, 4 * hosts, per_s and per_s / _WEBS) for producer in producers]
        running += [
            worker.start("run_hosts", group_ids[at::_HOST_PROCESSES], until) for at, worker in enumerate(workers)
        ]
        running += [sweeper.start("sweep", until)] if sweeper else []

        def reading() -> tuple[Any, dict[str, float]]:
            spent = {
                "postgresql": _cpu_s(server, *server.children()),
                "hosts": _cpu_s(*(worker.process for worker in workers)),
                "admission": _cpu_s(*(producer.process for producer in producers)),
                "readers": _cpu_s(follower.process),
            }
            return system.sql("SELECT now(), pg_current_wal_lsn()")[0], spent

        time.sleep(_WARM_UP_S)
        (began, wal_before), before = reading()
        [(connections,)] = system.sql("SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'")
        time.sleep(seconds)
        (ended, wal_after), after = reading()
        for future in running:
            future.result()
    window = {"began": began, "ended": ended, "before": wal_before, "after": wal_after}
    [(done, hosts_used, median_ms, p95_ms, wal_bytes, others)] = system.sql(_WINDOW, window)
    took_s = (ended - began).total_seconds()
    removed = {part: jobs / took_s for part, jobs in system.sql(_REMOVED, window)}
    return {
        "jobs_per_s": done / took_s,
        "hosts_used": hosts_used,
        "attempts_failed": others,
        "queue_wait_ms": {"median": median_ms, "p95": p95_ms},
        "cpu_ms_a_job": {name: (after[name] - before[name]) * 1000 / done for name in before},
        "wal_kb_a_job": wal_bytes / 1000 / done,
        "connections": connections,
        **({"removed_per_s": removed} if sweeper else {}),
    }


_WINDOW = """
    SELECT count(*) FILTER (WHERE error_code = ''), count(DISTINCT host_id),
           percentile_cont(0.5) WITHIN GROUP (ORDER BY (timings_ms -> 'queued')::float),
           percentile_cont(0.95) WITHIN GROUP (ORDER BY (timings_ms -> 'queued')::float),
           (%(after)s::pg_lsn - %(before)s::pg_lsn)::float, count(*) FILTER (WHERE error_code <> '')
    FROM jobs_attempt WHERE finished_at BETWEEN %(began)s AND %(ended)s
"""
_REMOVED = """
    SELECT data ->> 'part', sum((data -> 'jobs')::int) FROM core_event
    WHERE kind = 'class.retention_applied' AND at BETWEEN %(began)s AND %(ended)s GROUP BY 1 ORDER BY 1
"""
