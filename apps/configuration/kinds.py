"""Every kind of policy, by its key in a file. `Kind` in entries/kind.py has what each offers."""

from typing import Any

from apps.configuration.entries.classes import ClassKind
from apps.configuration.entries.identities import IdentityKind
from apps.configuration.entries.isolation import IsolationPolicyKind
from apps.configuration.entries.kind import EntryKind
from apps.configuration.entries.profiles import ProfileKind
from apps.configuration.entries.provider_groups import ProviderGroupKind
from apps.configuration.entries.recurring import RecurringJobKind
from apps.configuration.entries.routes import RegionKind, RouteKind
from apps.configuration.entries.subscriptions import SubscriptionKind
from apps.configuration.entries.users import UserKind

__all__ = ["ENTRY_KINDS", "EntryKind"]

ENTRY_KINDS: dict[str, EntryKind[Any]] = {
    kind.key: kind
    for kind in (
        UserKind(),
        ProviderGroupKind(),
        RegionKind(),
        RouteKind(),
        IsolationPolicyKind(),
        ProfileKind(),
        ClassKind(),
        IdentityKind(),
        RecurringJobKind(),
        SubscriptionKind(),
    )
}
"""In the order in which they are written: a kind's `references` come before it."""
