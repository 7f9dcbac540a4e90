"""Report what keeps retention from deleting stored files, for `status` and the metrics."""

from apps.core.models import BucketCleanup
from apps.core.rendering.formats import pluralize
from apps.core.storage import buckets, deletion_queue

_VERSION_PERMISSIONS = ("s3:ListBucketVersions", "s3:DeleteObjectVersion")


def get_missing_permissions() -> list[str]:
    """Return the permissions that S3 denied in the latest bucket cleanup."""
    if not buckets.is_configured():
        return []
    return sorted(BucketCleanup.objects.exclude(missing_permission="").values_list("missing_permission", flat=True))


def get_problems() -> list[str]:
    """Return a phrase for each reason why expired data is still stored."""
    count = deletion_queue.count_failed()
    problems = [f"{pluralize(count, 'expired file')} could not be deleted"] if count else []
    denied = (permission for permission in get_missing_permissions() if permission in _VERSION_PERMISSIONS)
    return problems + [f"deleted files keep their versions, because S3 denies {permission}" for permission in denied]
