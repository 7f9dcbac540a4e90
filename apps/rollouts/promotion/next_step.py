"""What comes next for a class on its way to a release. The console, the API and the commands all show this one."""

from dataclasses import dataclass
from enum import Enum, auto

from django.db.models import QuerySet

from apps.capacity.models import Measurement
from apps.rollouts.models import OPEN_STATES, Comparison
from apps.rollouts.promotion import services
from apps.rollouts.promotion.gate import Checklist, Fix, Item, Status

DESPITE_REGRESSION = "To ship it anyway:"
# An acceptance needs an approved limit, and a canary for evidence needs the profiles.
_FIX_ORDER = (Fix.ADD, Fix.COMPARE, Fix.MEASURE, Fix.PROFILES, Fix.REQUEST, Fix.APPROVE, Fix.ACCEPT, Fix.LIVE)


class NextAction(Enum):
    FIX = auto()
    """Take the first of the item's fixes."""
    WATCH = auto()
    AWAIT_LIVE_JOBS = auto()
    START_CANARY = auto()
    STOP_CANARY = auto()
    PROMOTE = auto()
    ROLL_BACK = auto()
    """It is the release that the class has left."""


@dataclass(frozen=True)
class Recommendation:
    action: NextAction
    item: Item | None = None
    running: Comparison | Measurement | None = None
    regression: Item | None = None
    """The move is only for someone who wants to go on despite this."""

    @property
    def is_held_up(self) -> bool:
        return self.regression is not None or self.action not in (
            NextAction.FIX,
            NextAction.START_CANARY,
            NextAction.PROMOTE,
        )


def get_running_trials(checklist: Checklist) -> dict[Item, Comparison | Measurement]:
    """By the unmet item that each may meet."""
    scope = {**checklist.place.lookup, "release": checklist.release}
    found: dict[Item, Comparison | Measurement] = {}
    trials: dict[str, QuerySet] = {
        "comparison": Comparison.objects.filter(**scope, state__in=OPEN_STATES),
        "measurement": Measurement.objects.filter(**scope, finished_at=None, mix={}),
    }
    for item in checklist.unmet:
        if item.need in trials and (running := trials[item.need].filter(shape=item.shape).defer("document").last()):
            found[item] = running
    return found


def recommend(checklist: Checklist, running: dict[Item, Comparison | Measurement]) -> Recommendation:
    """`running` is as `under_way` gives it."""
    unmet = checklist.unmet
    if (latest := services.get_undoable_promotion(checklist.place)) and latest.baseline_id == checklist.release.pk:
        return Recommendation(NextAction.ROLL_BACK)
    if not unmet:
        return Recommendation(NextAction.PROMOTE if checklist.canary else NextAction.START_CANARY)
    if failing := next((it for it in unmet if it.need == "canary"), None):
        return Recommendation(NextAction.STOP_CANARY, failing)
    if running:
        return Recommendation(NextAction.WATCH, *next(iter(running.items())))
    # Where only live jobs can be the evidence, a measurement would not open the gate.
    by_live = {it.shape for it in unmet if it.fixes == (Fix.LIVE,)}
    fixable = [it for it in unmet if it.fixes and not (it.shape in by_live and it.need in ("measurement", "limit"))]
    if not fixable:
        return Recommendation(NextAction.AWAIT_LIVE_JOBS, unmet[0])
    first = min(fixable, key=lambda it: _FIX_ORDER.index(it.fixes[0]))
    return Recommendation(
        NextAction.FIX, first, regression=next((it for it in unmet if it.status == Status.BLOCKED), None)
    )
