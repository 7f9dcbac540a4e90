"""Save policy entries in tests."""

from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from apps.configuration.entries.changes import PolicyEdit
from apps.configuration.entries.registry import ENTRY_KINDS


@transaction.atomic
def save_entry(key: str, actor: User, data: Any, *, confirmed: bool = False, reason: str = "") -> Any:
    """Create or update the entry with that name. `key` is the key of its list in a policy file."""
    return ENTRY_KINDS[key].save(PolicyEdit(actor, reason), data, confirmed=confirmed)
