"""The agent: a thin loop that keeps a host's groups right, and watches them from outside."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import psycopg
from django import db

from apps.browser.resources import read_resources
from apps.core import events, processes
from apps.core.errors import Conflict
from apps.core.listening import Doorbell
from apps.core.processes import ProcessRef
from apps.fleet import eligibility, groups, hosts, planning
from apps.fleet.models import SILENCE, GroupState, Host
from apps.jobs import ending, finishing, queue, retention
from apps.policies import releases
from apps.policies.models import WorkloadClass
from apps.runner import reconciliation
from apps.runner.cluster import Cluster
from apps.runner.reconciliation import Seen

logger = logging.getLogger(__name__)

TICK_S = 1
DRAIN_S = 30
STOP_JOBS_S = 8
RETENTION_S = 60
PICK_UP_S = 10
"""A group that no worker has taken by then shows that the cluster is wedged."""
CLUSTER_START_S = 30
LONGEST_BACKOFF_S = 30


class Agent:
    def __init__(self, host: Host) -> None:
        self.stop_requests = 0
        self._host = host
        self._me = ProcessRef.of(os.getpid())
        self._cluster = Cluster(host)
        self._doorbell = Doorbell(events.WORK_CHANNEL)
        self._database_back_at: float | None = time.monotonic()
        self._retention_at = 0.0
        self._launch_at = 0.0
        self._launch_failures = 0
        self._launching: set[int] = set()
        self._seen: Sequence[Seen] = []

    def run(self) -> None:
        try:
            hosts.activate(self._host)
            while not self.stop_requests:
                self._tick(serving=True)
            self._drain()
        finally:
            self._leave()

    def _tick(self, *, serving: bool) -> None:
        try:
            self._watch()
            if serving:
                hosts.revive(self._host)
                self._provide_groups()
                self._keep_house()
            elif not self._seen:
                return
            any(hint.kind in ("group.draining", "group.closed") for hint in self._doorbell.wait(TICK_S))
        except (db.Error, psycopg.Error) as error:
            if self._database_back_at is not None:
                logger.warning("The database is not answering: %s", error)
            self._database_back_at = None
            db.connection.close()
            time.sleep(TICK_S)

    def _watch(self) -> None:
        if not hosts.heartbeat(self._host, read_resources(), [self._me, *self._cluster.members()]):
            raise Conflict(f"Another agent has taken the name {self._host} while this one was silent.")
        self._database_back_at = self._database_back_at or time.monotonic()
        self._seen = reconciliation.look(self._host)
        for seen in self._seen:
            reason = reconciliation.fault(seen, had_time_to_renew=self._others_had_time())
            # Read again: a worker that closed its group and left since the look is no fault.
            if reason and (group := groups.open_on(self._host).filter(pk=seen.group.pk).first()):
                logger.warning("%s is being swept: %s.", group, reason)
                reconciliation.sweep(group, reason)

    def _others_had_time(self) -> bool:
        """Nobody could send a heartbeat while the database was away, so silence means nothing just after."""
        back_at = self._database_back_at
        return back_at is not None and time.monotonic() - back_at > SILENCE.total_seconds() / 2

    def _provide_groups(self) -> None:
        self._mend_cluster()
        self._count_launches()
        release = releases.active()
        assert release is not None, "a host joins only when it holds the active release"
        taking = (GroupState.PENDING, GroupState.STARTING, GroupState.ACTIVE)
        loads = [
            planning.GroupLoad(it.group.pk, it.group.pool, it.group.state in taking, it.busy, it.age_s)
            for it in self._seen
        ]
        plan = planning.plan(self._waiting_by_pool(), loads, self._host.limit)
        for seen in self._seen:
            if seen.group.pk in plan.drain:
                groups.drain(seen.group, plan.drain[seen.group.pk])
        if time.monotonic() >= self._launch_at:
            for pool in plan.open[: 1 if self._launch_failures else None]:
                self._launching.add(self._cluster.open_group(release, pool).pk)

    def _waiting_by_pool(self) -> dict[str, int]:
        self._host.refresh_from_db(fields=["sandboxed"])
        classes = WorkloadClass.objects.filter(class_routes__region=self._host.region_id).select_related("isolation")
        pools = {
            it.pk: it.isolation.shared_pool for it in classes.order_by("pk") if eligibility.may_run(self._host, it)
        }
        waiting: Counter[str] = Counter()
        for class_id, (_, count) in queue.heads(self._host.region_id, self._host.limit).items():
            if class_id in pools:
                waiting[pools[class_id]] += count
        return {pool: waiting[pool] for pool in [*waiting, *pools.values()]}

    def _count_launches(self) -> None:
        """Backs off while browsers fail to start."""
        if not self._launching:
            return
        for group in self._host.groups.filter(pk__in=self._launching):
            if group.ready_at:
                self._launch_failures = 0
            elif group.closed_at:
                self._launch_failures += 1
                self._launch_at = time.monotonic() + min(LONGEST_BACKOFF_S, 2 ** min(self._launch_failures, 10) / 4)
            else:
                continue
            self._launching.remove(group.pk)

    def _mend_cluster(self) -> None:
        """Killing the idle worker that reads the queue wedges a cluster for good. Groups that run are left running."""
        pending = [it for it in self._seen if it.group.state == GroupState.PENDING]
        settled = self._others_had_time() and time.monotonic() - self._cluster.started > CLUSTER_START_S
        if not self._cluster.has_exited and not (settled and any(it.age_s > PICK_UP_S for it in pending)):
            return
        logger.warning("The django-q2 cluster has stopped taking tasks, and is being replaced.")
        for seen in pending:
            groups.abandon(seen.group, "never_started")
        self._seen = reconciliation.look(self._host)
        self._cluster.kill(sparing=[ref for it in self._seen for ref in it.group.process_refs])
        self._cluster = Cluster(self._host)

    def _keep_house(self) -> None:
        """Every agent does this for the whole fleet, so it goes on while any host is left."""
        finishing.fence_lapsed()
        ending.expire_overdue()
        if self._others_had_time():
            hosts.mark_silent_as_lost()
        if time.monotonic() >= self._retention_at:
            self._retention_at = time.monotonic() + RETENTION_S
            try:
                if retention.sweep():
                    self._retention_at = 0
            except OSError:
                logger.exception("Retention could not remove a file.")

    def _drain(self) -> None:
        """Lets running jobs finish. Those that take too long are stopped, and queued again by the retry rules."""
        for step, patience_s, requests in ((groups.drain, DRAIN_S, 1), (groups.begin_closing, STOP_JOBS_S, 2)):
            deadline = time.monotonic() + patience_s
            with suppress(db.Error):
                hosts.drain(self._host)
                for group in groups.open_on(self._host):
                    groups.abandon(group, "host_stopping")
                    step(group, "host_stopping")
            self._tick(serving=False)
            while self._seen and time.monotonic() < deadline and self.stop_requests <= requests:
                self._tick(serving=False)

    def _leave(self) -> None:
        self._cluster.kill()
        processes.kill(ref for seen in self._seen for ref in seen.group.process_refs)
        self._doorbell.close()
        with suppress(db.Error):  # the next start finishes the job
            if hosts.heartbeat(self._host, read_resources(), [self._me]):
                for group in groups.open_on(self._host):
                    reconciliation.sweep(group, "host_stopping")
                hosts.stop(self._host)
