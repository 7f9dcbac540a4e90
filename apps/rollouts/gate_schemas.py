"""The gate's checklists as documents for the API and `--json`, with the command that fixes each unmet item."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from django.contrib.auth.models import User

from apps.capacity.limits import services as limit_services
from apps.capacity.models import LimitRequest
from apps.core.rendering.formats import format_command
from apps.policies.models import Region, Release, ReleaseState, WorkloadClass
from apps.rollouts import schemas
from apps.rollouts.promotion import gate, next_step
from apps.rollouts.promotion.gate import Fix, GateChecklist, Item, Status
from apps.rollouts.promotion.next_step import DESPITE_REGRESSION, NextAction, RecommendedAction
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion
from apps.rollouts.schemas import CanaryReport, RolloutSchema, Standing


class NextStep(RolloutSchema):
    what: str
    command: str


class Remedy(NextStep):
    fix: Fix


class Need(RolloutSchema):
    need: str
    """`host`, `comparison`, `measurement`, `profiles`, `limit`, `live_jobs` or `canary`."""
    status: Status
    message: str
    shape: str
    """Empty if it is about every host shape."""
    rests_on: dict[str, int]
    """The ids of the records behind it, by their kind."""
    fixes: list[Remedy]
    """Any one of them will do."""


class ChecklistReport(Standing):
    passes: bool
    """Nothing is missing, stale or blocked."""
    items: list[Need]
    """In the order in which to meet them. Empty where the release is active."""
    canary: CanaryReport | None
    """While it runs."""
    next_step: NextStep | None


class GateReport(RolloutSchema):
    release: str
    checklists: list[ChecklistReport]
    next_step: NextStep | None
    """That of the first class that can move on, or else of one that waits or is blocked."""


@dataclass(frozen=True)
class _CommandBuilder:
    user: User
    checklist: GateChecklist

    @cached_property
    def _region_option(self) -> list[str]:
        scope = self.checklist.scope
        return ["--region", scope.region.name] if scope.workload_class.class_routes.count() > 1 else []

    @property
    def _scope_options(self) -> list[str]:
        return ["--class", self.checklist.scope.workload_class.name, *self._region_option]

    def build_command(self, action: str, *options: str) -> str:
        return format_command("release", action, self.checklist.release.name, *self._scope_options, *options)

    def build_remedy(self, item: Item, fix: Fix) -> Remedy:
        release, workload_class = self.checklist.release, self.checklist.scope.workload_class
        as_owner = [] if (owner := workload_class.owner.username) == "admin" else ["--as", owner]
        what = str(fix.label)
        match fix:
            case Fix.ADD:
                what, command = f"{what}, on its machine", build_add_command(release.name, release.options)
            case Fix.COMPARE:
                command = self.build_command("compare")
            case Fix.MEASURE:
                host = next(host for host in self.checklist.hosts if host.shape == item.shape)
                where = ["--release", release.name, "--host", host.name, *self._region_option]
                command = format_command("measure", workload_class.name, *where)
            case Fix.PROFILES:
                command = self.build_command("approve-profiles")
            case Fix.REQUEST:
                command = format_command("limit", "request", item.rests_on["measurement"])
            case Fix.APPROVE:
                request = LimitRequest.objects.get(pk=item.rests_on["request"])
                command = format_command("limit", "approve", request.pk)
                if obstacle := limit_services.find_approval_obstacle(self.user, request):
                    what, command = obstacle.removesuffix("."), f"{command} --as USER"
            case Fix.ACCEPT:
                what = f"{what}, as the owner, on an approved limit"
                command = format_command("release", "accept", item.rests_on["comparison"], "--reason", "WHY", *as_owner)
            case Fix.LIVE:
                command = self.build_command("canary", "--for-evidence", *as_owner)
                if self.checklist.canary:
                    command = f"{self.build_command('canary', '--stop')} && {command}"
        return Remedy(fix=fix, what=what, command=command)

    def build_need(self, item: Item) -> Need:
        return Need(**asdict(item) | {"fixes": [self.build_remedy(item, fix) for fix in item.fixes]})

    def build_next_step(self, step: RecommendedAction) -> NextStep:
        status = self.build_command("status")
        match step.action:
            case NextAction.ROLL_BACK:
                what, command = "Only to go back to it", format_command("release", "rollback", *self._scope_options)
            case NextAction.PROMOTE:
                what, command = "Promote, once the canary has run enough", self.build_command("promote")
            case NextAction.START_CANARY:
                what, command = "Start a canary", self.build_command("canary")
            case NextAction.STOP_CANARY:
                what, command = "Stop the canary", self.build_command("canary", "--stop")
            case NextAction.WATCH:
                what, command = f"Wait for {str(step.running).lower()}", status
            case NextAction.AWAIT_LIVE_JOBS:
                what, command = "Wait for the canary's live jobs", status
            case NextAction.FIX:
                assert step.item is not None
                remedy = self.build_remedy(step.item, step.item.fixes[0])
                is_detour = step.regression and remedy.fix != Fix.ACCEPT
                what, command = f"{DESPITE_REGRESSION} {remedy.what}" if is_detour else remedy.what, remedy.command
        return NextStep(what=what, command=command)


def build_add_command(name: str, options: list[str]) -> str:
    """Return the command that adds the release on another machine."""
    return format_command("release", "add", name, "BROWSER_PATH", *(f"--option={option}" for option in options))


def _build_checklist_report(
    user: User, release: Release, scope: ClassRegion, standing: Standing
) -> tuple[bool, ChecklistReport]:
    """Return whether the class is waiting or blocked, and its checklist."""
    if standing.state == ReleaseState.ACTIVE:
        return True, ChecklistReport(**dict(standing), passes=True, items=[], canary=None, next_step=None)
    builder = _CommandBuilder(user, checklist := gate.build_checklist(scope, release))
    step = next_step.recommend(checklist, next_step.get_running_trials(checklist))
    canary = checklist.canary and schemas.serialize_canary(checklist.canary) | {"class_": scope.workload_class}
    items, advice = list(map(builder.build_need, checklist.items)), builder.build_next_step(step)
    fields = {"passes": not checklist.unmet, "items": items, "canary": canary, "next_step": advice}
    return step.is_held_up, ChecklistReport.model_validate(dict(standing) | fields)


def serialize_gate(
    user: User, release: Release, workload_class: WorkloadClass | None = None, region: Region | None = None
) -> dict[str, Any]:
    """Return each class's checklist and the next step. Steps say so if `user` may not approve a limit."""
    scopes = active_release.require_class_regions(workload_class, region)
    standings = schemas.get_release_states([release], scopes)[release]
    checklists = [_build_checklist_report(user, release, *pair) for pair in zip(scopes, standings, strict=True)]
    steps = (report.next_step for _, report in sorted(checklists, key=lambda pair: pair[0]) if report.next_step)
    reports = [report for _, report in checklists]
    document = GateReport(release=release.name, checklists=reports, next_step=next(steps, None))
    return document.model_dump(mode="json", by_alias=True)
