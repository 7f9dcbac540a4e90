"""What callers need to know about S3 storage without importing boto3, which is slow to load."""

import re
from typing import TYPE_CHECKING, cast

from django.conf import settings
from django.core.files.storage import default_storage

from apps.core.storage.errors import StorageUnavailable

if TYPE_CHECKING:
    from apps.core.storage.s3 import BucketStorage

FILE_KEY = re.compile(r"[0-9a-f]{2}/(?P<job>[0-9a-f]{32})-\d+-\d+|comparisons/\d+-[0-9a-f]{16}")
"""The keys of artifacts and of comparisons' outputs. Other objects in a bucket may belong to another program."""


class PermissionMissing(StorageUnavailable):
    def __init__(self, permission: str) -> None:
        super().__init__(f"it denies {permission}")
        self.permission = permission


def is_configured() -> bool:
    return bool(settings.STORAGES["default"]["BACKEND"] == "apps.core.storage.s3.BucketStorage")


def get_bucket() -> "BucketStorage | None":
    """Return the storage if it is a bucket, or None if it is a folder."""
    return cast("BucketStorage", default_storage) if is_configured() else None
