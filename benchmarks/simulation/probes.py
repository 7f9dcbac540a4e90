"""The functions that the `growth` benchmarks run inside their systems, in a process that has Django set up."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.core.events import event_log
from apps.core.events.pg_listener import PgListener
from apps.fleet.models import Group, Host
from apps.identities.models import Identity
from apps.jobs import retention
from apps.jobs.lifecycle import leases
from apps.jobs.models import ContextState, Lease
from apps.jobs.scheduling import claims as scheduling_claims
from apps.policies.models import WorkloadClass
from benchmarks.simulation import simulated

IDENTITY = "busy"
_PRODUCERS = 2
_LATER = Now() + timedelta(days=1)


@cache
def _producer() -> User:
    return User.objects.get(username="producer")


@cache
def _group() -> Group:
    """Return the group whose claims are timed. No agent sends its heartbeats."""
    group = simulated.add_host("probe")
    Host.objects.filter(pk=group.host_id).update(heartbeat_at=_LATER)
    Group.objects.filter(pk=group.pk).update(heartbeat_at=_LATER)
    return group


def create() -> str:
    """Create the system, and return the id of a job that has run."""
    call_command("migrate", verbosity=0)
    simulated.create_system()
    Identity.objects.create(name=IDENTITY, workload_class=WorkloadClass.objects.get())
    group = _group()
    job = simulated.submit(_producer())
    assert simulated.finish(scheduling_claims.claim_job(group))
    simulated.read_events()
    return str(job.pk)


def submit(**fields: object) -> str:
    return str(simulated.submit(_producer(), **fields).pk)


def occupy_identity() -> None:
    """Hold the identity with a job that runs for as long as the benchmark."""
    submit(identity=IDENTITY)
    Lease.objects.filter(pk=scheduling_claims.claim_job(_group()).lease.pk).update(
        expires_at=_LATER, deadline_at=_LATER
    )


def time_jobs(count: int, *, on_identity: bool = False) -> dict[str, list[float]]:
    """Return milliseconds by step, for jobs that run one at a time. The queue's length does not change."""
    took: dict[str, list[float]] = defaultdict(list)

    def timed(step: str, call: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        began = time.perf_counter()
        result = call(*args, **kwargs)
        took[step].append((time.perf_counter() - began) * 1000)
        assert result, step
        return result

    for _ in range(count):
        timed("submit", submit)
        timed("finish", simulated.finish, timed("claim", scheduling_claims.claim_job, _group()))
    for _ in range(count // 5 if on_identity else 0):
        timed("submit_to_identity", submit, identity=IDENTITY)
    simulated.read_events()
    return took


def cost(count: int) -> dict[str, dict[str, float]]:
    """Return the CPU time and the statements of each step. PostgreSQL's share is that of this connection's backend."""
    ((pid,),) = raw_sql.fetch_all("SELECT pg_backend_pid()", [])
    server, spent = psutil.Process(pid), defaultdict(Counter)

    def counted(step: str, call: Callable[[], Any]) -> list[Any]:
        def count_statement(execute: Callable[..., Any], *args: Any) -> Any:
            spent[step]["statements"] += 1
            return execute(*args)

        python_s, server_s = time.process_time(), sum(server.cpu_times()[:2])
        with connection.execute_wrapper(count_statement):
            results = [call() for _ in range(simulated.SLOTS)]
        spent[step]["python_ms"] += (time.process_time() - python_s) * 1000
        spent[step]["postgresql_ms"] += (sum(server.cpu_times()[:2]) - server_s) * 1000
        return results

    def fill_host() -> None:
        counted("submit", submit)
        claims = counted("claim", lambda: scheduling_claims.claim_job(_group()))
        held = {claim.lease.pk: ContextState.ACTIVE for claim in claims}
        counted("renewal_of_a_full_group", lambda: leases.renew(held))
        assert all(counted("finish", lambda: simulated.finish(claims.pop())))
        assert not any(counted("empty_look", lambda: scheduling_claims.claim_job(_group())))

    for _ in range(5):  # until the statements are prepared
        fill_host()
    spent.clear()
    for _ in range(rounds := max(1, count // simulated.SLOTS)):
        fill_host()
    return {
        step: {name: total / rounds / simulated.SLOTS for name, total in totals.items()}
        for step, totals in spent.items()
    }


def add_hosts(count: int) -> list[int]:
    return [simulated.add_host(f"host-{number}").pk for number in range(count)]


def run_hosts(group_ids: Sequence[int], until: float) -> None:
    fleet = [simulated.SimulatedHost(group) for group in Group.objects.filter(pk__in=group_ids).select_related("host")]

    async def run_all() -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(until - time.time()):
                await asyncio.gather(*(host.run() for host in fleet))

    asyncio.run(run_all())


def produce(until: float, backlog: int, per_s: float | None) -> None:
    """Submit at the rate, or as fast as possible, but only while fewer than `backlog` jobs are queued."""
    queued = "SELECT count(*) FROM (SELECT FROM jobs_job WHERE state = 'queued' LIMIT %s) AS queued"

    def keep_submitting(number: int) -> None:
        due = time.time() + (number / per_s if per_s else 0)
        while time.time() < until:
            if raw_sql.fetch_all(queued, [backlog]) == [(backlog,)]:
                time.sleep(0.1)
                continue
            for _ in range(10):
                time.sleep(max(0, due - time.time()))
                submit()
                due += _PRODUCERS / per_s if per_s else 0
        connection.close()

    with ThreadPoolExecutor(_PRODUCERS) as producers:
        list(producers.map(keep_submitting, range(_PRODUCERS)))


def follow(until: float) -> None:
    """Listen for events as web does, and run the consumers of the event log."""
    with closing(PgListener(event_log.EVENTS_CHANNEL)) as listener:
        while time.time() < until:
            list(listener.wait(1))
            simulated.read_events()


def shorten_retention(jobs_days: float, parts_days: float) -> None:
    parts = {f"retain_{part}_days": parts_days for part in ("artifacts", "inputs", "diagnostics")}
    WorkloadClass.objects.update(retain_jobs_days=jobs_days, **parts)


def sweep(until: float) -> None:
    """Apply retention continuously, as an agent does while more is due."""
    while time.time() < until:
        assert retention.sweep(), "nothing is left to remove"
