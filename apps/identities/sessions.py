"""An identity's storage, between the jobs that use it."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import F
from django.db.models.functions import Now

from apps.core import encryption
from apps.core.events import event_log
from apps.identities.models import Identity, SessionState, StoredSession

MAX_UNCONFIRMED_LOGINS = 2
"""One that was cut short may have been right. After two, the account is in more danger than the jobs are."""


@dataclass(frozen=True)
class SessionKey:
    identity_id: int
    profile_id: int
    region_id: int


@dataclass(frozen=True)
class CheckedOutSession:
    """A job's copy of a session. Only the holder of the identity's lease may take one or hand it back."""

    key: SessionKey
    generation: int
    saved_at: datetime | None
    """Of the stored session that it was copied from, if there was one."""
    storage: dict[str, Any] = field(repr=False)
    is_uncertain: bool = False

    @property
    def is_new(self) -> bool:
        return self.saved_at is None


def _get_stored_session(binding: SessionKey) -> StoredSession | None:
    return StoredSession.objects.filter(**vars(binding)).first()


def check_out(binding: SessionKey) -> CheckedOutSession:
    generation = Identity.objects.values_list("generation", flat=True).get(pk=binding.identity_id)
    if (stored := _get_stored_session(binding)) is None:
        return CheckedOutSession(binding, generation, None, {})
    storage = json.loads(encryption.decrypt(stored.sealed, stored.seal_place))
    return CheckedOutSession(binding, generation, stored.saved_at, storage, stored.state == SessionState.UNCERTAIN)


def _lock_identity(binding: SessionKey) -> Identity:
    """Orders a job's write and an import, also when there is no stored session to lock yet."""
    return Identity.objects.select_for_update(no_key=True).get(pk=binding.identity_id)


def _write(binding: SessionKey, storage: dict[str, Any], state: SessionState) -> None:
    sealed = encryption.encrypt(json.dumps(storage), StoredSession(**vars(binding)).seal_place)
    values = {"sealed": sealed, "state": state, "saved_at": Now()}
    StoredSession.objects.update_or_create(**vars(binding), defaults=values)


def check_in(copy: CheckedOutSession, storage: dict[str, Any], *, uncertain: bool) -> None:
    """Keeps what a job left, unless a person imported or forgot the session while the job ran."""
    identity = _lock_identity(copy.key)
    stored = _get_stored_session(copy.key)
    if (stored.saved_at if stored else None) != copy.saved_at:
        return
    if copy.is_new and identity.generation != copy.generation:  # there was no row for the forgetting to delete
        return
    _write(copy.key, storage, SessionState.UNCERTAIN if uncertain else SessionState.SAVED)
    if uncertain:
        event_log.record("identity.session_uncertain", identity.name)


def replace(binding: SessionKey, storage: dict[str, Any]) -> None:
    """Stores an imported session, which a job that is running now will not overwrite."""
    _lock_identity(binding)
    _write(binding, storage, SessionState.SAVED)


def mark_uncertain(binding: SessionKey) -> None:
    """A job had the session open and did not hand it back, so the site may know a newer one."""
    identity = _lock_identity(binding)
    if StoredSession.objects.filter(**vars(binding), state=SessionState.SAVED).update(state=SessionState.UNCERTAIN):
        event_log.record("identity.session_uncertain", identity.name)


def record_overrun(identity: Identity, job_id: object) -> None:
    Identity.objects.filter(pk=identity.pk).update(overruns=F("overruns") + 1)
    event_log.record("identity.overrun", identity.name, job=job_id)


def record_login_attempt(identity_id: int) -> None:
    Identity.objects.filter(pk=identity_id).update(open_logins=F("open_logins") + 1)


def record_login_result(
    identity: Identity, job_id: object, since: datetime, *, is_accepted: bool, is_refused: bool
) -> None:
    """At the end of any attempt that might have logged in. It began at `since`."""
    row = Identity.objects.filter(pk=identity.pk, needs_login=False)
    if is_accepted:
        row.update(open_logins=0)
        event_log.record("identity.logged_in", identity.name, job=job_id)
        return
    doomed = row if is_refused else row.filter(open_logins__gte=MAX_UNCONFIRMED_LOGINS)
    # A secret that was corrected meanwhile has not been tried.
    if doomed.exclude(secrets__set_at__gt=since).update(needs_login=True):
        about = {"class": identity.workload_class.name, "job": job_id}
        event_log.record("identity.needs_login", identity.name, actor=None, wake=False, **about)
