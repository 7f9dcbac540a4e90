"""Re-encrypt every stored value with the newest key, while the system is running."""

from dataclasses import dataclass, field

from django.contrib.auth.models import User
from django.db import transaction

from apps.core import encryption
from apps.core.db import advisory_locks
from apps.core.events import event_log
from apps.core.fields import Undecryptable
from apps.core.rendering.formats import pluralize
from apps.fleet import encryption_keys
from apps.identities.models import Identity, Secret, StoredSession
from apps.jobs import key_rotation
from apps.jobs.models import RecurringJob
from apps.notifications.key_rotation import reencrypt_urls
from apps.notifications.models import PreviousSecret, SubmitterSecret, Subscription
from apps.policies import permissions
from apps.policies.models import Route, WorkloadClass


@dataclass
class RotationResult:
    values: int = 0
    unreadable: list[str] = field(default_factory=list)
    """Descriptions of the values that no key decrypts. They are left unchanged."""
    outdated_hosts: list[str] = field(default_factory=list)
    """Hosts that still encrypt with an older key."""


def require_admin(actor: User) -> None:
    permissions.require(permissions.is_admin(actor), "Only an admin rotates the encryption key.")


def reencrypt_all(actor: User) -> RotationResult:
    """Re-encrypt everything. Call it once the new key is first. If it is interrupted, every value stays readable.

    Writers encrypt under the same locks, so one that still has the old key commits before its value is read here.
    """
    require_admin(actor)
    encryption_keys.begin_rotation()
    result = RotationResult()
    with transaction.atomic():
        advisory_locks.acquire("policy")
        for route in Route.objects.exclude(sealed_proxy=None):
            _reseal(route, "sealed_proxy", f"the proxy of the route {route}", result)
        for subscription in Subscription.objects.exclude(sealed_url=None):
            _reseal(subscription, "sealed_url", f"the URL of the subscription {subscription}", result)
            if subscription.sealed_secret:
                _reseal(subscription, "sealed_secret", f"the secret of the subscription {subscription}", result)
        for own in SubmitterSecret.objects.select_related("user"):
            _reseal(own, "sealed", f"the webhook secret of {own.user}", result)
        for previous in PreviousSecret.objects.select_related("subscription", "submitter"):
            _reseal(previous, "sealed", f"a {previous}", result)
        for workload_class in WorkloadClass.objects.all():
            _encrypt_again(
                workload_class, "representative", f"the representative job of the class {workload_class}", result
            )
            _encrypt_again(workload_class, "login", f"the login of the class {workload_class}", result)
        for recurring in RecurringJob.objects.all():
            _encrypt_again(recurring, "job", f"the recurring job {recurring}", result)
        identities = list(Identity.objects.values_list("pk", flat=True))
    for pk in identities:
        with transaction.atomic():
            if identity := Identity.objects.select_for_update(no_key=True).filter(pk=pk).first():
                for session in identity.sessions.all():
                    _reseal(session, "sealed", f"the session of {session}", result)
                for secret in identity.secrets.all():
                    _reseal(secret, "sealed", f"the secret {secret} of {identity}", result)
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


def _encrypt_again(row: WorkloadClass | RecurringJob, field: str, what: str, done: RotationResult) -> None:
    """Write an EncryptedJSONField's value back, which encrypts it with the newest key."""
    if isinstance(value := getattr(row, field), Undecryptable):
        done.unreadable.append(what)
    elif value is not None:
        row.save(update_fields=[field])
        done.values += 1


def _reseal(
    row: Route | StoredSession | Secret | Subscription | SubmitterSecret | PreviousSecret,
    column: str,
    what: str,
    done: RotationResult,
) -> None:
    try:
        text = encryption.decrypt(getattr(row, column), row.seal_place)
    except encryption.CannotDecrypt:
        done.unreadable.append(what)
        return
    type(row)._default_manager.filter(pk=row.pk).update(**{column: encryption.encrypt(text, row.seal_place)})
    done.values += 1
