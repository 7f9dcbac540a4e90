"""The guided flow: each class's checklist for a release, with the command for whatever is missing."""

import shlex
from dataclasses import asdict, dataclass
from typing import Any

from django.contrib.auth.models import User

from apps.capacity import requests
from apps.capacity.models import LimitRequest, Measurement
from apps.core.errors import Conflict
from apps.policies.models import Region, Release, ReleaseState, WorkloadClass
from apps.rollouts import gate, promotions, report, standing
from apps.rollouts.gate import Checklist, Fix, Item, Status
from apps.rollouts.models import OPEN_STATES, Comparison
from apps.rollouts.report import CanaryReport, Document, Standing
from apps.rollouts.standing import Place

# An acceptance needs an approved limit, and a canary for evidence needs the profiles.
_FIXES = (Fix.ADD, Fix.COMPARE, Fix.MEASURE, Fix.PROFILES, Fix.REQUEST, Fix.APPROVE, Fix.ACCEPT, Fix.LIVE)


class NextStep(Document):
    what: str
    command: str


class Remedy(NextStep):
    fix: Fix


class Need(Document):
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


class GateReport(Document):
    release: str
    checklists: list[ChecklistReport]
    next_step: NextStep | None
    """That of the first class that can move on, or else of one that waits or is blocked."""


@dataclass(frozen=True)
class _Guide:
    user: User
    checklist: Checklist

    def _region(self) -> list[str]:
        place = self.checklist.place
        return ["--region", place.region.name] if place.workload_class.class_routes.count() > 1 else []

    def command(self, action: str, *more: str) -> str:
        where = ["--class", self.checklist.place.workload_class.name, *self._region()]
        return _loadline("release", action, self.checklist.release.name, *where, *more)

    def remedy(self, item: Item, fix: Fix) -> Remedy:
        release, workload_class = self.checklist.release, self.checklist.place.workload_class
        as_owner = [] if (owner := workload_class.owner.username) == "admin" else ["--as", owner]
        what = str(fix.label)
        match fix:
            case Fix.ADD:
                what, command = f"{what}, on its machine", adding(release.name, release.options)
            case Fix.COMPARE:
                command = self.command("compare")
            case Fix.MEASURE:
                host = next(it for it in self.checklist.hosts if it.shape == item.shape)
                where = ["--release", release.name, "--host", host.name, *self._region()]
                command = _loadline("measure", workload_class.name, *where)
            case Fix.PROFILES:
                command = self.command("approve-profiles")
            case Fix.REQUEST:
                command = _loadline("limit", "request", item.rests_on["measurement"])
            case Fix.APPROVE:
                request = LimitRequest.objects.get(pk=item.rests_on["request"])
                command = _loadline("limit", "approve", request.pk)
                if obstacle := requests.approval_obstacle(self.user, request):
                    what, command = obstacle.removesuffix("."), f"{command} --as USER"
            case Fix.ACCEPT:
                what = f"{what}, as the owner, on an approved limit"
                command = _loadline("release", "accept", item.rests_on["comparison"], "--reason", "WHY", *as_owner)
            case Fix.LIVE:
                command = self.command("canary", "--for-evidence", *as_owner)
                if self.checklist.canary:
                    command = f"{self.command('canary', '--stop')} && {command}"
        return Remedy(fix=fix, what=what, command=command)

    def needs(self) -> list[Need]:
        return [
            Need(**asdict(it) | {"fixes": [self.remedy(it, fix) for fix in it.fixes]}) for it in self.checklist.items
        ]

    def under_way(self) -> Comparison | Measurement | None:
        scope = {**self.checklist.place.scope, "release": self.checklist.release}
        comparing = Comparison.objects.filter(**scope, state__in=OPEN_STATES).first()
        return comparing or Measurement.objects.filter(**scope, finished_at=None).first()

    def next_step(self, needs: list[Need]) -> tuple[bool, NextStep]:
        """Also says whether the class is held up, by something under way or by a regression."""
        checklist = self.checklist
        if (latest := promotions.undoable(checklist.place)) and latest.baseline == checklist.release:
            command = _loadline("release", "rollback", "--class", latest.workload_class.name, *self._region())
            return True, NextStep(what="Only to go back to it", command=command)
        if not checklist.unmet:
            if checklist.canary:
                return False, NextStep(what="Promote, once the canary has run enough", command=self.command("promote"))
            return False, NextStep(what="Start a canary", command=self.command("canary"))
        if any(it.need == "canary" for it in checklist.unmet):
            return True, NextStep(what="Stop the canary", command=self.command("canary", "--stop"))
        if running := self.under_way():
            return True, NextStep(what=f"Wait for {str(running).lower()}", command=self.command("status"))
        # Where only live jobs can be the evidence, a measurement would not open the gate.
        by_live = {it.shape for it in checklist.unmet if it.fixes == (Fix.LIVE,)}
        firsts = [
            it.fixes[0]
            for it in needs
            if it.fixes and not (it.shape in by_live and it.need in ("measurement", "limit"))
        ]
        if not firsts:
            return True, NextStep(what="Wait for the canary's live jobs", command=self.command("status"))
        first = min(firsts, key=lambda it: _FIXES.index(it.fix))
        if first.fix != Fix.ACCEPT and any(it.status == Status.BLOCKED for it in needs):
            return True, NextStep(what=f"Only to go on despite the regression. {first.what}", command=first.command)
        return first.fix == Fix.ACCEPT, NextStep(what=first.what, command=first.command)


def _loadline(*words: object) -> str:
    return shlex.join(["loadline", *map(str, words)])


def adding(name: str, options: list[str]) -> str:
    """What gives one more machine the release."""
    return _loadline("release", "add", name, "BROWSER_PATH", *(f"--option={it}" for it in options))


def _checklist(user: User, release: Release, place: Place, stands: Standing) -> tuple[bool, ChecklistReport]:
    if stands.state == ReleaseState.ACTIVE:
        return True, ChecklistReport(**dict(stands), passes=True, items=[], canary=None, next_step=None)
    guide = _Guide(user, checklist := gate.check(place, release))
    is_held_up, step = guide.next_step(needs := guide.needs())
    canary = report.of_canary(checklist.canary) if checklist.canary else None
    canary = canary and canary | report.names(place)
    found = {"passes": not checklist.unmet, "items": needs, "canary": canary, "next_step": step}
    return is_held_up, ChecklistReport.model_validate(dict(stands) | found)


def document(
    user: User, release: Release, workload_class: WorkloadClass | None = None, region: Region | None = None
) -> dict[str, Any]:
    """It says so where `user` cannot be the one to approve a limit."""
    if not (places := standing.places(workload_class, region)):
        raise Conflict(f"No class{f' named {workload_class}' if workload_class else ''} runs in the region {region}.")
    stands = report.standings([release], places)[release]
    found = [_checklist(user, release, *it) for it in zip(places, stands, strict=True)]
    steps = (it.next_step for _, it in sorted(found, key=lambda pair: pair[0]) if it.next_step)
    made = GateReport(release=release.name, checklists=[it for _, it in found], next_step=next(steps, None))
    return made.model_dump(mode="json", by_alias=True)
