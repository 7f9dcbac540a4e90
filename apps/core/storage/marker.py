"""Verify that a machine uses the fleet's storage, by a marker object in it. Comparing URLs cannot tell that.

A bucket's lifecycle rule can expire the marker like any other object. So it is rewritten regularly, and a missing one
is written again if other evidence shows that the bucket is the fleet's.
"""

import hashlib
import logging
import uuid
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from django.apps import apps
from django.conf import settings
from django.contrib.auth.models import User
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import F, Value
from django.db.models.functions import Now

from apps.core.errors import Conflict, DatabaseNotSetUp
from apps.core.events import event_log
from apps.core.models import BucketAddress, BucketCleanup, Installation
from apps.core.storage import buckets

if TYPE_CHECKING:
    from apps.core.storage.s3 import BucketStorage

logger = logging.getLogger(__name__)

NAME = "loadline-storage"
_SAMPLE_SIZE = 20


def verify(*, may_be_first: bool) -> None:
    """Raise Conflict if this is not the fleet's storage, and StorageUnavailable if it cannot be read.

    With `may_be_first`, write the marker if the fleet has no storage yet.
    """
    installation = Installation.objects.get()
    if not installation.storage_is_marked and not may_be_first:
        raise DatabaseNotSetUp
    mark, stored_mark, bucket = installation.storage_mark, read(), buckets.get_bucket()
    if stored_mark is None and bucket:
        mark = _choose_mark_for_bucket(bucket, installation, may_be_first=may_be_first)
        write(mark)
    elif stored_mark != mark.hex.encode():
        _require_free_to_mark(installation, stored_mark)
        write(mark)
    _save_local_copy(mark.hex.encode())
    _record_address()
    if not installation.storage_is_marked:
        Installation.objects.update(storage_is_marked=True)


def rewrite() -> None:
    """Write the marker again if it is ours. A lifecycle rule counts an object's age from its last write."""
    mark = Installation.objects.get().storage_mark
    if read() == mark.hex.encode():
        write(mark)


def adopt(actor: User, mark: uuid.UUID | None = None) -> None:
    """Make this the fleet's storage. It gets a new mark, so that a host which still uses the old storage is refused."""
    mark = mark or uuid.uuid4()
    if read() != mark.hex.encode():
        write(mark)
    _save_local_copy(mark.hex.encode())
    with transaction.atomic():
        Installation.objects.update(storage_mark=mark, storage_is_marked=True)
        BucketAddress.objects.all().delete()
        BucketCleanup.objects.all().delete()
        _record_address()
        event_log.record("system.storage_adopted", "loadline", actor=actor)


def _choose_mark_for_bucket(bucket: "BucketStorage", installation: Installation, *, may_be_first: bool) -> uuid.UUID:
    """Return the mark to write to a bucket that has no marker, or raise Conflict if the bucket is not the fleet's."""
    mark, address = installation.storage_mark, _hash_address(bucket)
    known = set(BucketAddress.objects.values_list("digest", flat=True))
    if installation.storage_is_marked and known and address not in known:
        raise _build_wrong_storage_error(None)
    newest, must_exist = _get_newest_artifact_keys()
    if not any(map(bucket.exists, newest)):
        # Either our files should be here and are not, or the files here are another system's.
        if must_exist or any(map(buckets.FILE_KEY.fullmatch, bucket.list_first_page())):
            raise _build_wrong_storage_error(None)
        if installation.storage_is_marked and not known:
            # The marker expired before any address was recorded, and no file is left to recognise or to lose.
            if not may_be_first:
                raise _build_wrong_storage_error(None)
            # With a new mark, a host that does find the old marker elsewhere is refused. Two webs derive the same one.
            mark = uuid.uuid5(mark, address)
            with transaction.atomic():
                Installation.objects.update(storage_mark=mark)
                _record_address()
    if installation.storage_is_marked:
        logger.warning("Rewrote the missing storage marker %s. Check the bucket's lifecycle rules.", NAME)
    return mark


def _get_newest_artifact_keys() -> tuple[list[str], bool]:
    """Return the keys of the newest artifacts, and whether any is too recent for a lifecycle rule to have expired."""
    artifacts = apps.get_model("jobs", "Artifact").objects  # `core` cannot import `jobs`
    keys = artifacts.order_by("-pk").values_list("key", flat=True)
    retention = F("job__workload_class__retain_artifacts_days") * Value(timedelta(days=1))
    retained = list(keys.filter(job__finished_at__gt=Now() - retention)[:_SAMPLE_SIZE])
    return retained or list(keys[:_SAMPLE_SIZE]), bool(retained)


def _hash_address(bucket: "BucketStorage") -> str:
    return hashlib.sha256(bucket.address.encode()).hexdigest()


def _record_address() -> None:
    if bucket := buckets.get_bucket():
        BucketAddress.objects.get_or_create(digest=_hash_address(bucket))


def _require_free_to_mark(installation: Installation, stored_mark: bytes | None) -> None:
    memo: Path | None = settings.STORAGE_MEMO
    if installation.storage_is_marked:
        if memo and memo.exists() and memo.read_bytes() == installation.storage_mark.hex.encode():
            return  # this data folder is the storage, and its owner has emptied artifacts/
    elif stored_mark is None or memo:
        return
    raise _build_wrong_storage_error(stored_mark)


def _build_wrong_storage_error(stored_mark: bytes | None) -> Conflict:
    memo: Path | None = settings.STORAGE_MEMO
    place = "its data folder, as LOADLINE_STORAGE_URL is not set" if memo else "the one in LOADLINE_STORAGE_URL"
    problem = "missing" if stored_mark is None else "that of another system, or an earlier one"
    return Conflict(
        f"This machine has another storage than the fleet's: {place}. "
        f"The object {NAME} there is {problem}. "
        "Set LOADLINE_STORAGE_URL to a place that every machine shares, and that no other system uses. "
        "To move the fleet to this storage instead, run `loadline adopt storage` here."
    )


def write(mark: uuid.UUID) -> None:
    default_storage.save(NAME, ContentFile(mark.hex.encode()))


def read() -> bytes | None:
    try:
        with default_storage.open(NAME) as file:
            return bytes(file.read(100))
    except FileNotFoundError:
        return None


def _save_local_copy(mark: bytes) -> None:
    memo: Path | None = settings.STORAGE_MEMO
    # Written only when it changes: a full disk must not keep Loadline from starting.
    if memo and not (memo.exists() and memo.read_bytes() == mark):
        memo.touch(0o600)
        memo.write_bytes(mark)
