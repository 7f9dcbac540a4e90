"""The agent's main loop: send the host's heartbeat, clean up after dead workers, and open and drain groups."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress

import psycopg
from django import db
from django.conf import settings

from apps.core.db.outages import OutageLog
from apps.core.errors import Conflict
from apps.core.events import event_log
from apps.core.events.event_log import PgNotification
from apps.core.events.pg_listener import PgListener
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.fleet import groups, hosts, start_pacing
from apps.fleet.models import Host, HostState
from apps.jobs import reaper
from apps.jobs.trials import reservations
from apps.runner.agent import blocked_functions, inventory, reconciliation, resource_usage
from apps.runner.agent.group_scaler import GroupScaler
from apps.runner.agent.oom_guard import OomGuard
from apps.runner.agent.reconciliation import GroupSnapshot
from apps.runner.agent.startup_check import StartupCheck
from apps.runner.djangoq.cluster import ClusterProcess
from apps.runner.periodic import PeriodicRunner, PeriodicTask

logger = logging.getLogger(__name__)

TICK_S = 1
IDLE_TICK_S = 3
"""Used while the whole fleet has no job, or only jobs that are scheduled for later. Any notification ends the wait."""
DRAIN_TIMEOUT_S = 30
STOP_JOBS_TIMEOUT_S = 8
_GROUP_CHANGE_EVENTS = ("group.active", "group.draining", "group.closed", "canary.", "class.release_", "class.limit_")


class Agent:
    def __init__(
        self,
        host: Host,
        time_critical: Sequence[PeriodicTask],
        housekeeping: Sequence[PeriodicTask],
        cluster_process: ClusterProcess | None = None,
    ) -> None:
        self.stop_requests = 0
        """The first request drains the host, the second stops its jobs, and the third kills its groups."""
        self.drain_s: float = DRAIN_TIMEOUT_S
        self.last_tick_at = time.monotonic()
        self._host = host
        self._process = ProcessRef.of(os.getpid())
        self._sampler = resource_usage.HostSampler()
        self._startup_check = StartupCheck(host)
        self._scaler = GroupScaler(host, cluster_process)
        refresh = PeriodicTask("refresh_inventory", inventory.Inventory(host).refresh, inventory.REFRESH_INTERVAL_S)
        self._periodic = PeriodicRunner(time_critical, [*housekeeping, refresh])
        self._listener = PgListener(event_log.WORK_CHANNEL, may_poll=True)
        self._contact = reaper.DatabaseContact()
        self._outage = OutageLog("The agent")
        self._snapshots: Sequence[GroupSnapshot] = []
        self._oom_guard = OomGuard(settings.EMERGENCY_MEMORY, self._group_processes)

    def run(self) -> None:
        try:
            hosts.mark_starting(self._host)
            self._periodic.start()
            self._oom_guard.start_if_needed()
            while not self.stop_requests:
                self._tick(serving=True)
            self._drain()
        finally:
            self._shut_down()

    def _group_processes(self) -> list[ProcessRef]:
        return [ref for snapshot in self._snapshots for ref in snapshot.group.process_refs]

    def _tick(self, *, serving: bool) -> None:
        self.last_tick_at = time.monotonic()
        if self._process.pid == 1:
            processes.reap_orphans({cluster.pid for cluster in self._scaler.clusters})
        try:
            self._reconcile()
            if serving:
                self._wait(is_idle=self._serve())
            elif self._snapshots:
                self._wait(is_idle=False)
            self._outage.recovered()
        except (db.Error, psycopg.Error) as error:
            self._outage.failed(error)
            self._contact.is_lost = True
            db.connection.close()
            time.sleep(TICK_S)

    def _serve(self) -> bool:
        """Scale the host's groups and enforce the fleet's deadlines. Return true if both had nothing to do."""
        if hosts.revive(self._host):
            reconciliation.clean_up_written_off(self._host, since=self._host.joined_at)
        startup_kind = self._startup_check.advance()
        is_steady = self._scaler.scale(self._snapshots, startup_kind, is_database_stable=self._contact.is_stable)
        return reaper.reap(self._contact) and is_steady

    def _wait(self, *, is_idle: bool) -> None:
        """Wait for the next tick, or for a notification or a stop request that makes it due earlier."""
        for _ in range(IDLE_TICK_S // TICK_S if is_idle else 1):
            for notification in self._listener.wait(TICK_S):
                if notification.kind == "release.kept":
                    self._periodic.run_now("refresh_inventory")
                elif notification.kind == "periodic_task.due":
                    self._periodic.run_now(notification.subject)
                if is_idle or self._is_urgent(notification):
                    return
            if self.stop_requests:
                return

    def _is_urgent(self, notification: PgNotification) -> bool:
        kind, subject = notification
        may_end_startup = kind == "job.succeeded" and self._host.state == HostState.STARTING
        return kind.startswith(_GROUP_CHANGE_EVENTS) or subject == self._host.name or may_end_startup

    def _heartbeat(self, own_processes: Sequence[ProcessRef]) -> bool:
        """Store a sample of the host. Return false if another agent has taken its name."""
        sample = self._sampler.sample(snapshot.group for snapshot in self._snapshots)
        pace = start_pacing.compute_pace(sample, self._host.emergency_memory, self._host.shortage)
        if pace.shortage and pace.shortage != self._host.shortage:
            logger.warning("The host %s is short of %s, so it has stopped starting jobs.", self._host, pace.shortage)
        return hosts.heartbeat(self._host, sample, pace, own_processes)

    def _reconcile(self) -> None:
        """Send the heartbeat, take snapshots of the groups, and kill those whose worker is dead or stuck."""
        if not self._heartbeat([self._process, *self._scaler.processes()]):
            raise Conflict(f"Another agent has taken the name {self._host} while this one was silent.")
        for cluster in self._scaler.clusters:
            cluster.begin()
        self._snapshots = reconciliation.take_snapshots(self._host)
        self._contact.record_success()
        for snapshot in self._snapshots:
            reason = reconciliation.get_kill_reason(snapshot, had_time_to_renew=self._contact.is_stable)
            blamed = None
            if reason != "worker_died" and self._contact.is_stable:
                blamed = blocked_functions.find_blocking_leases(snapshot.group, snapshot.silent_s)
                reason = reason if blamed is None else blocked_functions.REASON
            # Read the group again: its worker may have closed it and exited normally since the snapshot.
            if reason and (group := groups.open_on(self._host).filter(pk=snapshot.group.pk).first()):
                logger.warning("Killing and closing %s: %s.", group, reason)
                reconciliation.clean_up_group(group, reason, blamed=blamed)

    def _drain(self) -> None:
        """Let running jobs finish. Stop those that take too long, which the retry rules then queue again."""
        stages = (groups.drain, self.drain_s, 1), (groups.begin_closing, STOP_JOBS_TIMEOUT_S, 2)
        for step, timeout_s, requests in stages:
            deadline = time.monotonic() + timeout_s
            with suppress(db.Error):
                hosts.mark_stopping(self._host)
                reservations.end_on_host(self._host, "host_stopped")
                for group in groups.open_on(self._host):
                    groups.close_if_pending(group, "host_stopping")
                    step(group, "host_stopping")
            self._tick(serving=False)
            while self._snapshots and time.monotonic() < deadline and self.stop_requests <= requests:
                self._tick(serving=False)

    def _shut_down(self) -> None:
        self._periodic.stop()
        self._oom_guard.stop()
        for cluster in self._scaler.clusters:
            cluster.kill()
        processes.kill(self._group_processes())
        self._listener.close()
        with suppress(db.Error):  # the next agent finishes the cleanup
            if self._heartbeat([self._process]):
                for group in groups.open_on(self._host):
                    reconciliation.clean_up_group(group, "host_stopping")
                hosts.mark_stopped(self._host)
