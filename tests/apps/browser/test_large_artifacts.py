"""Large artifacts go from the browser to storage without being held in memory."""

import hashlib
import io
import os
import tracemalloc
import uuid

import pytest
from django.core.files.storage import default_storage
from PIL import Image

from apps.browser.capture import stitch
from apps.core.job_limits import JobLimits
from apps.core.storage.local import DurableStorage
from apps.core.units import MB
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.models import Attempt
from controlplane.config import storage_url
from tests.apps.browser.support import cause
from tests.support.servers.s3 import S3
from tests.support.servers.sites import Reply


@pytest.fixture(params=["folder", "s3"])
def storage(request, settings, tmp_path):
    if request.param == "folder":
        backend = f"{DurableStorage.__module__}.{DurableStorage.__name__}"
        settings.STORAGES = settings.STORAGES | {"default": {"BACKEND": backend, "OPTIONS": {"location": tmp_path}}}
        yield
        return
    with S3() as s3:
        settings.STORAGES = settings.STORAGES | {"default": storage_url.parse(s3.url())}
        default_storage.exists("loads boto3")
        yield


def download_of(site, data):
    return {"do": "download", "url": site.add("/data.bin", Reply(data, content_type="application/octet-stream"))}


async def test_a_download_is_stored_in_bounded_memory_and_can_be_stored_again(job, site, storage):
    data, attempt = os.urandom(64 * MB + 1), Attempt(job_id=uuid.uuid4(), number=1)
    tracemalloc.start()
    try:
        outcome = await job("<p>", steps=[download_of(site, data)])
        artifact_storage.save_files(attempt, outcome)
        [artifact] = artifact_storage.save_files(attempt, outcome)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 40 * MB
    assert artifact.bytes == len(data)
    with artifact_storage.open_file(artifact) as stored:
        assert hashlib.sha256(stored.read()).digest() == hashlib.sha256(data).digest()


async def test_downloads_in_files_count_towards_the_limit(job, site):
    outcome = await job("<p>", steps=[download_of(site, bytes(2 * MB))] * 2, limits=JobLimits(artifacts_mb=3))

    assert cause(outcome) == ("policy", "limit_exceeded")
    assert outcome.failure.step == 2


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_pieces_are_joined_pixel_for_pixel(mode):
    original = Image.frombytes(mode, (1300, 900), os.urandom(1300 * 900 * len(mode)))

    def piece(*box):
        original.crop(box).save(data := io.BytesIO(), "png", compress_level=0)
        return data.getvalue()

    rows = [[piece(0, top, 1000, bottom), piece(1000, top, 1300, bottom)] for top, bottom in ((0, 500), (500, 900))]
    joined = stitch.stitch_grid(rows, {"format": "png"}, transparent=mode == "RGBA")

    Image.open(io.BytesIO(joined)).verify()
    image = Image.open(io.BytesIO(joined))
    assert (image.mode, image.size) == (mode, original.size)
    assert image.tobytes() == original.tobytes()
