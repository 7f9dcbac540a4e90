"""Sign webhooks as the Standard Webhooks specification describes, and manage the signing secrets."""

import base64
import hmac
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from apps.core import encryption
from apps.core.db import advisory_locks, clock
from apps.core.errors import Conflict, NotFound
from apps.fleet import encryption_keys
from apps.notifications.models import Channel, PreviousSecret, SubmitterSecret, Subscription
from apps.policies import audit, permissions

OVERLAP_HOURS = 24
"""How long a replaced secret goes on signing beside the new one."""
MAX_PREVIOUS = 10
"""Bounds the size of the `webhook-signature` header."""
_PREFIX = "whsec_"

SecretOwner = Subscription | SubmitterSecret


class SigningSecret(NamedTuple):
    secret: str
    previous_expires_at: datetime | None


def generate_secret() -> str:
    return _PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def _decode_key(secret: str) -> bytes:
    return base64.b64decode(secret.removeprefix(_PREFIX), validate=True)


def validate_secret(secret: str) -> str:
    with suppress(ValueError):
        if secret.startswith(_PREFIX) and 24 <= len(_decode_key(secret)) <= 64:
            return secret
    raise ValueError(f"Must be {_PREFIX} and then 24 to 64 bytes in base64. Left out, one is generated.")


def build_headers(signing_secrets: Sequence[str], message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
    """Return the Standard Webhooks headers, with one signature for each secret."""
    content = f"{message_id}.{timestamp}.".encode() + body
    digests = (hmac.digest(_decode_key(secret), content, "sha256") for secret in signing_secrets)
    signatures = " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)
    return {"webhook-id": message_id, "webhook-timestamp": str(timestamp), "webhook-signature": signatures}


def _lock_for_encryption() -> None:
    advisory_locks.acquire("policy")  # key rotation reads the encrypted values under this lock
    encryption_keys.register()


def _get_current_secret(owner: SecretOwner) -> str:
    return owner.secret() if isinstance(owner, Subscription) else encryption.decrypt(owner.sealed, owner.seal_place)


def _get_unexpired_previous(owner: SecretOwner) -> QuerySet[PreviousSecret]:
    return owner.previous_secrets.filter(expires_at__gt=Now()).order_by("-pk")


def get_active_secrets(owner: SecretOwner) -> list[str]:
    """Return the secrets that sign now: the current one, and then the previous ones that have not expired."""
    active = [_get_current_secret(owner)]
    for sealed in _get_unexpired_previous(owner).values_list("sealed", flat=True):
        with suppress(encryption.CannotDecrypt):  # a secret may have been replaced because its key was lost
            active.append(encryption.decrypt(sealed, owner.seal_place))
    return active


def get_previous_expiry(owner: SecretOwner) -> datetime | None:
    """Return when the last previous secret stops signing, or None if only the current one signs."""
    return _get_unexpired_previous(owner).values_list("expires_at", flat=True).first()


def replace_secret(owner: SecretOwner, secret: str) -> None:
    """Make this the saved owner's secret, and keep the one that it replaces for the overlap.

    The caller holds the lock on policy, and has read the owner under it.
    """
    column = "sealed_secret" if isinstance(owner, Subscription) else "sealed"
    if replaced := getattr(owner, column):
        # Earlier ones stay too: after two replacements in a row, the receiver may still have only the first secret.
        owner.previous_secrets.create(sealed=replaced, expires_at=clock.now() + timedelta(hours=OVERLAP_HOURS))
        owner.previous_secrets.exclude(pk__in=_get_unexpired_previous(owner).values("pk")[:MAX_PREVIOUS]).delete()
    setattr(owner, column, encryption.encrypt(secret, owner.seal_place))
    owner.save(update_fields=[column])


def delete_expired_secrets() -> None:
    PreviousSecret.objects.filter(expires_at__lte=Now()).delete()


@transaction.atomic
def get_subscription_secret(
    actor: User, subscription: Subscription, *, replace: bool = False, revoke_previous: bool = False
) -> SigningSecret:
    """Return a subscription's secret, after replacing it or revoking its previous secrets if asked to."""
    permissions.require(permissions.is_admin(actor), "A subscription's secret is for admins.")
    if replace or revoke_previous:
        _lock_for_encryption()
    if (stored := Subscription.objects.filter(pk=subscription.pk).first()) is None:
        raise NotFound(f"The subscription {subscription} has been deleted.")
    if stored.channel != Channel.WEBHOOK:
        raise Conflict(f"Only webhooks are signed, and {stored} delivers by {stored.channel}.")
    if replace:
        replace_secret(stored, generate_secret())
        audit.log("subscription.secret_replaced", stored.name, actor)
    if revoke_previous and stored.previous_secrets.all().delete()[0]:
        audit.log("subscription.previous_secrets_revoked", stored.name, actor)
    return SigningSecret(_get_current_secret(stored), get_previous_expiry(stored))


def get_or_create_submitter_secret(user_id: int) -> SubmitterSecret:
    if (row := SubmitterSecret.objects.filter(user=user_id).first()) is None:
        with transaction.atomic():
            _lock_for_encryption()
            sealed = encryption.encrypt(generate_secret(), SubmitterSecret(user_id=user_id).seal_place)
            row, _ = SubmitterSecret.objects.get_or_create(user_id=user_id, defaults={"sealed": sealed})
    return row


@transaction.atomic
def get_own_secret(actor: User, *, replace: bool = False, revoke_previous: bool = False) -> SigningSecret:
    """Return the secret for the webhooks of the user's own jobs. See `get_subscription_secret` for the options."""
    permissions.require_role(actor)
    if replace or revoke_previous:
        _lock_for_encryption()
    had_secret = SubmitterSecret.objects.filter(user=actor).exists()
    row = get_or_create_submitter_secret(actor.pk)
    if replace:
        if had_secret:
            replace_secret(row, generate_secret())
        audit.log("user.webhook_secret_replaced", actor.username, actor)
    if revoke_previous and row.previous_secrets.all().delete()[0]:
        audit.log("user.previous_webhook_secrets_revoked", actor.username, actor)
    return SigningSecret(_get_current_secret(row), get_previous_expiry(row))
