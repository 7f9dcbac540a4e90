"""Single sign-on users: creating them at sign-in, and giving them the roles that their provider's groups map to."""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Least, Now

from apps.core.auth import accounts
from apps.core.db import advisory_locks
from apps.core.errors import Forbidden
from apps.core.events import event_log
from apps.core.models import ProviderAccount
from apps.policies import grants, offboarding
from apps.policies.grants import UserRoles
from apps.policies.models import ProviderGroup

USERNAME_SUFFIX = "@sso"
"""Every single sign-on username ends with this and no local one may, so nobody can take a name that policy uses."""


@dataclass(frozen=True)
class ProviderClaims:
    """What the provider says about a person. Only `issuer` and `subject` identify them."""

    issuer: str
    subject: str
    name: str
    email: str
    groups: list[str] | None
    """None if the claim is missing, which is also how some providers report no groups."""


class RoleChange(NamedTuple):
    user: User
    before: UserRoles
    after: UserRoles


def get_provider_groups() -> QuerySet[ProviderGroup]:
    return ProviderGroup.objects.prefetch_related("submits_to").order_by("name")


def get_roles_for_groups(groups: Collection[str], mapped: Iterable[ProviderGroup]) -> UserRoles:
    matching = [group for group in mapped if group.value in groups]
    classes = {workload_class.name for group in matching for workload_class in group.submits_to.all()}
    return UserRoles(sorted({role for group in matching for role in group.roles}), sorted(classes))


def get_members(group: ProviderGroup) -> QuerySet[User]:
    """Return the users who were in the group at their last sign-in."""
    return User.objects.filter(provider_account__groups__contains=[group.value]).order_by("username")


def get_users_without_role() -> QuerySet[User]:
    return User.objects.filter(provider_account__isnull=False, is_superuser=False, grants=None)


def sync_roles(actor: User | None, people: QuerySet[User]) -> list[RoleChange]:
    """Give the users the roles that their groups map to, and return the changes. Call it under the policy lock."""
    mapped, changed = list(get_provider_groups()), []
    known = people.filter(provider_account__isnull=False).select_related("provider_account")
    for user in known.prefetch_related(grants.prefetch_grants()).order_by("username"):
        before, after = grants.get_roles(user), get_roles_for_groups(user.provider_account.groups, mapped)
        if before == after:
            continue
        grants.set_roles(user, after)
        pairs = zip(UserRoles._fields, before, after, strict=True)
        changes = {field: {"from": was, "to": now} for field, was, now in pairs if was != now}
        event_log.record("user.roles_followed", user.username, actor=actor, changes=changes)
        if any(before) != any(after):
            offboarding.end_access(actor, user)
        changed.append(RoleChange(user, before, after))
    return changed


def sign_in(person: ProviderClaims, groups_claim: str) -> User:
    """Return the user for these claims, creating one if needed, or raise Forbidden.

    The groups are stored even if the sign-in is refused, because they may take roles away.
    """
    with transaction.atomic():
        advisory_locks.acquire("policy")
        has_role = any(get_roles_for_groups(person.groups or [], get_provider_groups()))
        user = User.objects.filter(provider_account__issuer=person.issuer, provider_account__subject=person.subject)
        if has_role and not user.exists():
            _create_user(person)
        ProviderAccount.objects.filter(user__in=user).update(groups=person.groups or [], confirmed_at=Now())
        sync_roles(None, user)
        if known := user.first():
            if known.is_active and has_role:
                _extend_access(known)
                if not known.email:
                    user.update(email=_clean_email(person))
                event_log.record("user.signed_in", known.username, actor=known)
                return known
            if not has_role and person.groups is not None:
                # A missing claim may be a fault in the provider's settings, so it does not stop recurring jobs early.
                ProviderAccount.objects.filter(user=known).update(expires_at=Least("expires_at", Now()))
            why = "in no mapped group" if known.is_active else "disabled"
            event_log.record("user.sign_in_refused", known.username, why=why)
    raise Forbidden(_format_refusal(person, known, groups_claim))


def _extend_access(user: User) -> None:
    """Store the new expiry time, so that workers need no single sign-on settings."""
    if User.objects.filter(accounts.EXPIRED, pk=user.pk).exists():
        event_log.record("user.access_restored", user.username)
    ProviderAccount.objects.filter(user=user).update(expires_at=Now() + timedelta(days=settings.OIDC_ACCESS_DAYS))


def _format_refusal(person: ProviderClaims, known: User | None, groups_claim: str) -> str:
    if known and not known.is_active:
        return f"The user {known} is disabled in Loadline. An admin can enable it."
    if person.groups is None:
        return (
            f"The provider knows you, but sent no “{groups_claim}” claim, so you have no role here. Either you are in "
            "no group, or an admin must have the provider send the claim that LOADLINE_OIDC_GROUPS_CLAIM names."
        )
    shown = ", ".join(person.groups[:20]) + (", …" if len(person.groups) > 20 else "")
    return (
        "The provider knows you, but none of your groups has a role in Loadline. Ask an admin to put you in a group "
        f"that has one, or to give one of yours a role. Your groups: {shown or 'none'}."
    )


def _create_user(person: ProviderClaims) -> None:
    user = User.objects.create_user(_pick_username(person))
    ProviderAccount.objects.create(user=user, issuer=person.issuer, subject=person.subject)
    event_log.record("user.joined", user.username, issuer=person.issuer)


def _pick_username(person: ProviderClaims) -> str:
    wanted = unicodedata.normalize("NFKC", person.name.partition("@")[0].lower())
    stem = re.sub(r"[^\w.-]+", "-", wanted)[:60].strip("_.-") or "person"
    digest = hashlib.sha256(f"{person.issuer} {person.subject}".encode()).hexdigest()
    names = (f"{stem}{tail}{USERNAME_SUFFIX}" for tail in ("", f"-{digest[:6]}", f"-{digest}"))
    return next(name for name in names if not User.objects.filter(username__iexact=name).exists())


def _clean_email(person: ProviderClaims) -> str:
    with suppress(ValidationError):
        validate_email(person.email)
        return person.email if len(person.email) <= 254 else ""
    return ""
