"""Re-encrypt every stored value with the newest key, while the system is running."""

from dataclasses import dataclass, field
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Manager, QuerySet

from apps.core.db import advisory_locks
from apps.core.events import event_log
from apps.core.key_rotation import reencrypt_column
from apps.core.rendering.formats import pluralize
from apps.fleet import encryption_keys
from apps.identities.models import Identity
from apps.jobs import key_rotation
from apps.jobs.models import RecurringJob
from apps.notifications.key_rotation import reencrypt_urls
from apps.notifications.models import PreviousSecret, SubmitterSecret, Subscription
from apps.policies import permissions
from apps.policies.models import Route, WorkloadClass

_POLICY_COLUMNS: list[tuple[Manager[Any], str, str]] = [
    (Route.objects, "sealed_proxy", "the proxy of the route {row}"),
    (Subscription.objects, "sealed_url", "the URL of the subscription {row}"),
    (Subscription.objects, "sealed_secret", "the secret of the subscription {row}"),
    (SubmitterSecret.objects, "sealed", "the webhook secret of {row.user}"),
    (PreviousSecret.objects, "sealed", "a {row}"),
    (WorkloadClass.objects, "representative", "the representative job of the class {row}"),
    (WorkloadClass.objects, "login", "the login of the class {row}"),
    (RecurringJob.objects, "job", "the recurring job {row}"),
]
"""The encrypted columns that are written under the policy lock."""


@dataclass
class RotationResult:
    values: int = 0
    unreadable: list[str] = field(default_factory=list)
    """Descriptions of the values that no key decrypts. They are left unchanged."""
    outdated_hosts: list[str] = field(default_factory=list)
    """Hosts that still encrypt with an older key."""

    def reencrypt(self, rows: QuerySet[Any], column: str, description: str) -> None:
        """Re-encrypt a column, and add the outcome to this result. `description` is formatted with a failed `row`."""
        count, undecryptable = reencrypt_column(rows, column)
        self.values += count
        self.unreadable += [description.format(row=row) for row in undecryptable]


def require_admin(actor: User) -> None:
    permissions.require(permissions.is_admin(actor), "Only an admin rotates the encryption key.")


def reencrypt_all(actor: User) -> RotationResult:
    """Re-encrypt everything. Call it once the new key is first. If it is interrupted, every value stays readable."""
    require_admin(actor)
    encryption_keys.begin_rotation()
    result = RotationResult()
    # Writers encrypt under the same locks, so one that still has the old key commits before its value is read here.
    with transaction.atomic():
        advisory_locks.acquire("policy")
        for rows, column, description in _POLICY_COLUMNS:
            result.reencrypt(rows.all(), column, description)
        identities = list(Identity.objects.values_list("pk", flat=True))
    for pk in identities:
        with transaction.atomic():
            if identity := Identity.objects.select_for_update(no_key=True).filter(pk=pk).first():
                result.reencrypt(identity.sessions.defer("sealed"), "sealed", "the session of {row}")
                result.reencrypt(identity.secrets.defer("sealed"), "sealed", "the secret {row} of {row.identity}")
                result.reencrypt(identity.certificates.defer("sealed"), "sealed", "the client certificate of {row}")
    job_inputs = key_rotation.rewrap_all()
    result.values += job_inputs.count
    if job_inputs.undecryptable:
        result.unreadable.append(f"the input of {pluralize(job_inputs.undecryptable, 'job')}")
    urls, undecryptable_urls = reencrypt_urls()
    result.values += urls
    if undecryptable_urls:
        result.unreadable.append(f"{pluralize(undecryptable_urls, 'webhook URL')} of undelivered notifications")
    with transaction.atomic():
        result.outdated_hosts = encryption_keys.end_rotation()
        event_log.record(
            "system.key_rotated", "loadline", actor=actor, values=result.values, unreadable=len(result.unreadable)
        )
    return result
