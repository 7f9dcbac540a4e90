"""Run a trial job on a starting host, and mark the host ready once one succeeds."""

import itertools
import logging
import time

import psutil

from apps.core.states import Mode
from apps.fleet import hosts
from apps.fleet.group_planning import GroupKind
from apps.fleet.models import Host, HostState
from apps.jobs.models import Job, JobState
from apps.jobs.trials import services as trials
from apps.policies.models import Release

logger = logging.getLogger(__name__)

RETRY_DELAY_S = 5


class StartupCheck:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._job: Job | None = None
        self._retry_at = 0.0
        self._registration_s = time.time() - psutil.Process().create_time()

    def advance(self) -> GroupKind | None:
        """Submit or check the trial job, and return the kind of group that it is waiting for, if any."""
        if self._host.state != HostState.STARTING:
            return None
        if self._host.mode in (Mode.DRAINING, Mode.RETIRED):
            hosts.set_note(self._host, f"It is {self._host.mode}, and opens no browser until it is resumed.")
            self._job = None
            return None
        if self._job:
            self._check_result(self._job)
        if self._job is None and self._host.state == HostState.STARTING and time.monotonic() >= self._retry_at:
            # Prefer a class that needs no sandbox, which any host may run, and then one that shares a browser.
            if classes := hosts.get_eligible_classes(self._host):
                best = min(classes, key=lambda candidate: (candidate.isolation.require_sandbox, not candidate.pool))
                self._job = trials.submit_startup_job(self._host, best)
            else:
                hosts.set_note(self._host, "No class can run here yet, so it has had no job to prove itself on.")
        if self._job is None or self._job.state != JobState.QUEUED:
            return None
        workload_class, releases = self._job.workload_class, self._host.releases.order_by("-pk")
        active = releases.filter(pk=Release.objects.active_id(workload_class, self._host.region_id))
        release = active.first() or releases.first()
        return GroupKind(release.pk, workload_class.pool) if release else None

    def _check_result(self, job: Job) -> None:
        job.refresh_from_db(fields=["state", "error", "finished_at"])
        if job.state == JobState.SUCCEEDED:
            hosts.mark_ready(self._host, self._get_stage_durations(job))
        elif job.has_ended:
            note = f"Its first job did not succeed: {job.error['message']}"
            logger.error("The host %s is not ready. %s", self._host, note)
            hosts.set_note(self._host, note)
            self._retry_at = time.monotonic() + RETRY_DELAY_S
        if job.has_ended:
            self._job = None

    def _get_stage_durations(self, job: Job) -> dict[str, float]:
        group = job.attempts.latest("number").group
        times = [self._host.joined_at, group.started_at, group.ready_at, job.finished_at]
        spans = [(end - start).total_seconds() for start, end in itertools.pairwise(filter(None, times))]
        names = ("join", "workers", "browser", "first_job")
        return {name: round(span, 3) for name, span in zip(names, [self._registration_s, *spans], strict=True)}
