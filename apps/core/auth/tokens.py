"""API tokens. Only a digest is stored; a token has 256 random bits, so a slow hash would add nothing."""

import hashlib
import secrets
from datetime import datetime, timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import DateTimeField, Q, QuerySet, Value
from django.db.models.functions import Least, Now

from apps.core import sql
from apps.core.auth import accounts
from apps.core.db import raw_sql
from apps.core.errors import Forbidden, Invalid
from apps.core.events import event_log
from apps.core.models import ProviderAccount, Token

MAX_DAYS = 36500
DEFAULT_DAYS = 30
"""The lifetime of a person's token when none is given. A service account's token is permanent by default."""
TEMPORARY_LIFETIME = timedelta(minutes=2)
_TEMPORARY_LABEL = "Lent to a running `loadline submit`"
_NOT_EXPIRED = Q(expires_at=None) | Q(expires_at__gt=Now())


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def visible_to(user: User) -> QuerySet[Token]:
    return (Token.objects.all() if user.is_superuser else user.tokens.all()).select_related("user")


def get_active() -> QuerySet[Token]:
    """Return the tokens that are neither revoked nor expired."""
    return Token.objects.filter(_NOT_EXPIRED, revoked_at=None)


def get_permanent_personal() -> QuerySet[Token]:
    """Return the active tokens that never expire and belong to a person, not to a service account."""
    return get_active().filter(expires_at=None, user__service_account=None)


def _require_owner_or_admin(actor: User, user: User) -> None:
    if actor != user and not actor.is_superuser:
        raise Forbidden("Only an admin can manage another user's tokens.")


def _get_sso_expiry(user: User) -> datetime | None:
    """Return the latest expiry allowed for a single sign-on user's token, or None for other users.

    The provider does not report that it has removed a person, so tokens expire some time after the last sign-in.
    """
    if not (account := ProviderAccount.objects.filter(user=user).annotate(now=Now()).first()):
        return None
    until = account.confirmed_at and account.confirmed_at + timedelta(days=settings.OIDC_TOKEN_DAYS)
    if until and not (account.user.is_superuser or user.grants.exists()):
        raise Invalid(f"{user} is in no group that has a role.", "user")
    if not until or min(until, account.expires_at) <= account.now:
        raise Invalid(f"{user} must first sign in to the console, so that the provider vouches for them.", "user")
    return min(until, account.expires_at)


def _check_permanent(user: User, days: float | None, not_after: datetime | None) -> None:
    """Refuse a permanent token that would have to expire, so that nobody relies on it."""
    if days is not None:
        raise Invalid("A permanent token has no lifetime. Give one or the other.", "permanent")
    if accounts.get_provider_account(user):
        message = f"{user} uses single sign-on, so their tokens always expire. Give a program a service account."
        raise Invalid(message, "permanent")
    if not_after:
        message = "A token that expires cannot make a permanent one. Use the console or `loadline token`."
        raise Invalid(message, "permanent")


@transaction.atomic
def issue(
    actor: User,
    user: User,
    *,
    days: float | None = None,
    permanent: bool = False,
    label: str = "",
    not_after: datetime | None = None,
) -> tuple[Token, str]:
    """Create a token and return it with its secret, which is not stored.

    With neither `days` nor `permanent`, a person's token lasts `DEFAULT_DAYS` and a service account's is permanent.
    """
    _require_owner_or_admin(actor, user)
    if not accounts.is_service_account(user):
        accounts.require_person(actor, "make a person's token")
    # Lock the user, or a token could be created just after all of their tokens were revoked.
    if not User.objects.select_for_update(no_key=True).get(pk=user.pk).is_active:
        raise Invalid(f"The user {user.username} is disabled.", "user")
    if permanent:
        _check_permanent(user, days, not_after)
    elif days is None and not accounts.is_service_account(user):
        days = DEFAULT_DAYS
    if sso_expiry := _get_sso_expiry(user):
        not_after = min(not_after or sso_expiry, sso_expiry)
    if days is not None and not 0 < days <= MAX_DAYS:
        raise Invalid(f"Give a number of days above 0 and up to {MAX_DAYS}.", "expires")
    secret = f"ll_{secrets.token_urlsafe(32)}"
    token = Token.objects.create(
        user=user,
        label=label,
        prefix=secret[:9],
        digest=_hash_secret(secret),
        expires_at=Least(Now() + timedelta(days=days), Value(not_after, DateTimeField())) if days else not_after,
    )
    token.refresh_from_db(fields=["expires_at"])
    event_log.record("token.issued", token.pk, actor=actor, user=user.username, expires_at=token.expires_at)
    return token, secret


@transaction.atomic
def revoke(actor: User, token: Token) -> None:
    _require_owner_or_admin(actor, token.user)
    if Token.objects.filter(pk=token.pk, revoked_at=None).update(revoked_at=Now()):
        event_log.record("token.revoked", token.pk, actor=actor, user=token.user.username)
    token.refresh_from_db(fields=["revoked_at"])


def revoke_all(actor: User | None, user: User) -> int:
    """Revoke all of a user's tokens. The caller has locked the user's row, which keeps new ones from being issued."""
    live = Token.objects.filter(user=user, revoked_at=None)
    # Include expired temporary tokens, since they can be renewed.
    ids = list(live.filter(_NOT_EXPIRED | Q(label=_TEMPORARY_LABEL)).values_list("pk", flat=True))
    live.filter(pk__in=ids).update(revoked_at=Now())
    for pk in ids:
        event_log.record("token.revoked", pk, actor=actor, user=user.username)
    return len(ids)


def issue_temporary(user: User) -> tuple[Token, str]:
    """Issue a short-lived token, which a running command renews. Also delete those that killed commands left."""
    Token.objects.filter(label=_TEMPORARY_LABEL, expires_at__lt=Now()).delete()
    return issue(user, user, days=TEMPORARY_LIFETIME / timedelta(days=1), label=_TEMPORARY_LABEL)


def renew_temporary(token: Token) -> bool:
    """Extend a temporary token, or return false if it has been deleted. A revoked token stays revoked."""
    return bool(Token.objects.filter(pk=token.pk).update(expires_at=Now() + TEMPORARY_LIFETIME))


@transaction.atomic
def delete_temporary(token: Token) -> None:
    if Token.objects.filter(pk=token.pk).delete()[0]:
        event_log.record("token.revoked", token.pk, actor=token.user, user=token.user.username)


def authenticate(secret: str) -> Token | None:
    for row in map(iter, raw_sql.fetch_all(sql.VALID_TOKEN, [_hash_secret(secret)])):
        token = sql.TOKEN.read(row)
        token.user = sql.TOKEN_USER.read(row)
        return token
    return None
