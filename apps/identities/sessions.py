"""Store an identity's session between jobs, and track its logins."""

import json
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import F
from django.db.models.functions import Now

from apps.core import encryption
from apps.core.events import event_log
from apps.identities.models import Identity, SessionState, StoredSession

MAX_UNCONFIRMED_LOGINS = 2
"""One interrupted login may have been correct. After two, protecting the account matters more than the jobs."""


@dataclass(frozen=True)
class SessionKey:
    identity_id: int
    profile_id: int
    region_id: int


@dataclass(frozen=True)
class CheckedOutSession:
    """A job's copy of a session. Only the holder of the identity's lease may check one out or in."""

    key: SessionKey
    generation: int
    saved_at: datetime | None
    """When the stored session was saved, or None if there was none."""
    storage: dict[str, Any] = field(repr=False)
    is_uncertain: bool = False

    @property
    def is_new(self) -> bool:
        return self.saved_at is None


def _get_stored_session(key: SessionKey) -> StoredSession | None:
    return StoredSession.objects.filter(**asdict(key)).first()


def check_out(key: SessionKey) -> CheckedOutSession:
    generation = Identity.objects.values_list("generation", flat=True).get(pk=key.identity_id)
    if (stored := _get_stored_session(key)) is None:
        return CheckedOutSession(key, generation, None, {})
    storage = json.loads(encryption.decrypt(stored.sealed, stored.seal_place))
    return CheckedOutSession(key, generation, stored.saved_at, storage, stored.state == SessionState.UNCERTAIN)


def _lock_identity(key: SessionKey) -> Identity:
    """Serialize a job's write and an import. The identity is locked because there may be no session row yet."""
    return Identity.objects.select_for_update(no_key=True).get(pk=key.identity_id)


def _write(key: SessionKey, storage: dict[str, Any], state: SessionState) -> None:
    encrypted = encryption.encrypt(json.dumps(storage), StoredSession(**asdict(key)).seal_place)
    values = {"sealed": encrypted, "state": state, "saved_at": Now()}
    StoredSession.objects.update_or_create(**asdict(key), defaults=values)


def check_in(copy: CheckedOutSession, storage: dict[str, Any], *, uncertain: bool) -> None:
    """Save a job's session, unless someone imported or forgot the session while the job ran."""
    identity = _lock_identity(copy.key)
    stored = _get_stored_session(copy.key)
    if (stored.saved_at if stored else None) != copy.saved_at:
        return
    if copy.is_new and identity.generation != copy.generation:  # forgotten, although there was no row to delete
        return
    _write(copy.key, storage, SessionState.UNCERTAIN if uncertain else SessionState.SAVED)
    if uncertain:
        event_log.record("identity.session_uncertain", identity.name)


def replace(key: SessionKey, storage: dict[str, Any]) -> None:
    """Store an imported session. A job that is already running will not overwrite it."""
    _lock_identity(key)
    _write(key, storage, SessionState.SAVED)


def mark_uncertain(key: SessionKey) -> None:
    """Record that a job used the session but did not check it in, so the site may have issued a newer one."""
    identity = _lock_identity(key)
    if StoredSession.objects.filter(**asdict(key), state=SessionState.SAVED).update(state=SessionState.UNCERTAIN):
        event_log.record("identity.session_uncertain", identity.name)


def record_overrun(identity: Identity, job_id: object) -> None:
    Identity.objects.filter(pk=identity.pk).update(overruns=F("overruns") + 1)
    event_log.record("identity.overrun", identity.name, job=job_id)


def record_login_attempt(identity_id: int) -> None:
    Identity.objects.filter(pk=identity_id).update(open_logins=F("open_logins") + 1)


def record_login_result(
    identity: Identity, job_id: object, since: datetime, *, is_accepted: bool, is_refused: bool
) -> None:
    """Reset the count or block further logins, after an attempt that ran from `since` and may have logged in."""
    row = Identity.objects.filter(pk=identity.pk, needs_login=False)
    if is_accepted:
        row.update(open_logins=0)
        event_log.record("identity.logged_in", identity.name, job=job_id)
        return
    to_block = row if is_refused else row.filter(open_logins__gte=MAX_UNCONFIRMED_LOGINS)
    # A secret or a client certificate that was changed during the attempt has not been tried yet.
    if to_block.exclude(secrets__set_at__gt=since).exclude(certificates__set_at__gt=since).update(needs_login=True):
        data = {"class": identity.workload_class.name, "job": job_id}
        event_log.record("identity.needs_login", identity.name, actor=None, wake=False, **data)
