"""State transitions: a conditional update of a row's state, recorded in the event log."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from django.contrib.auth.models import User
from django.db import models, transaction

from apps.core.events import event_log
from apps.core.states import State


@dataclass(frozen=True)
class StateMachine:
    subject_type: str
    sources: Mapping[State, Set[State]]
    """For each state, the states from which it can be reached."""

    def move(
        self,
        row: models.Model,
        to: State,
        *,
        fields: Mapping[str, Any] | None = None,
        actor: User | None = None,
        wake: bool = False,
        **data: Any,
    ) -> bool:
        """Move the row to `to` and record an event. Return false if its stored state does not allow that.

        Of two concurrent calls, only one succeeds.
        """
        with transaction.atomic(savepoint=False):
            stored = type(row)._default_manager.filter(pk=row.pk, state__in=self.sources[to])
            if not stored.update(state=to, **(fields or {})):
                return False
            event_log.record(f"{self.subject_type}.{to}", getattr(row, "name", row.pk), actor=actor, wake=wake, **data)
        row.state = to  # type: ignore[attr-defined]
        return True
