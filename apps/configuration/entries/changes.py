"""The state of one policy transaction (a request, a form or a file), and the change that it makes to each entry."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from django.contrib.auth.models import User
from django.db.models import Model

from apps.configuration.entries.fields import FlatValues
from apps.core.db import advisory_locks
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import ConfirmationRequired, ErrorDetail, Invalid, Refusal
from apps.policies import audit, isolation_changes, permissions

M = TypeVar("M", bound=Model)


class ReferenceToRefusedEntry(Exception):
    """The entry refers to a refused entry in the same file. Only that entry's fault is reported."""


def merge_refusals(refusals: Sequence[Refusal]) -> Refusal:
    """Return one refusal with all their faults. It keeps their type if they share one, and is Invalid otherwise."""
    types = {type(refusal) for refusal in refusals}
    merged = (types.pop() if len(types) == 1 else Invalid)("")
    merged.faults = [fault for refusal in refusals for fault in refusal.faults]
    return merged


@contextmanager
def prefix_faults(*place: str | int) -> Iterator[None]:
    """Prepend `place` to the field paths of a refusal that the block raises."""
    try:
        yield
    except Refusal as refusal:
        refusal.faults = [ErrorDetail((*place, *fault.place), fault.message) for fault in refusal.faults]
        raise


@contextmanager
def collect_refusal(refusals: list[Refusal], *place: str | int) -> Iterator[None]:
    """Append a refusal that the block raises to `refusals`, with `place` prepended to its field paths."""
    try:
        with suppress(ReferenceToRefusedEntry), prefix_faults(*place):
            yield
    except Refusal as refusal:
        refusals.append(refusal)


class PolicyEdit:
    """One transaction that changes policy. It takes the policy lock, so create it inside the transaction."""

    def __init__(self, actor: User, reason: str = "") -> None:
        advisory_locks.acquire("policy")
        # Reload the user under the lock: they may have lost a permission while waiting for it.
        self.actor = User.objects.get(pk=actor.pk)
        permissions.require_role(self.actor)
        self.reason = audit.clean_reason(reason)
        self.isolation_before = isolation_changes.get_isolation_by_class()
        self.refused: set[tuple[type[Model], str]] = set()

    def require_admin(self, message: str, *place: str) -> None:
        permissions.require(permissions.is_admin(self.actor), message, *place)

    def find(self, model: type[M], name: str, *place: str | int) -> M:
        try:
            return get_by_name(model._default_manager.all(), name, *place)
        except Invalid:
            if (model, name) in self.refused:
                raise ReferenceToRefusedEntry from None
            raise


@dataclass
class EntryChange:
    """The result of saving one entry."""

    key: str
    name: str
    row: Any
    is_new: bool
    provided: FlatValues = field(repr=False)
    before: FlatValues = field(repr=False)
    after: FlatValues = field(repr=False)
    fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    """`from` and `to` by path, as they appear in the event log."""
    effects: list[str] = field(default_factory=list)
    """Descriptions of the approvals that it grants and ends."""
    notes: list[str] = field(default_factory=list)
    risks: list[ErrorDetail] = field(default_factory=list)
    """The consequences that the user must confirm."""

    @property
    def changed(self) -> list[str]:
        """Return the paths of the changed fields, which for a new entry is all of them."""
        return [path for path, value in self.after.items() if self.is_new or self.before[path] != value]

    def add_risk(self, message: str, *place: str | int) -> None:
        self.risks.append(ErrorDetail(place, message))


def require_confirmation(changes: Sequence[EntryChange], instruction: str) -> None:
    """Raise ConfirmationRequired, with a fault for each risk, if the changes have any."""
    if risks := [risk for change in changes for risk in change.risks]:
        raise merge_refusals([ConfirmationRequired(f"{risk.message} {instruction}", *risk.place) for risk in risks])
