"""The three kinds of user: local, single sign-on and service account. A user's kind never changes."""

from django.contrib.auth.models import User
from django.db.models import Q
from django.db.models.functions import Now

from apps.core.errors import Forbidden
from apps.core.models import ProviderAccount

EXPIRED = Q(provider_account__expires_at__lte=Now())
"""Matches the single sign-on users who have not signed in for so long that their access has expired."""


def is_service_account(user: User) -> bool:
    return getattr(user, "service_account", None) is not None


def get_provider_account(user: User) -> ProviderAccount | None:
    return getattr(user, "provider_account", None)


def is_local_person(user: User) -> bool:
    return not is_service_account(user) and not get_provider_account(user)


def has_expired(user: User) -> bool:
    """Return true if a single sign-on user must sign in again before anything is done in their name."""
    return get_provider_account(user) is not None and User.objects.filter(EXPIRED, pk=user.pk).exists()


def expired_message(user: User) -> str:
    return f"The access of {user} has expired. They can restore it by signing in to the console."


def require_person(actor: User, action: str, *place: str | int) -> None:
    """Raise Forbidden for a service account, where an action must be attributed to a person."""
    if is_service_account(actor):
        raise Forbidden(f"{actor} is a service account, and only a person can {action}.", *place)
