"""A release's gate for one class and region, as a table of steps with the actions that complete each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import Model, Q
from django.utils.functional import lazy
from django.utils.safestring import SafeString

from apps.capacity.limits import services as limit_services
from apps.capacity.models import LimitRequest, Measurement
from apps.console.components import cells
from apps.console.pages.releases.rollout_base import form_url
from apps.core.rendering.sections import Button, Row, Table
from apps.core.states import Colour
from apps.fleet.models import Limit
from apps.policies import permissions
from apps.policies.models import Release
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.models import Canary, CanaryState, Comparison
from apps.rollouts.promotion import gate, next_step
from apps.rollouts.promotion.gate import Fix, GateChecklist, Item, Status
from apps.rollouts.promotion.next_step import NextAction

STEP_LABELS = {
    "host": "Host",
    "comparison": "Compare",
    "measurement": "Measure",
    "profiles": "Approve profiles",
    "limit": "Approve the limit",
    "live_jobs": "Live jobs as evidence",
    "canary": "Canary",
}
_EVIDENCE_MODELS: dict[str, type[Model]] = {
    "comparison": Comparison,
    "measurement": Measurement,
    "request": LimitRequest,
    "limit": Limit,
    "canary": Canary,
}
_WHO_CAN_TRY, _WHO_CAN_REVIEW = "its owner or an operator", "its owner or an approver"
ADD_CANDIDATE_HELP = cells.code_spans(
    "To add a candidate, run `loadline release add NAME BROWSER_PATH` on each host's machine."
)


def _build_empty_message(text: str) -> str:
    releases = cells.anchor(cells.url(Release), "Releases")
    return cells.concat(text, " Start from a candidate's page, under ", releases, ". ", ADD_CANDIDATE_HELP)


lazy_empty_message = lazy(_build_empty_message, SafeString)
"""The message for an empty list. It is lazy because URLs cannot be reversed while the admins are being defined."""


class StepAction(NamedTuple):
    text: str
    url: str
    is_allowed: bool = True
    who: str = ""
    """Who may take the action. Shown to a user who may not."""

    def render(self, *, is_next: bool = False) -> str:
        if not self.is_allowed:
            return cells.narrow(cells.note(f"{self.text}: {self.who}"))
        return cells.button(Button(self.text, self.url, style="primary" if is_next else ""))


@dataclass
class GateStep:
    name: str
    status: str
    message: str
    actions: Sequence[StepAction] = ()
    shape: str = ""


def with_evidence_links(message: str, rests_on: Mapping[str, int]) -> str:
    """Return a message followed by links to its evidence."""
    cited = [(_EVIDENCE_MODELS[kind], pk) for kind, pk in rests_on.items() if kind in _EVIDENCE_MODELS]
    links = [cells.anchor(cells.url(model, "change", pk), f"{model._meta.verbose_name} {pk}") for model, pk in cited]
    return cells.spaced(message, cells.note(cells.spaced("See", cells.joined(links)))) if links else message


class GateSteps:
    def __init__(self, user: User, checklist: GateChecklist) -> None:
        self._user, self._checklist = user, checklist
        self._release, self._place = checklist.release, checklist.scope
        self._class = checklist.scope.workload_class
        self._can_try = permissions.can_run_trials(user, self._class)
        self._can_review = rollout_permissions.can_review(user, self._class)
        self._running = next_step.get_running_trials(checklist)
        self._next = next_step.recommend(checklist, self._running)
        self._step_by_item = {item: self._build_step(item) for item in checklist.items}
        last = self._build_final_steps()
        self.steps = [*self._step_by_item.values(), *last.values()]
        self.next = self._step_by_item[self._next.item] if self._next.item else last.get(self._next.action)
        """None for a release that the class no longer uses."""

    def get_comparison_ids(self) -> list[int]:
        """Return the ids of the comparisons that the checklist relies on or waits for."""
        items = (item for item in self._checklist.items if item.need == "comparison")
        ids = (self._running[item].pk if item in self._running else item.rests_on.get("comparison") for item in items)
        return [pk for pk in ids if pk]

    @property
    def is_blocked(self) -> bool:
        return any(item.status == Status.BLOCKED for item in self._checklist.unmet)

    def gate_summary(self) -> str:
        items, unmet = self._checklist.items, self._checklist.unmet
        if self.is_blocked:
            return cells.state(Status.BLOCKED)
        return f"{len(items) - len(unmet)} of {len(items)} met" if unmet else cells.label("Open", Colour.SUCCESS)

    def next_step_summary(self) -> str:
        if self.next is None:
            return cells.note("None. A rollback returns to it.")
        if not (action := self._get_next_action()):
            return cells.wrapped(self.next.message)
        if not self._next.regression:
            return action.render(is_next=True)
        see_regression = self._step_by_item[self._next.regression].actions[0].render(is_next=True)
        return cells.stacked([see_regression, cells.note(next_step.DESPITE_REGRESSION), action.render()])

    def _get_next_action(self) -> StepAction | None:
        if self.next is None:
            return None
        # The first action of a regression only links to the comparison.
        is_regression = self._next.regression and self._next.regression == self._next.item
        return next(iter(self.next.actions[1:] if is_regression else self.next.actions), None)

    def build_table(self, *, is_folded: bool) -> Table:
        shapes = {step.shape for step in self.steps if step.shape}
        regression = self._next.regression
        primary_action, rows = self._step_by_item[regression].actions[0] if regression else self._get_next_action(), []
        for step in self.steps:
            name = step.name
            if step is self.next:
                badge = cells.label("Next, if you accept it" if regression else "Next", Colour.INFO)
                name = cells.spaced(cells.strong(name), badge)
            message = cells.stacked([step.message, cells.note(step.shape)]) if len(shapes) > 1 else step.message
            actions = [action.render(is_next=action is primary_action) for action in step.actions]
            values = [name, step.status, cells.wrapped(message), cells.stacked(actions) if actions else ""]
            rows.append(Row(f"{step.name} {step.shape}", values))
        title = f"The gate for {self._place}, from {self._checklist.baseline}"
        footer = f"On hosts with {shapes.pop()}." if len(shapes) == 1 else ""
        return Table(title, ["Step", "State", "", ""], rows, footer=footer, is_folded=is_folded)

    def _form_url(self, view: str) -> str:
        return form_url(self._release, view, self._place)

    def _build_step(self, item: Item) -> GateStep:
        name = STEP_LABELS[item.need]
        if running := self._running.get(item):
            watch = StepAction(f"Watch {str(running).lower()}", cells.object_url(running))
            return GateStep(name, cells.label("Under way", Colour.INFO), running.progress, [watch], shape=item.shape)
        actions = [self._build_action(item, fix) for fix in item.fixes]
        if item.need == "comparison" and item.status == Status.BLOCKED:
            url = cells.url(Comparison, "change", item.rests_on["comparison"])
            actions.insert(0, StepAction("See what is worse", url))
        if item.need == "canary":
            actions = self._canary_actions()[::-1]
        message = with_evidence_links(item.message, item.rests_on)
        return GateStep(name, cells.state(item.status), message, actions, item.shape)

    def _build_action(self, item: Item, fix: Fix) -> StepAction:
        text, is_owner = str(fix.label), self._user == self._class.owner
        match fix:
            case Fix.ADD:
                return StepAction(text, "#hosts")
            case Fix.COMPARE:
                again = "Compare again" if item.rests_on else text
                return StepAction(again, self._form_url("compare"), self._can_try, _WHO_CAN_TRY)
            case Fix.ACCEPT:
                comparison = Comparison.objects.defer("document").get(pk=item.rests_on["comparison"])
                if gate.get_candidate_limit(comparison) is None:
                    return StepAction(text, "", False, "once its limit is approved")
                return StepAction(text, cells.object_url(comparison, "accept"), is_owner, "its owner")
            case Fix.MEASURE:
                host = next(candidate for candidate in self._checklist.hosts if candidate.shape == item.shape)
                query = {"release": self._release, "host": host}
                url = cells.with_query(cells.object_url(self._class, "measure"), query)
                return StepAction(text, url, self._can_try, _WHO_CAN_TRY)
            case Fix.REQUEST:
                url = cells.url(Measurement, "request", item.rests_on["measurement"])
                who = "its owner, an approver or an operator"
                return StepAction(text, url, limit_services.can_request(self._user, self._class), who)
            case Fix.APPROVE:
                url = cells.url(LimitRequest, "change", item.rests_on["request"])
                return StepAction(text, url, self._can_review, _WHO_CAN_REVIEW)
            case Fix.PROFILES:
                return StepAction(text, self._form_url("profiles"), self._can_review, _WHO_CAN_REVIEW)
            case Fix.LIVE:
                return StepAction(text, self._form_url("evidence"), is_owner, "its owner")

    def _build_final_steps(self) -> dict[NextAction, GateStep]:
        is_open, steps = not self._checklist.unmet, {}
        if not any(item.need == "canary" for item in self._checklist.items):
            steps[NextAction.START_CANARY] = self._build_canary_step(is_open=is_open)
        if is_open:
            promote = StepAction("Promote", self._form_url("promote"), self._can_review, _WHO_CAN_REVIEW)
            message = "The gate is open. Whoever promotes is recorded as the reviewer."
            steps[NextAction.PROMOTE] = GateStep("Promote", cells.label("Ready", Colour.INFO), message, [promote])
        else:
            message = "The gate is shut until the steps above are met."
            steps[NextAction.PROMOTE] = GateStep("Promote", cells.label("Later"), message)
        return steps

    def _canary_actions(self) -> list[StepAction]:
        canary = self._checklist.canary
        assert canary is not None
        actions = [StepAction("See its live figures", cells.object_url(canary))]
        if rollout_permissions.can_undo(self._user, self._class):
            actions.append(StepAction("Stop the canary", cells.object_url(canary, "stop")))
        return actions

    def _build_canary_step(self, *, is_open: bool) -> GateStep:
        if canary := self._checklist.canary:
            message = f"{canary} runs live jobs beside “{canary.baseline}”, and has not crossed its threshold."
            return GateStep("Canary", cells.state(CanaryState.RUNNING), message, self._canary_actions())
        # A running canary is always the newest, so one query finds either.
        relevant = Q(state=CanaryState.RUNNING) | Q(release=self._release)
        last = Canary.objects.filter(relevant, **self._place.lookup).select_related("release").order_by("pk").last()
        if last and last.state == CanaryState.RUNNING:
            message = f"{last} is running, of “{last.release}”, and a class has one at a time."
            see = StepAction(f"See {str(last).lower()}", cells.object_url(last))
            return GateStep("Canary", cells.label("Later"), message, [see])
        message = "A few groups run live jobs first. The gate does not demand it."
        if last:
            message = with_evidence_links(f"The last one has ended. {last.why}", {"canary": last.pk})
        if not is_open:
            return GateStep("Canary", cells.label("Later"), message)
        start = StepAction("Start a canary", self._form_url("canary"), self._can_review, _WHO_CAN_REVIEW)
        return GateStep("Canary", cells.label("Ready", Colour.INFO), message, [start])
