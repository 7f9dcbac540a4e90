"""A bucket whose lifecycle rule expires every object, the storage marker included."""

import pytest

from apps.configuration import bucket_cleanup
from apps.core.errors import Conflict
from apps.core.models import BucketAddress, Installation
from apps.core.storage import marker as storage_marker
from tests.apps.core.storage.support import age_jobs, clean_up_bucket, stored_artifact, unknown_key

MARKER = f"ours/{storage_marker.NAME}"


@pytest.fixture
def expire(s3, bucket):
    def expire(*names):
        for name in (storage_marker.NAME, *names):
            s3.client.delete_object(Bucket=bucket, Key=f"ours/{name}")

    return expire


@pytest.fixture(params=["address recorded", "just upgraded from 0.1.0"])
def _either_history(request, bucket):
    if request.param != "address recorded":
        BucketAddress.objects.all().delete()


def assert_refused(may_be_first=True):
    with pytest.raises(Conflict, match="another storage"):
        storage_marker.verify(may_be_first=may_be_first)
    assert storage_marker.read() is None


def test_the_marker_is_rewritten_so_that_it_never_gets_old(s3, bucket):
    s3.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})

    def versions():
        return [row["VersionId"] for row in s3.client.list_object_versions(Bucket=bucket)["Versions"]]

    before = versions()
    clean_up_bucket()
    after = versions()
    assert len(after) == 1 and after != before
    bucket_cleanup.run_due()  # it is not due again yet
    assert versions() == after


@pytest.mark.usefixtures("_either_history")
def test_a_bucket_with_our_artifacts_gets_its_marker_back(group, expire):
    mark, older = storage_marker.read(), stored_artifact(group)
    stored_artifact(group)
    expire(older)
    storage_marker.verify(may_be_first=False)
    assert storage_marker.read() == mark


def test_a_known_bucket_in_which_everything_has_expired_gets_its_marker_back(group, expire):
    mark = storage_marker.read()
    expire(stored_artifact(group))
    age_jobs(400)
    clean_up_bucket()
    assert storage_marker.read() == mark


def test_after_an_upgrade_only_web_takes_an_emptied_bucket_and_the_old_mark_no_longer_passes(group, expire):
    old_mark = storage_marker.read()
    expire(stored_artifact(group))
    age_jobs(400)
    BucketAddress.objects.all().delete()
    assert_refused(may_be_first=False)
    storage_marker.verify(may_be_first=True)
    storage_marker.verify(may_be_first=False)
    assert storage_marker.read() not in (None, old_mark)


@pytest.mark.usefixtures("_either_history")
def test_a_bucket_without_the_artifacts_that_are_still_retained_is_refused(group, expire):
    expire(stored_artifact(group))
    assert_refused()


def test_another_empty_prefix_is_refused(s3, bucket, use):
    use(s3.url(f"{bucket}/typo"))
    assert_refused()


@pytest.mark.usefixtures("_either_history")
@pytest.mark.parametrize("is_new_system", [False, True])
def test_a_bucket_with_another_systems_artifacts_is_refused(s3, bucket, expire, is_new_system):
    expire()
    s3.client.put_object(Bucket=bucket, Key=f"ours/{unknown_key()}", Body=b"theirs")
    Installation.objects.update(storage_is_marked=not is_new_system)
    assert_refused()


def test_the_bucket_from_before_an_adoption_is_refused_after_its_marker_expires(s3, bucket, group, admin, use, expire):
    stored_artifact(group)
    use(s3.url(f"{bucket}/new"))
    storage_marker.adopt(admin)
    expire()
    use(s3.url(f"{bucket}/ours"))
    assert_refused()


def test_the_cleanup_leaves_another_systems_storage_alone(s3, bucket, caplog):
    s3.client.put_object(Bucket=bucket, Key=MARKER, Body=b"theirs")
    s3.client.create_multipart_upload(Bucket=bucket, Key=f"ours/{unknown_key()}")
    clean_up_bucket()
    assert storage_marker.read() == b"theirs"
    assert s3.client.list_multipart_uploads(Bucket=bucket)["Uploads"]
    assert "another storage" in caplog.text
