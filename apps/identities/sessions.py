"""An identity's storage, between the jobs that use it."""

import json
from dataclasses import dataclass, field
from typing import Any

from django.db.models import F
from django.db.models.functions import Now

from apps.core import encryption, events
from apps.identities.models import Identity, SessionState, StoredSession


@dataclass(frozen=True)
class Binding:
    identity_id: int
    profile_id: int
    region_id: int


@dataclass(frozen=True)
class CheckedOut:
    """A job's copy of a session. Only the holder of the identity's lease may take one or hand it back."""

    binding: Binding
    imports: int
    storage: dict[str, Any] = field(repr=False)
    is_new: bool = False
    is_uncertain: bool = False


def _stored(binding: Binding) -> StoredSession | None:
    return StoredSession.objects.filter(**vars(binding)).first()


def check_out(binding: Binding) -> CheckedOut:
    if (stored := _stored(binding)) is None:
        return CheckedOut(binding, 0, {}, is_new=True)
    storage = json.loads(encryption.unseal(stored.sealed, stored.seal_place))
    return CheckedOut(binding, stored.imports, storage, is_uncertain=stored.state == SessionState.UNCERTAIN)


def _lock(binding: Binding) -> Identity:
    """Orders a job's write and an import, also when there is no stored session to lock yet."""
    return Identity.objects.select_for_update(no_key=True).get(pk=binding.identity_id)


def _write(binding: Binding, storage: dict[str, Any], state: SessionState, imports: int) -> None:
    sealed = encryption.seal(json.dumps(storage), StoredSession(**vars(binding)).seal_place)
    values = {"sealed": sealed, "state": state, "imports": imports, "saved_at": Now()}
    StoredSession.objects.update_or_create(**vars(binding), defaults=values)


def hand_back(copy: CheckedOut, storage: dict[str, Any], *, uncertain: bool) -> None:
    """Keeps what a job left, unless a person imported a session while the job ran."""
    identity = _lock(copy.binding)
    stored = _stored(copy.binding)
    if stored and stored.imports != copy.imports:
        return
    _write(copy.binding, storage, SessionState.UNCERTAIN if uncertain else SessionState.SAVED, copy.imports)
    if uncertain:
        events.log("identity.session_uncertain", identity.name)


def replace(binding: Binding, storage: dict[str, Any]) -> None:
    """Stores an imported session, which a job that is running now will not overwrite."""
    _lock(binding)
    stored = _stored(binding)
    _write(binding, storage, SessionState.SAVED, (stored.imports if stored else 0) + 1)


def mark_uncertain(binding: Binding) -> None:
    """A job had the session open and did not hand it back, so the site may know a newer one."""
    identity = _lock(binding)
    if StoredSession.objects.filter(**vars(binding), state=SessionState.SAVED).update(state=SessionState.UNCERTAIN):
        events.log("identity.session_uncertain", identity.name)


def count_overrun(identity: Identity, job_id: object) -> None:
    Identity.objects.filter(pk=identity.pk).update(overruns=F("overruns") + 1)
    events.log("identity.overrun", identity.name, job=job_id)
