"""The S3 storage backend. Django imports it, and so boto3, only if it is configured, and on first use."""

import contextlib
import io
import logging
import os
import threading
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import urllib3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from django.core.files import File
from storages.backends.s3 import S3Storage

from apps.core.storage.buckets import PermissionMissing
from apps.core.storage.errors import StorageUnavailable

logger = logging.getLogger(__name__)

PAGE_SIZE = 1000
_CLIENT_CONFIG = Config(
    connect_timeout=3,
    read_timeout=5,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=50,
    # Many S3-compatible servers refuse the trailing checksums that boto3 sends by default.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


@contextlib.contextmanager
def _translate_errors(permission: str = "") -> Iterator[None]:
    """Convert boto3's errors to ours, keeping only their names: the text can quote the key id and the endpoint.

    With a `permission`, AccessDenied becomes PermissionMissing, which names it.
    """
    try:
        yield
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code == "NoSuchKey":
            raise FileNotFoundError(code) from None
        if code == "AccessDenied" and permission:
            raise PermissionMissing(permission) from None
        raise StorageUnavailable(f"it answers {code}") from None
    except (BotoCoreError, Boto3Error, urllib3.exceptions.HTTPError) as error:
        raise StorageUnavailable(type(error).__name__) from None


class _StreamingDownload(io.RawIOBase):
    def __init__(self, body: Any) -> None:
        self._body = body

    def readable(self) -> bool:
        return True

    @_translate_errors()
    def readinto(self, buffer: Any) -> int:
        data = self._body.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._body.close()
        super().close()


class BucketStorage(S3Storage):
    """Objects get no ACL, so they are as private as the bucket. Saving a name again replaces the object."""

    def __init__(self, **options: Any) -> None:
        super().__init__(client_config=_CLIENT_CONFIG, transfer_config=TransferConfig(use_threads=False), **options)
        self._logged_errors: set[str] = set()
        self._forget_connections()
        os.register_at_fork(after_in_child=self._forget_connections)

    def _forget_connections(self) -> None:
        """Drop all connections, so that a forked child does not read responses from its parent's sockets."""
        self._connecting = threading.Lock()
        self._shared: Any = None
        self._connections = threading.local()
        self._bucket = None

    @property
    def connection(self) -> Any:
        """One connection for all threads, whose calls all go through its thread-safe client."""
        with self._connecting:
            self._shared = self._shared or super().connection
            return self._shared

    @_translate_errors()
    def _open(self, name: str, mode: str = "rb") -> File:
        # django-storages' own file downloads the whole object before its first byte can be read.
        body = self.bucket.Object(self._normalize_name(name)).get()["Body"]
        return File(io.BufferedReader(_StreamingDownload(body)), name)

    _save = _translate_errors()(S3Storage._save)
    listdir = _translate_errors()(S3Storage.listdir)
    exists = _translate_errors()(S3Storage.exists)

    @property
    def address(self) -> str:
        """The endpoint, bucket and prefix, without credentials."""
        return f"{self._client.meta.endpoint_url}/{self.bucket_name}/{self._prefix}"

    @property
    def _client(self) -> Any:
        return self.connection.meta.client

    @property
    def _prefix(self) -> str:
        return f"{self.location}/" if self.location else ""

    def delete(self, name: str) -> None:
        """Delete the object, and in a versioned bucket also its versions and delete markers."""
        with contextlib.suppress(FileNotFoundError):  # some servers answer NoSuchKey, where AWS reports success
            with _translate_errors():
                response = self._client.delete_object(Bucket=self.bucket_name, Key=self._prefix + name)
            if response.get("DeleteMarker"):
                self._try_to_delete_old_versions(name)

    def _try_to_delete_old_versions(self, name: str) -> None:
        """Leave the versions to the daily bucket cleanup on any failure, since the object itself is deleted."""
        try:
            self.delete_old_versions(name)
        except StorageUnavailable as error:
            if str(error) not in self._logged_errors:
                self._logged_errors.add(str(error))
                logger.warning("Could not delete the old versions of deleted files. %s", str(error))

    def delete_old_versions(self, name: str) -> None:
        """Delete the object's noncurrent versions and its delete markers. A current version stays."""
        key = self._prefix + name
        with _translate_errors("s3:ListBucketVersions"):
            paginator = self._client.get_paginator("list_object_versions")
            pages = list(paginator.paginate(Bucket=self.bucket_name, Prefix=key))
        versions = [version for page in pages for version in page.get("Versions", []) if not version["IsLatest"]]
        # The markers go last. Without them, a version that could not be deleted would become current again.
        for version in [*versions, *(marker for page in pages for marker in page.get("DeleteMarkers", []))]:
            if version["Key"] == key:  # the listing also has longer keys that start with this one
                with contextlib.suppress(FileNotFoundError), _translate_errors("s3:DeleteObjectVersion"):
                    self._client.delete_object(Bucket=self.bucket_name, Key=key, VersionId=version["VersionId"])

    @_translate_errors("s3:ListBucketVersions")
    def list_names_with_old_versions(self, after: str) -> tuple[list[str], str]:
        """Read one page of versions, and return the names that have noncurrent versions or delete markers.

        Also return the value of `after` for the next page, which is empty after the last one.
        """
        start = {"KeyMarker": self._prefix + after} if after else {}
        page = self._client.list_object_versions(
            Bucket=self.bucket_name, Prefix=self._prefix, MaxKeys=PAGE_SIZE, **start
        )
        versions, markers = page.get("Versions", []), page.get("DeleteMarkers", [])
        keys = {version["Key"] for version in versions if not version["IsLatest"]} | {row["Key"] for row in markers}
        # The next page starts after the last key, whose older versions this page may not have reached.
        last = max(row["Key"] for row in [*versions, *markers]) if page["IsTruncated"] else ""
        # Some servers list the key `after` again, which must not keep a caller from advancing.
        names = sorted(key.removeprefix(self._prefix) for key in keys | {last} if key > self._prefix + after)
        return names, names[-1] if names and last else ""

    @_translate_errors()
    def has_version_id(self, name: str) -> bool:
        """Return whether the object was written to a bucket with versioning."""
        return "VersionId" in self._client.head_object(Bucket=self.bucket_name, Key=self._prefix + name)

    @_translate_errors("s3:ListBucketMultipartUploads")
    def list_uploads_started_before(self, cutoff: datetime) -> list[tuple[str, str]]:
        """Return the name and upload id of each unfinished multipart upload under the prefix."""
        paginator = self._client.get_paginator("list_multipart_uploads")
        return [
            (upload["Key"].removeprefix(self._prefix), upload["UploadId"])
            for page in paginator.paginate(Bucket=self.bucket_name, Prefix=self._prefix)
            for upload in page.get("Uploads", [])
            if upload["Key"].startswith(self._prefix) and upload["Initiated"] < cutoff
        ]

    @_translate_errors("s3:AbortMultipartUpload")
    def abort_upload(self, name: str, upload_id: str) -> None:
        with contextlib.suppress(self._client.exceptions.NoSuchUpload):
            self._client.abort_multipart_upload(Bucket=self.bucket_name, Key=self._prefix + name, UploadId=upload_id)

    @_translate_errors()
    def list_first_page(self) -> list[str]:
        """Return the first page of object names under the prefix."""
        page = self._client.list_objects(Bucket=self.bucket_name, Prefix=self._prefix, MaxKeys=PAGE_SIZE)
        return [row["Key"].removeprefix(self._prefix) for row in page.get("Contents", [])]
