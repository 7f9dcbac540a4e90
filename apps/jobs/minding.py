"""Acting on the fleet's deadlines. Every agent and every web does it, so it goes on while any of them is left."""

import time

from apps.fleet import hosts
from apps.fleet.models import SILENCE
from apps.jobs import ending, finishing, reservations

_GAP_S = SILENCE.total_seconds() / 3
_GRACE_S = SILENCE.total_seconds() / 2


class Contact:
    """This process's own touch with the database. Nobody could send a heartbeat while that was away."""

    def __init__(self) -> None:
        self.is_lost = False
        self._heard_at = self._since = time.monotonic()

    def heard(self) -> None:
        # A database that hangs gives no error, only a gap.
        if self.is_lost or time.monotonic() - self._heard_at > _GAP_S:
            self._since = time.monotonic()
        self._heard_at, self.is_lost = time.monotonic(), False

    @property
    def others_had_time(self) -> bool:
        """Only then does their silence mean anything."""
        now = time.monotonic()
        return now - self._heard_at < _GAP_S and now - self._since > _GRACE_S


def end_overdue() -> None:
    finishing.fence_lapsed()
    ending.expire_overdue()
    reservations.end_lapsed()


def mind(contact: Contact) -> None:
    end_overdue()
    contact.heard()
    if contact.others_had_time:
        hosts.mark_silent_as_lost()
