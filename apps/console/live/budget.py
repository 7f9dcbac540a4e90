"""How the time for rendering is shared out, so that busy pages slow themselves and not the fleet."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

RATE = 0.075
"""Seconds of rendering a second, of web and the database together, for all the pages of one web process."""
MAX_CREDIT_S = 0.05
"""What a page can save up, so that after a quiet time it shows a few changes at once."""
_HISTORY_LENGTH = 8


@dataclass
class PageBudget:
    """A page is rendered only while it has credit, and pays afterwards."""

    credit_s: float = MAX_CREDIT_S
    users: float = 1
    """Each user counts as one, spread over the pages that they have open."""
    _waits_s: deque[Mapping[str, float]] = field(default_factory=lambda: deque(maxlen=_HISTORY_LENGTH))

    @property
    def weight(self) -> float:
        # So that a page which asks for little gets it, however few people read it.
        return max(self.users, 1) if self.credit_s > 0 else self.users

    def charge(self, cpu_s: float, waits_s: Mapping[str, float]) -> None:
        """A statement costs the least that it has lately taken. On a busy machine the rest was a wait for a CPU."""
        self._waits_s.append(waits_s)
        self.credit_s -= cpu_s + sum(min(waits[sql] for waits in self._waits_s if sql in waits) for sql in waits_s)


def distribute_credit(elapsed_s: float, accounts: Iterable[PageBudget]) -> None:
    """In proportion to weight. What one has no room for goes to the rest."""
    fullest_first = sorted(accounts, key=lambda budget: (MAX_CREDIT_S - budget.credit_s) / budget.weight)
    left_s, weights = RATE * elapsed_s, sum(budget.weight for budget in fullest_first)
    for account in fullest_first:
        given_s = min(MAX_CREDIT_S - account.credit_s, left_s * account.weight / weights)
        left_s, weights = left_s - given_s, weights - account.weight
        account.credit_s += given_s
