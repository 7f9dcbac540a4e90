"""Deleting jobs and their parts as retention expires."""

from datetime import timedelta

from django.apps import apps
from django.core.files.storage import default_storage
from django.db.models.functions import Now

from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event, Unread
from apps.identities.models import Identity
from apps.jobs import retention
from apps.jobs.admission import manual_retry
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.models import Asset, Job, JobInput, Lease, Tally
from apps.jobs.scheduling.claims import claim_job, claim_trial_job
from apps.jobs.trials import services as trials
from apps.jobspec.outcome import Capture, JobWarning
from apps.notifications.models import Delivery, Receiver
from apps.notifications.queue import dispatch
from tests.support.factories.records import Api, add_class, add_group, finish, submit


def failed_job(group, workload_class):
    submit(workload_class, html="<p>private", assets={"a.css": "cHt9"})
    return finish(
        claim_job(group),
        failure=Failure(ErrorKind.APPLICATION, "step_failed", "The page said private."),
        warnings=[JobWarning("denied", "private")],
        result={"text": "private"},
        captures=[Capture(name, "image/png", b"private") for name in ("step-1.png", "failure.png")],
    )


def sweep_after(days):
    Job.objects.exclude(finished_at=None).update(finished_at=Now() - timedelta(days=days))
    retention.sweep()


def test_each_part_goes_on_its_classs_own_schedule(admin, group):
    add_class("brief", retain_diagnostics_days=1, retain_inputs_days=2, retain_artifacts_days=3)
    job, kept = failed_job(group, "brief"), failed_job(group, "default")
    queued = submit("brief")
    keys = dict(job.artifacts.values_list("name", "key"))

    def left():
        files = [name for name, key in keys.items() if default_storage.exists(key)]
        assert files == [artifact.name for artifact in job.artifacts.all()]
        return files, JobInput.objects.filter(job=job).exists()

    sweep_after(0.5)
    assert left() == (["step-1.png", "failure.png"], True)
    sweep_after(1.5)
    assert left() == (["step-1.png"], True)
    sweep_after(2.5)
    assert left() == (["step-1.png"], False)
    sweep_after(3.5)
    assert left() == ([], False)

    shown = Api(admin).call("GET", f"jobs/{job.pk}")
    assert b"private" not in shown.content
    assert (shown.json()["error"]["code"], shown.json()["artifacts_removed"]) == ("step_failed", True)
    assert (kept.artifacts.count(), Asset.objects.get().input.job) == (2, kept)
    assert JobInput.objects.filter(job=queued).exists()


def test_a_sweep_is_bounded_and_says_that_more_is_due(group, monkeypatch):
    monkeypatch.setattr(retention, "BATCH_SIZE", 2)
    for _ in range(3):
        failed_job(group, "default")
    Job.objects.update(finished_at=Now() - timedelta(days=31))
    assert (retention.sweep(), JobInput.objects.count()) == (True, 1)
    assert (retention.sweep(), JobInput.objects.count()) == (False, 0)


def test_an_input_stays_until_its_webhook_has_been_queued(admin, group):
    job = failed_job(group, "default")
    Event.objects.update(at=Now() - timedelta(days=41))
    sweep_after(40)
    assert JobInput.objects.filter(job=job).exists()
    dispatch.dispatch_events()
    sweep_after(40)
    assert not JobInput.objects.filter(job=job).exists()


def rows():
    """Count the rows of each table that has any, except the outboxes, which their readers empty, and the tally."""
    counts = {model._meta.label: model.objects.count() for model in apps.get_models() if model not in (Unread, Tally)}
    return {label: count for label, count in counts.items() if count}


def age(days):
    """Queue the pending notifications, then make everything so far that many days old."""
    dispatch.dispatch_events()
    then = Now() - timedelta(days=days)
    Job.objects.exclude(finished_at=None).update(created_at=then, finished_at=then)
    Event.objects.update(at=then)


def test_in_the_end_nothing_is_left_of_a_job_in_any_table(admin, host, group):
    Identity.objects.create(name="shop", workload_class=add_class("own", isolation="instance"))
    Receiver.objects.create(origin="https://site.example default")
    before = rows()

    failed = failed_job(group, "default")
    keys = list(failed.artifacts.values_list("key", flat=True))
    manual_retry.retry(admin, failed.pk, confirmed=True)
    finish(claim_job(group))
    submit(key="once", webhook="https://site.example/hook")
    finish(claim_job(group))
    submit("own", identity="shop", steps=[{"do": "click", "selector": "a"}])
    claim_job(alone := add_group(host, ""))
    attempt_finish.close_group(alone)
    artifact_storage.delete_stray_files()
    trials.submit_startup_job(host, failed.workload_class)
    finish(claim_trial_job(group))

    age(89)
    retention.sweep()
    assert (Job.objects.count(), Delivery.objects.count()) == (4, 1)  # the trial has gone
    age(91)
    retention.sweep()
    Event.objects.filter(kind="class.retention_applied", data__part="jobs").delete()  # this sweep's own
    assert rows() == before
    assert not any(map(default_storage.exists, keys))
    assert submit(key="once", url="https://site.example/another").state == "queued"


def test_a_job_stays_as_long_as_its_parts_and_its_retry_outlives_it(admin, group):
    add_class("archive", retain_jobs_days=2, retain_artifacts_days=365)
    job = failed_job(group, "archive")
    again = manual_retry.retry(admin, job.pk, confirmed=True).job_id
    age(364)
    retention.sweep()
    assert job.artifacts.exists()
    age(366)
    retention.sweep()
    assert list(Job.objects.values_list("pk", "retry_of")) == [(again, None)]


def test_a_job_stays_while_it_holds_a_slot_or_may_have_stray_files(group):
    submit(steps=[{"do": "click", "selector": "a"}])
    claim_job(group)
    Lease.objects.update(expires_at=Now())
    attempt_finish.fence_expired_leases()
    age(91)
    for settle in (lambda: attempt_finish.release_slots(group, ()), artifact_storage.delete_stray_files):
        retention.sweep()
        assert Job.objects.exists()
        settle()
    retention.sweep()
    assert not Job.objects.exists()
