"""Retention in a storage that refuses some deletions, keeps versions, or holds interrupted uploads."""

import io
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from django.core.files import File
from django.core.files.storage import default_storage
from django.db.models.functions import Now

from apps.configuration import bucket_cleanup
from apps.core.models import PendingDeletion
from apps.core.storage import deletion_queue
from apps.core.storage import health as storage_health
from apps.core.storage import marker as storage_marker
from apps.core.storage import s3 as s3_storage
from apps.core.storage.errors import StorageUnavailable
from apps.jobs import retention
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.models import Attempt, Job
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import AttemptOutcome, Capture
from apps.policies.models import WorkloadClass
from apps.rollouts.comparison import output_samples
from apps.rollouts.models import ComparisonFile
from tests.apps.core.storage.support import age_jobs, clean_up_bucket, stored_artifact, unknown_key
from tests.support.factories import rollouts
from tests.support.factories.records import Api, submit

LIST_VERSIONS, DELETE_VERSION = r"GET .*\?.*versions", r"DELETE .*versionId"


def metrics(admin):
    return Api(admin).get("/metrics").text


def retry_now():
    PendingDeletion.objects.update(due_at=Now())
    deletion_queue.delete_due()


def test_a_refused_delete_holds_up_nothing_is_reported_and_is_retried(s3, bucket, group, admin, caplog):
    refused, *others = (stored_artifact(group) for _ in range(3))
    age_jobs(400)
    with s3.denying(f"DELETE .*{refused}"):
        assert not retention.sweep()
        assert not Job.objects.exists()
        assert list(filter(default_storage.exists, [refused, *others])) == [refused]
        assert refused in caplog.text and "AccessDenied" in caplog.text
        assert "\nloadline_storage_failed_deletions 1.0" in metrics(admin)
        assert "1 expired file could not be deleted" in Api(admin).call("GET", "status").json()["summary"]
    deletion_queue.delete_due()
    assert default_storage.exists(refused), "a retry waits for its time"
    retry_now()
    assert not default_storage.exists(refused)
    assert "\nloadline_storage_failed_deletions 0.0" in metrics(admin)


def make_undeletable(key):
    """Put a folder with a file in the file's place, which stops even root."""
    (path := Path(default_storage.path(key))).unlink()
    path.mkdir()
    (path / "obstacle").touch()


def test_undeletable_files_in_a_folder_do_not_starve_newer_ones(group, monkeypatch):
    for _ in range(3):
        make_undeletable(stored_artifact(group))
    age_jobs(400)
    retention.sweep()
    assert (deletion_queue.count_failed(), Job.objects.count()) == (3, 0)
    monkeypatch.setattr(deletion_queue, "BATCH_SIZE", 2)
    PendingDeletion.objects.update(due_at=Now() - timedelta(days=1))
    newer = stored_artifact(group)
    age_jobs(400)
    retention.sweep()
    assert not default_storage.exists(newer)


def test_a_batch_that_runs_out_of_time_leaves_the_rest_due(group, monkeypatch):
    keys = [stored_artifact(group) for _ in range(2)]
    monkeypatch.setattr(deletion_queue, "TIME_BUDGET_S", -1)
    deletion_queue.enqueue(keys)
    assert [deletion_queue.delete_due(), deletion_queue.delete_due()] == [True, False]
    assert not any(map(default_storage.exists, keys))


def test_an_undeletable_comparison_output_does_not_block_the_others(host):
    comparison = rollouts.compared(rollouts.candidate("157.0.1", host), WorkloadClass.objects.get(), files=True)
    keys = list(comparison.files.filter(is_shown=False).values_list("key", flat=True))
    make_undeletable(keys[0])
    output_samples.delete_expired_files()
    assert list(filter(default_storage.exists, keys)) == keys[:1]
    assert not ComparisonFile.objects.filter(is_shown=False).exists()


class FailingHalfway(io.BytesIO):
    def read(self, size=-1):
        if self.tell():
            raise OSError(28, "No space left on device")
        return super().read(size)


def test_partial_files_of_lost_attempts_are_removed_even_if_one_cannot_be(group):
    keys = []
    for _ in range(2):
        submit()
        [file] = artifact_storage.save_files(
            claim_job(group).lease.attempt, AttemptOutcome(captures=[Capture("a.png", "image/png", b"x")])
        )
        with pytest.raises(StorageUnavailable):
            default_storage.save(file.key, File(FailingHalfway(bytes(200_000))))
        keys.append(file.key)
    assert 0 < default_storage.size(keys[1]) < 200_000
    make_undeletable(keys[0])
    attempt_finish.close_group(group)
    artifact_storage.delete_stray_files()
    assert list(filter(default_storage.exists, keys)) == keys[:1]
    assert not Attempt.objects.filter(has_stray_files=True).exists()


class TestVersions:
    @pytest.fixture(autouse=True)
    def _versioned(self, s3, bucket):
        s3.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})

    @pytest.fixture
    def versioned_keys(self, s3, bucket):
        def keys():
            listing = s3.client.list_object_versions(Bucket=bucket)
            rows = [*listing.get("Versions", []), *listing.get("DeleteMarkers", [])]
            return {row["Key"] for row in rows} - {f"ours/{storage_marker.NAME}"}

        return keys

    def test_an_expired_artifact_leaves_no_version_or_delete_marker(self, group, versioned_keys):
        key = stored_artifact(group)
        for name in (key, f"{key}1"):
            default_storage.save(name, io.BytesIO(b"again"))
        age_jobs(400)
        retention.sweep()
        assert versioned_keys() == {f"ours/{key}1"}

    @pytest.mark.parametrize(("page_size", "time_budget_s"), [(1000, 60), (3, 60), (1000, -1)])
    def test_versions_that_plain_deletes_left_are_removed_and_no_others(
        self, s3, bucket, group, versioned_keys, monkeypatch, page_size, time_budget_s
    ):
        monkeypatch.setattr(s3_storage, "PAGE_SIZE", page_size)
        monkeypatch.setattr(bucket_cleanup, "TIME_BUDGET_S", time_budget_s)
        expired = [f"ours/{unknown_key()}" for _ in range(5)] + ["ours/comparisons/7-0123456789abcdef"]
        deleted_by_accident = f"ours/{stored_artifact(group)}"
        kept = {deleted_by_accident, "ours/notes.txt", f"ours-too/{unknown_key()}", f"ours/nested/{unknown_key()}"}
        for key in [*expired, *kept]:
            s3.client.put_object(Bucket=bucket, Key=key, Body=b"x")
            s3.client.delete_object(Bucket=bucket, Key=key)
        live = stored_artifact(group)
        clean_up_bucket()
        assert versioned_keys() == kept | {f"ours/{live}"}

    @pytest.mark.parametrize(
        ("request_pattern", "permission"),
        [(LIST_VERSIONS, "s3:ListBucketVersions"), (DELETE_VERSION, "s3:DeleteObjectVersion")],
    )
    def test_without_a_permission_plain_deletion_works_and_the_permission_is_named(
        self, s3, group, admin, versioned_keys, caplog, request_pattern, permission
    ):
        key = stored_artifact(group)
        age_jobs(400)
        with s3.denying(request_pattern):
            retention.sweep()
            assert (default_storage.exists(key), PendingDeletion.objects.count()) == (False, 0)
            assert permission in caplog.text
            clean_up_bucket()
        assert f'loadline_storage_missing_permission{{permission="{permission}"}} 1.0' in metrics(admin)
        assert permission in storage_health.get_problems()[0]
        clean_up_bucket()
        assert (versioned_keys(), storage_health.get_problems()) == (set(), [])


def test_a_bucket_without_versioning_needs_no_permission_for_versions(s3, bucket, group, caplog):
    key = stored_artifact(group)
    age_jobs(400)
    with s3.denying(LIST_VERSIONS, DELETE_VERSION):
        retention.sweep()
        clean_up_bucket()
    assert (default_storage.exists(key), storage_health.get_missing_permissions()) == (False, [])
    assert "s3:" not in caplog.text


class TestMultipartUploads:
    @pytest.fixture
    def uploads(self, s3, bucket):
        def start_and_list(*keys):
            for key in keys:
                s3.client.create_multipart_upload(Bucket=bucket, Key=key)
            return s3.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])

        return start_and_list

    def test_only_stale_ones_of_our_own_are_aborted(self, uploads, monkeypatch):
        others = {f"ours-too/{unknown_key()}", unknown_key(), f"ours/staging/{unknown_key()}", "ours/nightly.backup"}
        age = datetime.now(UTC) - uploads(f"ours/{unknown_key()}", *others)[0]["Initiated"]  # moto's is a fixed date
        monkeypatch.setattr(bucket_cleanup, "STALE_UPLOAD_AGE", age + timedelta(hours=1))
        clean_up_bucket()
        assert len(uploads()) == len(others) + 1
        monkeypatch.setattr(bucket_cleanup, "STALE_UPLOAD_AGE", age - timedelta(hours=1))
        clean_up_bucket()
        assert {upload["Key"] for upload in uploads()} == others

    def test_without_a_prefix_another_programs_uploads_stay(self, s3, bucket, use, admin, uploads):
        use(s3.url(bucket))
        storage_marker.adopt(admin)
        uploads(unknown_key(), "videos/large.mp4")
        clean_up_bucket()
        assert [upload["Key"] for upload in uploads()] == ["videos/large.mp4"]

    @pytest.mark.parametrize(
        ("request_pattern", "permission"),
        [(r"GET .*\?uploads", "s3:ListBucketMultipartUploads"), ("DELETE .*uploadId", "s3:AbortMultipartUpload")],
    )
    def test_a_missing_permission_is_named(self, s3, uploads, caplog, request_pattern, permission):
        uploads(f"ours/{unknown_key()}")
        with s3.denying(request_pattern):
            clean_up_bucket()
        assert storage_health.get_missing_permissions() == [permission]
        assert permission in caplog.text
