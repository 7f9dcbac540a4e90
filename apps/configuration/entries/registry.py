"""Every kind of policy entry, by its key in a policy file."""

from typing import Any

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.kinds.classes import ClassKind
from apps.configuration.entries.kinds.identities import IdentityKind
from apps.configuration.entries.kinds.isolation_policies import IsolationPolicyKind
from apps.configuration.entries.kinds.profiles import ProfileKind
from apps.configuration.entries.kinds.provider_groups import ProviderGroupKind
from apps.configuration.entries.kinds.recurring_jobs import RecurringJobKind
from apps.configuration.entries.kinds.routes import RegionKind, RouteKind
from apps.configuration.entries.kinds.subscriptions import SubscriptionKind
from apps.configuration.entries.kinds.users import UserKind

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
"""In the order in which they are written: each kind comes after those in its `references`."""
