"""Recommend the next step in a class's rollout. The console, the API and the commands all show this recommendation."""

from dataclasses import dataclass
from enum import Enum, auto

from django.db.models import QuerySet

from apps.capacity.models import Measurement
from apps.rollouts.models import OPEN_STATES, Comparison
from apps.rollouts.promotion.gate import Fix, GateChecklist, Item, Status

DESPITE_REGRESSION = "To ship it anyway:"
# An acceptance needs an approved limit, and a canary for evidence needs the profiles.
_FIX_ORDER = (Fix.ADD, Fix.COMPARE, Fix.MEASURE, Fix.PROFILES, Fix.REQUEST, Fix.APPROVE, Fix.ACCEPT, Fix.LIVE)


class NextAction(Enum):
    FIX = auto()
    """Apply the first of the item's fixes."""
    WATCH = auto()
    AWAIT_LIVE_JOBS = auto()
    START_CANARY = auto()
    STOP_CANARY = auto()
    PROMOTE = auto()
    ROLL_BACK = auto()
    """The release is the one that the class was on before its latest promotion."""


@dataclass(frozen=True)
class RecommendedAction:
    action: NextAction
    item: Item | None = None
    running: Comparison | Measurement | None = None
    regression: Item | None = None
    """A blocking regression. The action is only for someone who wants to go on despite it."""

    @property
    def is_held_up(self) -> bool:
        can_advance = self.action in (NextAction.FIX, NextAction.START_CANARY, NextAction.PROMOTE)
        return self.regression is not None or not can_advance


def get_running_trials(checklist: GateChecklist) -> dict[Item, Comparison | Measurement]:
    """Return the running comparison or measurement that may satisfy each unmet item."""
    lookup = {**checklist.scope.lookup, "release": checklist.release}
    by_item: dict[Item, Comparison | Measurement] = {}
    trials: dict[str, QuerySet] = {
        "comparison": Comparison.objects.filter(**lookup, state__in=OPEN_STATES),
        "measurement": Measurement.objects.filter(**lookup, finished_at=None, mix={}),
    }
    for item in checklist.unmet:
        if item.need in trials and (running := trials[item.need].filter(shape=item.shape).defer("document").last()):
            by_item[item] = running
    return by_item


def recommend(checklist: GateChecklist, running: dict[Item, Comparison | Measurement]) -> RecommendedAction:
    """Return the next step. `running` is the result of `get_running_trials`."""
    unmet = checklist.unmet
    if (latest := checklist.scope.get_undoable_promotion()) and latest.baseline_id == checklist.release.pk:
        return RecommendedAction(NextAction.ROLL_BACK)
    if not unmet:
        return RecommendedAction(NextAction.PROMOTE if checklist.canary else NextAction.START_CANARY)
    if failing := next((item for item in unmet if item.need == "canary"), None):
        return RecommendedAction(NextAction.STOP_CANARY, failing)
    if running:
        return RecommendedAction(NextAction.WATCH, *next(iter(running.items())))
    # Where only live jobs can be the evidence, a measurement would not open the gate.
    by_live = {item.shape for item in unmet if item.fixes == (Fix.LIVE,)}
    pointless = [item for item in unmet if item.shape in by_live and item.need in ("measurement", "limit")]
    fixable = [item for item in unmet if item.fixes and item not in pointless]
    if not fixable:
        return RecommendedAction(NextAction.AWAIT_LIVE_JOBS, unmet[0])
    first = min(fixable, key=lambda item: _FIX_ORDER.index(item.fixes[0]))
    regression = next((item for item in unmet if item.status == Status.BLOCKED), None)
    return RecommendedAction(NextAction.FIX, first, regression=regression)
