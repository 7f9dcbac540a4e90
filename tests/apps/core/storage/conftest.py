import uuid

import pytest

from apps.core.storage import marker as storage_marker
from controlplane.config import storage_url
from tests.support.factories.records import add_group
from tests.support.servers.s3 import S3


@pytest.fixture(scope="package")
def s3():
    with S3() as server:
        yield server


@pytest.fixture
def group(host):
    return add_group(host)


@pytest.fixture
def use(settings):
    """Return a function that makes a URL this process's storage."""

    def use(url):
        settings.STORAGES = settings.STORAGES | {"default": storage_url.parse(url)}
        settings.STORAGE_MEMO = None

    return use


@pytest.fixture
def bucket(s3, use, admin):
    """Create a bucket whose prefix `ours` is the system's storage, and return its name."""
    s3.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
    use(s3.url(f"{name}/ours"))
    storage_marker.verify(may_be_first=True)
    return name
