"""A fleet whose browsers are simulated. Admission, claim, renewal, finish and the database are the real ones.

It runs inside a process that has Django set up on the benchmark's database.
"""

import asyncio
import contextlib
import os
import random
from collections.abc import Iterator

from django.contrib.auth.models import User

from apps.configuration.bootstrap import bootstrap
from apps.core.events import event_log, pg_listener
from apps.core.system.processes import ProcessRef
from apps.core.units import MB
from apps.egress.traffic import Traffic
from apps.fleet import groups, hosts, start_pacing
from apps.fleet.group_planning import GroupKind
from apps.fleet.models import Group, Host
from apps.incidents import monitor
from apps.jobs import reaper
from apps.jobs.admission import services as admission
from apps.jobs.admission.parsing import Upload
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.lifecycle.attempt_start import Claim
from apps.jobs.models import Artifact, ArtifactPurpose, ContextState, Job
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import AttemptOutcome, Capture
from apps.machine.resources import Resources
from apps.notifications.queue import dispatch
from apps.policies import releases
from apps.policies.models import Grant, Release, WorkloadClass
from apps.runner.worker.db_thread import DatabaseThread
from apps.runner.worker.loop import HEARTBEAT_S, POLL_INTERVAL_S
from apps.runner.worker.wakeup import ClaimWakeup

SLOTS = 8
JOB_S = 1
"""The mean time that a simulated browser takes for a job."""
_RESOURCES = Resources(SLOTS / 2, 16_000 * MB, 16_000 * MB)
_SAMPLE = start_pacing.HostSample(_RESOURCES, 100_000 * MB)
_OUTCOME = AttemptOutcome(
    captures=[Capture("screenshot.png", "image/png", b"", is_output=True)],
    timings_ms={"context": 20, "navigation": 900, "work": 70, "close": 10},
    traffic=Traffic(connected=1, connect_ms=1),
)


def create_system() -> None:
    """Create a first start's records and a submitter who is not an admin, and raise the queue's limits."""
    bootstrap()
    releases.register("1.0", "simulated", "simulated")
    WorkloadClass.objects.update(queue_max_jobs=1_000_000, queue_max_age_s=30 * 86_400)
    producer = User.objects.create_user("producer")
    Grant.objects.create(user=producer, role="submitter", workload_class=WorkloadClass.objects.get())


def add_host(name: str) -> Group:
    """Add a ready host with one group, and return the group."""
    me, release = ProcessRef.of(os.getpid()), Release.objects.get()
    host, _ = hosts.register(hosts.HostOptions(name), hosts.MachineInfo(name, _RESOURCES), me)
    host.releases.add(release)
    hosts.mark_starting(host)
    hosts.mark_ready(host, {})
    group = groups.create_pending(host, GroupKind(release.pk, WorkloadClass.objects.get().pool, None), SLOTS)
    groups.start(group, me)
    groups.activate(group, {"worker": me}, sandboxed=True, sandbox_note="")
    return Group.objects.select_related("host").get(pk=group.pk)


def submit(producer: User, **fields: object) -> Job:
    upload = Upload({"url": "https://site.example/report", **fields})
    return admission.submit(producer, upload, idempotency_key=os.urandom(16).hex())


def finish(claim: Claim) -> bool:
    """Finish the attempt with one artifact row. Its file would be on another machine, and is not written."""
    job_id = claim.lease.job_id
    file = Artifact(
        job_id=job_id,
        name="screenshot.png",
        purpose=ArtifactPurpose.OUTPUT,
        content_type="image/png",
        bytes=50_000,
        key=f"{job_id.hex[:2]}/{job_id.hex}-1-0",
    )
    return attempt_finish.finish(claim, _OUTCOME, [file])


def read_events() -> None:
    """Run the consumers of the event log, which one agent does for the whole fleet."""
    monitor.run_cycle_if_due()
    while dispatch.dispatch_events():
        pass


class SimulatedHost:
    """A worker's loop around a browser that only sleeps, plus the agent's heartbeat and reaper.

    It has three connections: one for statements, and the listeners of the worker and the agent.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._host = Host.objects.get(pk=group.host_id)
        self._database = DatabaseThread()
        self._wakeup = ClaimWakeup(group)
        self._running: set[int] = set()
        self._contact = reaper.DatabaseContact()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._wakeup.refresh_rank(self._database))
            for part in (self._listen, self._listen_as_agent, self._renew_leases, self._run_agent):
                tasks.create_task(part())
            while True:
                await self._dispatch(tasks)

    async def _dispatch(self, tasks: asyncio.TaskGroup) -> None:
        self._wakeup.clear()
        try:
            while len(self._running) < SLOTS and (claim := await self._database(self._claim)):
                self._running.add(claim.lease.pk)
                tasks.create_task(self._attempt(claim))
        except claims.StartTooSoon as early:
            await asyncio.sleep(early.wait_s)
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL_S):
                    await self._wakeup.wait()

    def _claim(self) -> Claim | None:
        return claims.claim_job(self._group, is_polling=self._wakeup.is_polling)

    async def _attempt(self, claim: Claim) -> None:
        await asyncio.sleep(JOB_S * random.uniform(0.5, 1.5))
        await self._database(finish, claim)
        self._running.remove(claim.lease.pk)
        self._wakeup.set()

    async def _listen(self) -> None:
        async for notification in pg_listener.listen(event_log.WORK_CHANNEL, may_poll=True):
            self._wakeup.handle_notification(notification)

    async def _listen_as_agent(self) -> None:
        async for _ in pg_listener.listen(event_log.WORK_CHANNEL, may_poll=True):
            pass

    async def _renew_leases(self) -> None:
        for wait_s in _heartbeat_waits(HEARTBEAT_S):
            await asyncio.sleep(wait_s)
            if self._running:
                await self._database(leases.renew, dict.fromkeys(self._running, ContextState.ACTIVE))
            await self._database(groups.heartbeat, self._group, 0.02)
            await self._database(attempt_finish.release_slots, self._group, set(self._running))

    async def _run_agent(self) -> None:
        pace = start_pacing.compute_pace(_SAMPLE, self._host.emergency_memory, "")
        for wait_s in _heartbeat_waits(1):
            await asyncio.sleep(wait_s)
            await self._database(hosts.heartbeat, self._host, _SAMPLE, pace, [])
            await self._database(reaper.reap, self._contact)


def _heartbeat_waits(every_s: float) -> Iterator[float]:
    """Yield the waits between heartbeats. The first is random, since hosts do not all start together."""
    yield random.uniform(0, every_s)
    while True:
        yield every_s
