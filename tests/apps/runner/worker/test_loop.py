"""The worker, run in the test's process so that a test can reach into its browser."""

import asyncio
import threading

import pytest
from django.core.files.storage import default_storage
from django.db import OperationalError

from apps.browser.cdp.context import BrowserContext
from apps.browser.chromium.launch import Chromium
from apps.browser.execution.job_context import JobContext
from apps.browser.failures import BrowserError
from apps.fleet import groups
from apps.fleet.models import Group
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.lifecycle.attempt_finish import finish
from apps.jobs.models import Job, Lease
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.attempt import DeviceProfile
from apps.machine import browser_builds
from apps.policies.models import Route, WorkloadClass
from apps.runner.tasks import run_group
from apps.runner.worker import loop as worker_loop
from apps.runner.worker.leak_detector import ContextLeakDetector
from tests.support.factories.records import ask_for_group, submit
from tests.support.waiting import until

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def running(host, chromium_path, monkeypatch, site):
    """Start a group. Yield its row, its Chromium, and a function that runs a coroutine on the worker's loop."""
    Route.objects.update(allow_private=[site.address])
    monkeypatch.setattr(browser_builds, "find_stored_build", lambda digest: chromium_path)
    monkeypatch.setattr(worker_loop, "HEARTBEAT_S", 0.2)
    launched, launch = [], Chromium.launch

    async def remembering(*args, **options):
        launched.append((await launch(*args, **options), asyncio.get_running_loop()))
        return launched[0][0]

    monkeypatch.setattr(Chromium, "launch", remembering)
    group = ask_for_group(host)
    worker = threading.Thread(target=run_group, args=(group.pk,))
    worker.start()
    until(lambda: Group.objects.get().state == "active", 90)
    chromium, loop = launched[0]
    yield Group.objects.get(), chromium, lambda work: asyncio.run_coroutine_threadsafe(work, loop).result(60)
    groups.begin_closing(group)
    worker.join(90)
    assert (Group.objects.get().state, leases.holding_slots().count()) == ("closed", 0)
    assert not any(process.find() for process in chromium.processes)


def held(site, path):
    release = threading.Event()
    return site.add(path, lambda visit: release.wait(200) and "Done"), release


def test_a_context_without_a_lease_is_found_and_goes_with_its_browser(running, site):
    _, chromium, on_loop = running
    url, release = held(site, "/neighbour")
    neighbour = submit(url=url, timeout_s=100)
    until(lambda: site.visits, 60)
    on_loop(chromium.browser.new_context(DeviceProfile()))
    until(lambda: Group.objects.get().state == "draining")
    release.set()
    until(lambda: Group.objects.get().state == "closed", 60)
    assert (Group.objects.get().reason, Job.objects.get(pk=neighbour.pk).state) == ("stray_context", "succeeded")


def test_a_context_made_ahead_is_no_stray_and_goes_when_memory_is_tight(running, monkeypatch):
    _, chromium, _ = running
    counts, has_stray = [], ContextLeakDetector.has_leak
    monkeypatch.setattr(ContextLeakDetector, "has_leak", lambda *args: counts.append(len(args[1])) or has_stray(*args))
    submit(html="<p>")
    until(lambda: Job.objects.get().state == "succeeded" and not leases.holding_slots().exists(), 60)
    counts.clear()
    until(lambda: counts[-3:] == [1, 1, 1])
    monkeypatch.setattr(worker_loop, "_get_headroom", lambda: 1.5)
    until(lambda: counts[-1] == 0)
    submit(html="<p>")
    until(lambda: Job.objects.filter(state="succeeded").count() == 2, 60)
    counts.clear()
    until(lambda: len(counts) > 1)
    assert (counts[-1], chromium.gates, Group.objects.get().state) == (0, set(), "active")


def test_a_job_that_fails_as_it_closes_leaves_no_file(running, monkeypatch):
    written, store, close = [], artifact_storage.save_files, JobContext.close

    async def failing(*args):
        await close(*args)
        raise RuntimeError("as it closed")

    monkeypatch.setattr(artifact_storage, "save_files", lambda *args: written.extend(store(*args)) or written)
    monkeypatch.setattr(JobContext, "close", failing)
    WorkloadClass.objects.update(attempts=1)
    submit(html="<p>", output="screenshot")
    until(lambda: Job.objects.get().state == "failed", 60)
    artifact_storage.delete_stray_files()
    assert ([default_storage.exists(file.key) for file in written], Job.objects.get().artifacts.count()) == ([False], 0)


def test_a_lease_without_a_context_lapses_and_its_slot_returns(running, monkeypatch):
    answers = []

    def losing_the_first_answer(group, **options):
        claimed = claim_job(group, **options)
        if claimed and not answers:
            return answers.append(claimed)
        return claimed

    monkeypatch.setattr("apps.jobs.scheduling.claims.claim_job", losing_the_first_answer)
    job = submit(html="<p>")
    until(lambda: Lease.objects.update(expires_at=job.created_at))
    attempt_finish.fence_expired_leases()
    until(lambda: Job.objects.get().state == "succeeded" and not leases.holding_slots().exists(), 60)
    assert (Job.objects.get().attempt_count, Group.objects.get().state) == (2, "active")


def test_a_context_that_will_not_close_costs_its_browser_and_neighbours_get_a_bounded_grace(running, site, monkeypatch):
    _, chromium, _ = running
    monkeypatch.setattr(worker_loop, "REPLACEMENT_GRACE_S", 3)
    monkeypatch.setattr("apps.browser.execution.attempt.CLOSE_S", 2)
    (stuck_url, release), (slow_url, _) = held(site, "/stuck"), held(site, "/slow")
    stuck = submit(url=stuck_url, timeout_s=100)
    until(lambda: site.visits_to("/stuck"), 60)
    context = chromium.browser.contexts[0]  # the next one may have been opened by now
    close = BrowserContext.close
    monkeypatch.setattr(
        BrowserContext, "close", lambda closing: asyncio.Event().wait() if closing is context else close(closing)
    )
    slow = submit(url=slow_url, timeout_s=100)
    until(lambda: site.visits_to("/slow"), 60)
    release.set()

    until(lambda: Group.objects.get().state != "active", 60)
    later = submit(html="<p>")
    until(lambda: Group.objects.get().state == "closed", 60)
    states = [Job.objects.get(pk=job.pk).state for job in (stuck, slow, later)]
    assert (Group.objects.get().reason, states) == ("context_stuck", ["succeeded", "queued", "queued"])
    assert (slow.attempts.get().error_code, later.attempts.count()) == ("browser_replaced", 0)
    assert stuck.leases.get().released_at > slow.leases.get().ended_at


def test_a_browser_that_has_failed_a_job_takes_no_other_while_that_is_being_reported(running, monkeypatch):
    _, chromium, _ = running

    async def refusing(*options):
        raise BrowserError("Failed to create browser context")

    def losing_the_answer(*report):
        if finish(*report):
            raise OperationalError

    WorkloadClass.objects.update(retry_backoff_s=0)
    monkeypatch.setattr("apps.runner.worker.attempt_reporter.RETRY_DELAY_S", 2 * worker_loop.POLL_INTERVAL_S)
    chromium.browser.new_context = refusing
    monkeypatch.setattr(attempt_finish, "finish", losing_the_answer)
    job = submit(html="<p>")
    until(lambda: Group.objects.get().state == "closed", 60)
    assert [attempt.error_code for attempt in job.attempts.all()] == ["context_failed"]
    assert (Group.objects.get().reason, Job.objects.get().state) == ("context_failed", "queued")
