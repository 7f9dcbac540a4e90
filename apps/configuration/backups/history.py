"""Decide from the event log which backups count as a success, and record that an operator holds the keys."""

import hashlib
from enum import StrEnum
from typing import Any, NamedTuple

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction

from apps.configuration import sql
from apps.configuration.backups.archive import BackupHeader, SystemKeys
from apps.core.db import raw_sql
from apps.core.errors import Conflict
from apps.core.events import event_log
from apps.core.models import Installation
from apps.core.rendering.formats import format_command
from apps.fleet import encryption_keys
from apps.policies import permissions

BACKED_UP = "system.backed_up"
UNCONFIRMED = "system.backup_unconfirmed"
_CONFIRMED = "system.keys_confirmed"
_FINGERPRINT_LENGTH = 16
_KEY_CHANGES = ("system.key_rotated", "system.keys_adopted")


class KeySource(StrEnum):
    """Where a restore would get a backup's keys."""

    PASSPHRASE = "passphrase"
    ENVIRONMENT = "environment"
    DATA_FOLDER = "data_folder"


class _LoggedEvent(NamedTuple):
    pk: int
    kind: str
    data: dict[str, Any]
    age_s: float


class LoggedBackup(NamedTuple):
    age_s: float
    key_source: KeySource
    keys_confirmed: bool


def is_success(key_source: KeySource, keys_confirmed: bool) -> bool:
    """Return whether a backup counts. Only keys in the data folder need a confirmation: no operator chose them."""
    return keys_confirmed or key_source != KeySource.DATA_FOLDER


def get_current_keys() -> SystemKeys:
    return SystemKeys(settings.SECRET_KEY, settings.ENCRYPTION_KEYS())


def get_current_key_source() -> KeySource:
    """Return ENVIRONMENT only if no key is read from a file."""
    variables = {"LOADLINE_SECRET_KEY", "LOADLINE_ENCRYPTION_KEYS"}
    return KeySource.ENVIRONMENT if variables.issuperset(settings.DATA.key_locations()) else KeySource.DATA_FOLDER


def get_fingerprints(system_keys: SystemKeys) -> list[str]:
    """Return a short fingerprint of each key, for the event log."""
    keys = (system_keys.secret, *system_keys.encryption)
    return [encryption_keys.fingerprint(key)[:_FINGERPRINT_LENGTH] for key in keys]


def confirmation_code(key_fingerprints: list[str]) -> str:
    """Return the argument of `confirm-keys`. It changes with the keys, so a script cannot confirm future ones."""
    return hashlib.sha256(" ".join(sorted(key_fingerprints)).encode()).hexdigest()[:12]


def confirmation_command(key_fingerprints: list[str]) -> str:
    return format_command("confirm-keys", confirmation_code(key_fingerprints))


def require_admin(actor: User) -> None:
    permissions.require(permissions.is_admin(actor), "Only an admin confirms that the keys have been copied.")


@transaction.atomic
def confirm(actor: User, code: str) -> None:
    """Record that the actor has a copy of the current keys away from this machine."""
    require_admin(actor)
    encryption_keys.require_can_decrypt(Installation.objects.get())
    current = get_fingerprints(get_current_keys())
    if code != confirmation_code(current):
        raise Conflict(
            "This code is not the one for the current keys, which may have been rotated since it was printed. "
            "Run `loadline confirm-keys` to see which keys to copy, and their code."
        )
    event_log.record(_CONFIRMED, "loadline", actor=actor, key_fingerprints=current)


def are_confirmed(key_fingerprints: list[str]) -> bool:
    return _is_covered_by(_get_recent_events(_CONFIRMED), key_fingerprints)


def has_safe_keys(header: BackupHeader) -> bool:
    """Return whether a backup's keys would survive this machine: they are in the file, or a copy is confirmed."""
    needed = [fingerprint[:_FINGERPRINT_LENGTH] for fingerprint in (header.secret_key, *header.encryption_keys)]
    return header.encrypted_keys is not None or are_confirmed(needed)


def get_recent_backups() -> list[LoggedBackup]:
    """Return the latest backups, newest first, in one query."""
    logged = _get_recent_events(BACKED_UP, UNCONFIRMED, _CONFIRMED, *_KEY_CHANGES)
    confirmations = [event for event in logged if event.kind == _CONFIRMED]
    last_key_change = max((event.pk for event in logged if event.kind in _KEY_CHANGES), default=0)
    # Version 0.1.0 did not log which keys a backup needs. They are the current ones, unless those changed afterwards.
    fingerprints = get_fingerprints(get_current_keys())
    assumed: dict[str, Any] = {"key_source": get_current_key_source(), "key_fingerprints": fingerprints}
    backups = []
    for event in logged:
        if event.kind in (BACKED_UP, UNCONFIRMED) and ("key_source" in event.data or event.pk > last_key_change):
            data = assumed | event.data
            confirmed = _is_covered_by(confirmations, data["key_fingerprints"])
            backups.append(LoggedBackup(event.age_s, KeySource(data["key_source"]), confirmed))
    return backups


def get_latest_age_s() -> float | None:
    """Return the age of the data in the latest successful backup, or None if there is none."""
    ages = (backup.age_s for backup in get_recent_backups() if is_success(backup.key_source, backup.keys_confirmed))
    return next(ages, None)


def _get_recent_events(*kinds: str) -> list[_LoggedEvent]:
    return [_LoggedEvent(*row) for row in raw_sql.fetch_all(sql.RECENT_EVENTS, [list(kinds)])]


def _is_covered_by(confirmations: list[_LoggedEvent], key_fingerprints: list[str]) -> bool:
    return any(set(key_fingerprints) <= set(event.data["key_fingerprints"]) for event in confirmations)
