"""The S3 storage backend, and the marker that identifies the fleet's storage."""

import multiprocessing
import shutil
import traceback
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.management import call_command

from apps.core.errors import Conflict, DatabaseNotSetUp
from apps.core.storage import marker as storage_marker
from apps.core.storage.errors import StorageUnavailable
from controlplane.config import storage_url
from tests.support.servers.aws import KEY, SECRET
from tests.support.servers.s3 import BUCKET, S3

MB = 1024 * 1024


@pytest.fixture(scope="module")
def s3():
    with S3() as server:
        yield server


@pytest.fixture
def use(settings):
    def use(url, memo=None):
        settings.STORAGES = settings.STORAGES | {"default": storage_url.parse(url)}
        settings.STORAGE_MEMO = memo

    return use


@pytest.fixture
def prefix(s3, use):
    name = uuid.uuid4().hex
    use(s3.url(f"{BUCKET}/{name}"))
    yield name
    s3.relay.heal()


def read(name):
    with default_storage.open(name) as file:
        return file.read()


def test_an_object_is_private_and_is_replaced_under_its_own_name(s3, prefix):
    assert [default_storage.save("a/b", ContentFile(content)) for content in (b"first", b"second")] == ["a/b", "a/b"]
    assert read("a/b") == b"second"
    grants = s3.client.get_object_acl(Bucket=BUCKET, Key=f"{prefix}/a/b")["Grants"]
    assert [grant["Grantee"]["Type"] for grant in grants] == ["CanonicalUser"]
    default_storage.delete("a/b")
    assert not default_storage.exists("a/b")
    with pytest.raises(FileNotFoundError):
        read("a/b")


def test_a_missing_bucket_is_not_a_missing_object(s3, use):
    use(s3.url("absent"))
    with pytest.raises(StorageUnavailable, match="NoSuchBucket"):
        read("a")


def test_a_large_object_is_read_in_bounded_memory_and_a_cut_is_an_error(s3, prefix):
    default_storage.save("large", ContentFile(bytes(48 * MB)))
    tracemalloc.start()
    try:
        with default_storage.open("large") as file:
            assert sum(map(len, iter(lambda: file.read(MB), b""))) == 48 * MB
        assert tracemalloc.get_traced_memory()[1] < 12 * MB
    finally:
        tracemalloc.stop()
    with default_storage.open("large") as file:
        s3.relay.refuse()
        with pytest.raises(StorageUnavailable):
            file.read()


@pytest.mark.parametrize("fault", ["refuse", "partition"])
def test_an_absent_server_is_an_error_that_names_no_credential_or_address(s3, prefix, fault):
    default_storage.save("a", ContentFile(b"kept"))
    getattr(s3.relay, fault)()
    with pytest.raises(StorageUnavailable) as raised:
        read("a")
    output = "".join(traceback.format_exception(raised.value))
    assert not [private for private in (KEY, SECRET, "127.0.0.1") if private in output]
    s3.relay.heal()
    assert read("a") == b"kept"


def churn(name):
    for turn in range(15):
        default_storage.save(name, ContentFile(f"{name} {turn}".encode()))
        assert read(name) == f"{name} {turn}".encode()


def test_threads_and_forked_children_each_get_their_own_answers(prefix):
    churn("before")
    children = [
        multiprocessing.get_context("fork").Process(target=churn, args=[f"child{number}"]) for number in range(2)
    ]
    for child in children:
        child.start()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, "abcd"))
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]


@pytest.mark.usefixtures("admin")
class TestMarker:
    def test_only_web_marks_the_storage(self, prefix):
        with pytest.raises(DatabaseNotSetUp):
            storage_marker.verify(may_be_first=False)
        assert not default_storage.exists(storage_marker.NAME)
        storage_marker.verify(may_be_first=True)
        storage_marker.verify(may_be_first=False)

    def test_a_copy_passes_and_an_empty_place_does_not(self, s3, prefix, use, tmp_path):
        storage_marker.verify(may_be_first=True)
        mark = read(storage_marker.NAME)
        use(tmp_path.as_uri())
        with pytest.raises(Conflict, match=r"another storage.*is missing.*adopt storage"):
            storage_marker.verify(may_be_first=True)
        (tmp_path / storage_marker.NAME).write_bytes(mark)
        storage_marker.verify(may_be_first=False)

    def test_another_systems_storage_is_not_taken_over(self, prefix):
        default_storage.save(storage_marker.NAME, ContentFile(b"theirs"))
        with pytest.raises(Conflict, match="another system"):
            storage_marker.verify(may_be_first=True)
        assert read(storage_marker.NAME) == b"theirs"

    def test_a_data_folder_may_be_emptied_but_another_machines_is_refused(self, use, tmp_path):
        use((tmp_path / "artifacts").as_uri(), memo=tmp_path / "memo")
        storage_marker.verify(may_be_first=True)
        shutil.rmtree(tmp_path / "artifacts")
        storage_marker.verify(may_be_first=False)
        assert default_storage.exists(storage_marker.NAME)
        use((tmp_path / "elsewhere").as_uri(), memo=tmp_path / "other-memo")
        with pytest.raises(Conflict, match="LOADLINE_STORAGE_URL is not set"):
            storage_marker.verify(may_be_first=True)

    def test_adopting_a_storage_refuses_the_old_one(self, s3, prefix, use, tmp_path):
        storage_marker.verify(may_be_first=True)
        use(tmp_path.as_uri())
        call_command("adopt", "storage")
        storage_marker.verify(may_be_first=False)
        use(s3.url(f"{BUCKET}/{prefix}"))
        with pytest.raises(Conflict, match="an earlier one"):
            storage_marker.verify(may_be_first=True)
