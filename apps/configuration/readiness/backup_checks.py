"""The readiness check that a backup exists and could be restored on another machine."""

from apps.configuration.backups import history
from apps.configuration.backups.history import KeySource
from apps.configuration.readiness.findings import CheckStatus, Finding, Fix, FixRole
from apps.core.rendering.formats import format_duration

_BACK_UP = Fix("Make a backup with a passphrase", FixRole.ADMIN, "loadline backup loadline.backup")
_CONFIRM = Fix("Copy the keys off the machine, and confirm it", FixRole.ADMIN, "loadline confirm-keys")


def check_latest_backup() -> Finding:
    latest = next(iter(history.get_recent_backups()), None)
    if latest is None:
        return Finding(CheckStatus.TO_DO, "No backup has been made.", fixes=(_BACK_UP,))
    age = f"The latest backup is {format_duration(latest.age_s)} old"
    if latest.key_source == KeySource.PASSPHRASE:
        return Finding(CheckStatus.DONE, f"{age}, and holds its keys under a passphrase.")
    if latest.keys_confirmed:
        return Finding(CheckStatus.DONE, f"{age}, and an admin has confirmed a copy of its keys.")
    message = f"{age}. Its keys are not in it, and nobody has confirmed a copy of them."
    return Finding(CheckStatus.TO_DO, message, fixes=(_CONFIRM, _BACK_UP))
