"""Checking that every machine in the fleet can decrypt what any other encrypts. Only key fingerprints are stored."""

import hmac
import logging

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction

from apps.core.errors import Conflict
from apps.core.events import event_log
from apps.core.models import Installation, Keyring
from apps.fleet.models import Host, HostState

logger = logging.getLogger(__name__)

WEB_HOLDER = "loadline web"
"""The keyring holder that stands for all web processes. No host can have this name."""


def fingerprint(key: str) -> str:
    return hmac.new(key.encode(), b"loadline key fingerprint", "sha256").hexdigest()


def _get_own_fingerprints() -> list[str]:
    """Return the fingerprints of this process's keys. The first key is the one that it encrypts with."""
    return [fingerprint(key) for key in [*settings.ENCRYPTION_KEYS(), settings.SECRET_KEY]]


def _get_running_hosts_keys() -> dict[str, list[str]]:
    running = Host.objects.exclude(state__in=[HostState.STOPPED, HostState.LOST]).values("name")
    return dict(Keyring.objects.filter(holder__in=running).values_list("holder", "keys"))


def _lock_installation() -> Installation:
    return Installation.objects.select_for_update().get()


def create_installation() -> None:
    """Record this process's keys as the fleet's, at the first start."""
    Installation.objects.create(secret_key=fingerprint(settings.SECRET_KEY), keys_in_use=_get_own_fingerprints()[:1])


def has_secret_key() -> bool:
    """Return true if this process has the fleet's secret key, as web and every host do."""
    return Installation.objects.filter(secret_key=fingerprint(settings.SECRET_KEY)).exists()


def require_compatible(holder: str = "") -> None:
    """Raise Conflict unless this process can decrypt the fleet's data, and the fleet can decrypt this process's."""
    installation = Installation.objects.get()
    require_can_decrypt(installation)
    if _get_own_fingerprints()[0] not in installation.keys_in_use:
        hosts = {name: keys for name, keys in _get_running_hosts_keys().items() if name != holder}
        # Web is checked against its own last start too, since that may have been another web process that still runs.
        web = dict(Keyring.objects.filter(holder=WEB_HOLDER).values_list("holder", "keys"))
        _require_others_can_decrypt(hosts | web)


@transaction.atomic
def register(holder: str = "") -> None:
    """Check this process's keys and record the one that it encrypts with.

    A long-running process passes a `holder` name, so that other processes are checked against its keys.
    """
    installation = _lock_installation()
    require_compatible(holder)
    _mark_own_key_in_use(installation)
    if holder:
        Keyring.objects.update_or_create(holder=holder, defaults={"keys": _get_own_fingerprints()})


@transaction.atomic
def register_before_migrating(*, dry_run: bool) -> None:
    """Check and record this process's keys, reading only columns that every released schema has."""
    if installation := Installation.objects.select_for_update().only("secret_key", "keys_in_use").first():
        require_can_decrypt(installation)
        if not dry_run:
            _mark_own_key_in_use(installation)


def ensure_registered() -> None:
    """Record again that this process's key is in use, after a rotation that could not see this process running.

    A machine that has dropped the key is then refused, instead of being unable to read the jobs that web accepts.
    """
    if settings.ONE_MACHINE:
        return
    if Installation.objects.exclude(keys_in_use__contains=_get_own_fingerprints()[:1]).exists():
        with transaction.atomic():
            _mark_own_key_in_use(_lock_installation())
        logger.warning("Web encrypts with a key that has been rotated out. Restart it with the new key first.")


@transaction.atomic
def begin_rotation() -> None:
    installation = _lock_installation()
    require_can_decrypt(installation)
    _require_others_can_decrypt(_get_running_hosts_keys())
    _mark_own_key_in_use(installation)


@transaction.atomic
def end_rotation() -> list[str]:
    """Stop requiring the older keys. Return the hosts that still encrypt with one, which keeps that key in use."""
    installation, newest = _lock_installation(), _get_own_fingerprints()[0]
    hosts = {} if settings.ONE_MACHINE else _get_running_hosts_keys()
    _set_keys_in_use(installation, {newest, *(keys[0] for keys in hosts.values())})
    return sorted(name for name, keys in hosts.items() if keys[0] != newest)


@transaction.atomic
def adopt(actor: User) -> bool:
    """Make this process's keys the fleet's. Return false if that drops a key that was in use."""
    installation, held = _lock_installation(), _get_own_fingerprints()
    has_all_keys = set(installation.keys_in_use) <= set(held)
    Installation.objects.update(secret_key=fingerprint(settings.SECRET_KEY))
    _set_keys_in_use(installation, {held[0], *(key for key in installation.keys_in_use if key in held)})
    event_log.record("system.keys_adopted", "loadline", actor=actor, lost_a_key=not has_all_keys)
    return has_all_keys


def _mark_own_key_in_use(installation: Installation) -> None:
    _set_keys_in_use(installation, {*installation.keys_in_use, _get_own_fingerprints()[0]})


def _set_keys_in_use(installation: Installation, keys: set[str]) -> None:
    if keys != set(installation.keys_in_use):
        Installation.objects.update(keys_in_use=sorted(keys))


def require_can_decrypt(installation: Installation) -> None:
    if installation.secret_key != fingerprint(settings.SECRET_KEY):
        raise Conflict(
            "This machine's secret key is not the fleet's. Set LOADLINE_SECRET_KEY to the value that web first "
            "started with; if it had none, that is in the file secret-key in its data folder. "
            "To change the fleet's key to this one instead, run `loadline adopt keys` here."
        )
    if not set(installation.keys_in_use) <= set(_get_own_fingerprints()):
        raise Conflict(
            "This machine lacks an encryption key that the fleet's data is encrypted with. "
            "Set LOADLINE_ENCRYPTION_KEYS as on the other machines: an old key can go only after "
            "`loadline rotate-key`. If the key is lost, `loadline adopt keys` gives up what it encrypted."
        )


def _require_others_can_decrypt(keyrings: dict[str, list[str]]) -> None:
    lacking = sorted(holder for holder, keys in keyrings.items() if _get_own_fingerprints()[0] not in keys)
    # On a single machine, every process rereads the same key file whenever it needs a key.
    if lacking and not settings.ONE_MACHINE:
        raise Conflict(
            f"This machine would use an encryption key that others lack: {', '.join(lacking)}. "
            "Set LOADLINE_ENCRYPTION_KEYS as on them. To bring in a new key, first restart every machine with it "
            "in second place (OLD,NEW), and only then put it first."
        )
