"""The rendering budget: busy pages refresh less often, instead of taking CPU time from jobs."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

RATE = 0.15
"""Seconds of rendering per second, in web and the database together, for all the pages of one web process."""
MAX_CREDIT_S = 0.05
"""The most credit that a page can save. It lets a quiet page show its next few changes immediately."""
_HISTORY_LENGTH = 8


@dataclass
class PageBudget:
    """A token bucket for one open page, which is rendered only while it has credit and is charged afterwards."""

    credit_s: float = MAX_CREDIT_S
    user_share: float = 1
    """One divided by the number of pages that the user has open, so that all users get equal time."""
    _waits_s: deque[Mapping[str, float]] = field(default_factory=lambda: deque(maxlen=_HISTORY_LENGTH))

    @property
    def weight(self) -> float:
        # A page that is not in debt counts as a whole user, so a quiet page stays prompt beside the user's busy ones.
        return max(self.user_share, 1) if self.credit_s > 0 else self.user_share

    def charge(self, cpu_s: float, waits_s: Mapping[str, float]) -> None:
        """Charge for a rendering's CPU time and SQL statements.

        A statement costs its shortest recent duration, because on a busy machine the rest was spent waiting for a CPU.
        """
        self._waits_s.append(waits_s)
        self.credit_s -= cpu_s + sum(min(waits[sql] for waits in self._waits_s if sql in waits) for sql in waits_s)


def distribute_credit(elapsed_s: float, budgets: Iterable[PageBudget]) -> None:
    """Add credit in proportion to weight. What a full budget cannot take goes to the others."""
    fullest_first = sorted(budgets, key=lambda budget: (MAX_CREDIT_S - budget.credit_s) / budget.weight)
    left_s, total_weight = RATE * elapsed_s, sum(budget.weight for budget in fullest_first)
    for budget in fullest_first:
        added_s = min(MAX_CREDIT_S - budget.credit_s, left_s * budget.weight / total_weight)
        left_s, total_weight = left_s - added_s, total_weight - budget.weight
        budget.credit_s += added_s
