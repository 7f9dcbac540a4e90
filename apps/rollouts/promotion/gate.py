"""The release gate: the evidence that a class needs before a canary or a promotion. Both always check it here."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Exists, OuterRef, QuerySet

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.capacity.measurement import services as measurement_services
from apps.capacity.models import LimitRequest, Measurement, MeasurementState
from apps.core.approval_requests import RequestState
from apps.core.errors import EvidenceMissing, EvidenceStale, GateBlocked, Refusal
from apps.core.states import Colour, State
from apps.fleet import hosts
from apps.fleet.models import Host, Limit
from apps.jobs.trials import services as trials
from apps.policies import permissions, profile_approvals
from apps.policies.models import ClassRelease, Profile, Region, Release, ReleaseState, WorkloadClass
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import Acceptance, Canary, CanaryState, Comparison, ComparisonState
from apps.rollouts.promotion import canary_metrics
from apps.rollouts.releases.active_release import ClassRegion

_NEED_ORDER = ("host", "comparison", "measurement", "profiles", "limit", "live_jobs", "canary")
"""The order in which a person works through them."""
STALENESS_RELATIONS = ("workload_class__isolation", "workload_class__profile", "region", "release")
"""The related rows that are read to decide whether a comparison or a measurement is stale."""
MIN_LIVE_JOBS = 30
"""The successful jobs that a canary needs on each host shape to count as evidence."""


class Status(State):
    MET = "met", Colour.SUCCESS, "Met"
    MISSING = "missing", Colour.WARNING, "Missing"
    STALE = "stale", Colour.WARNING, "Stale"
    BLOCKED = "blocked", Colour.DANGER, "Blocked"


class Fix(State):
    ADD = "add", Colour.INFO, "Give a host the release"
    COMPARE = "compare", Colour.INFO, "Compare"
    ACCEPT = "accept", Colour.WARNING, "Accept the regression"
    MEASURE = "measure", Colour.INFO, "Measure"
    REQUEST = "request", Colour.INFO, "Request the limit"
    APPROVE = "approve", Colour.INFO, "Decide on the limit"
    PROFILES = "profiles", Colour.INFO, "Approve the profiles"
    LIVE = "live", Colour.INFO, "Authorise a canary for evidence"


@dataclass(frozen=True)
class Item:
    need: str
    """`host`, `comparison`, `measurement`, `limit`, `live_jobs`, `profiles` or `canary`."""
    status: Status
    message: str
    shape: str = ""
    fixes: tuple[Fix, ...] = ()
    rests_on: dict[str, int] = field(default_factory=dict, hash=False)
    """The ids of the rows behind it, by their kind. A fix acts on these."""


@dataclass(frozen=True)
class Checklist:
    place: ClassRegion
    release: Release
    baseline: Release
    items: list[Item]
    hosts: list[Host]
    """The live hosts that may run the class and have the release."""
    canary: Canary | None

    @property
    def unmet(self) -> list[Item]:
        return [item for item in self.items if item.status != Status.MET]

    def get_refusal(self) -> Refusal | None:
        """Return the error to raise, if any. A regression outranks stale evidence, which outranks missing evidence."""
        kinds = {Status.BLOCKED: GateBlocked, Status.STALE: EvidenceStale, Status.MISSING: EvidenceMissing}
        kind = next((kind for status, kind in kinds.items() if any(item.status == status for item in self.unmet)), None)
        return kind and kind(f"For {self.place}: {' '.join(item.message for item in self.unmet)}")


def can_review(user: User, workload_class: WorkloadClass) -> bool:
    """Return true if the user may promote a release for the class, and so be recorded as its reviewer."""
    return permissions.can_approve(user, workload_class)


def build_checklist(place: ClassRegion, release: Release, active: Release | None = None) -> Checklist:
    """Check every item of the gate. A caller that has already read the active release may pass it as `active`."""
    in_use = conditions.get_hosts_in_use(place.workload_class, place.region)
    holders = list(hosts.live().filter(pk__in=[host.pk for host in in_use], releases=release).order_by("name"))
    running = Canary.objects.filter(**place.lookup, release=release, state=CanaryState.RUNNING)
    canary = running.select_related("baseline").first()
    builder = _ChecklistBuilder(place, release, active or place.get_active_release(), canary, in_use)
    items = []
    for shape in sorted({host.shape for host in in_use}) or [""]:
        if any(host.shape == shape for host in holders):
            items += builder.check_evidence(shape)
        else:
            message = f"No ready host{f' of the shape {shape}' if shape else ''} holds the release “{release}”."
            items.append(Item("host", Status.MISSING, message, shape, (Fix.ADD,)))
    items.append(builder.check_profiles())
    if canary and (crossed := canary_metrics.get_figures(canary).crossed):
        items.append(Item("canary", Status.BLOCKED, f"Its canary is past the rollback threshold. {crossed}"))
    items.sort(key=lambda item: _NEED_ORDER.index(item.need))
    return Checklist(place, release, builder.baseline, items, holders, canary)


def get_blocking_comparisons(release: Release) -> list[Comparison]:
    """Return, in one query, each class's newest comparison if it is blocked and its regression is not accepted."""
    place = ("workload_class", "region")
    decided = Comparison.objects.filter(release=release, state__in=[ComparisonState.PASS, ComparisonState.BLOCKED])
    newest = decided.order_by(*(f"{name}_id" for name in place), "shape", "-pk").distinct(*place, "shape").values("pk")
    uses = ClassRelease.objects.filter(release=release, **{name: OuterRef(name) for name in place})
    blocked = decided.filter(pk__in=newest, state=ComparisonState.BLOCKED, acceptance=None)
    blocking = blocked.exclude(Exists(uses.filter(state=ReleaseState.ACTIVE)))
    return list(blocking.select_related("workload_class").defer("document").order_by("pk"))


def get_profiles_to_approve(place: ClassRegion, release: Release) -> QuerySet[Profile]:
    """Return the profiles that are approved on the active release but not on this one."""
    approved, active = profile_approvals.in_force().filter(**place.lookup), Release.objects.active_id(**place.lookup)
    in_use = Profile.objects.filter(pk__in=approved.filter(release=active).values("profile"))
    return in_use.exclude(pk__in=approved.filter(release=release).values("profile")).order_by("name")


def get_stale_reasons(comparison: Comparison, active: Release | None = None) -> list[str]:
    """Return the reasons why the comparison is stale: none if it is current."""
    workload_class = comparison.workload_class
    reasons = [change.message for change in conditions.find_changes(comparison)]
    active = active or Release.objects.active_for(workload_class, comparison.region)
    if active not in (comparison.baseline, comparison.release):
        reasons.append(f"Its baseline was {comparison.baseline}, and {active} is active now.")
    then, now = comparison.findings.tolerances, comparison_services.get_tolerances(workload_class)
    if comparison.state == ComparisonState.PASS and any(value < getattr(then, name) for name, value in now):
        reasons.append("The tolerances are tighter than those that it was judged by.")
    return reasons


def get_candidate_limit(comparison: Comparison) -> Limit | None:
    """Return the approved limit that is based on a current measurement of the candidate, if there is one."""
    scope = {name: getattr(comparison, name) for name in ("workload_class", "region", "release", "shape")}
    limit = limit_services.get_limits_in_force().filter(**scope).first()
    return limit if limit and not conditions.find_changes(limit.request.measurement) else None


@dataclass(frozen=True)
class _LiveEvidence:
    workload_class: WorkloadClass
    region: Region
    release: Release
    shape: str
    os_image: str
    conditions: Any
    finished_at: datetime | None


@dataclass(frozen=True)
class _ChecklistBuilder:
    place: ClassRegion
    release: Release
    baseline: Release
    canary: Canary | None
    in_use: list[Host]

    def _get_lookup(self, shape: str) -> dict[str, Any]:
        return {**self.place.lookup, "release": self.release, "shape": shape}

    def check_evidence(self, shape: str) -> list[Item]:
        comparison = self._check_comparison(shape)
        # The comparison and the measurement are checked separately: one does not replace the other.
        by_trial = [comparison, *self._check_measurement_and_limit(shape, is_compared=comparison.status == Status.MET)]
        # Live jobs replace trial evidence that cannot be obtained. They never override a measured regression.
        if comparison.status == Status.BLOCKED or all(item.status == Status.MET for item in by_trial):
            return by_trial
        if self.canary and self.canary.for_evidence:
            return [self._check_live_jobs(self.canary, shape)]
        if reason := self._get_trial_obstacle():
            return [Item("live_jobs", Status.MISSING, reason, shape, (Fix.LIVE,))]
        return by_trial

    def _get_trial_obstacle(self) -> str | None:
        try:
            trials.build_workload(self.place.workload_class, self.place.region)
        except trials.CannotRunTrial as refusal:
            return f"{refusal} Otherwise a canary of live jobs, at the provisional limit, can be its evidence."
        return None

    def _check_comparison(self, shape: str) -> Item:
        """Check the newest pass or block. A later inconclusive comparison overrides neither."""
        ended = (
            Comparison.objects.filter(**self._get_lookup(shape))
            .select_related(*STALENESS_RELATIONS, "baseline")
            .order_by("-pk")
        )
        decided = ended.filter(state__in=[ComparisonState.PASS, ComparisonState.BLOCKED]).first()
        changes = get_stale_reasons(decided, self.baseline) if decided else []
        if decided and not changes:
            return self._check_verdict(decided)
        if not self._has_baseline_on(shape):
            message = f"No host of this shape holds {self.baseline}, so there is nothing to compare it with."
            return Item("comparison", Status.MISSING, message, shape, (Fix.LIVE,))
        if unsure := ended.filter(state=ComparisonState.INCONCLUSIVE, pk__gt=decided.pk if decided else 0).first():
            message, rests_on = f"{unsure} was inconclusive. {unsure.progress}", {"comparison": unsure.pk}
            fixes = (
                (Fix.COMPARE, Fix.LIVE)
                if _ran_to_completion(unsure) and not get_stale_reasons(unsure)
                else (Fix.COMPARE,)
            )
            return Item("comparison", Status.MISSING, message, shape, fixes, rests_on)
        if decided:
            message = f"{decided} is stale. {' '.join(changes)}"
            return Item("comparison", Status.STALE, message, shape, (Fix.COMPARE,), {"comparison": decided.pk})
        return Item(
            "comparison", Status.MISSING, f"It has not been compared with {self.baseline}.", shape, (Fix.COMPARE,)
        )

    def _has_baseline_on(self, shape: str) -> bool:
        return any(host.shape == shape and vars(host)["is_live"] for host in self.in_use)

    def _check_verdict(self, comparison: Comparison) -> Item:
        shape, rests_on = comparison.shape, {"comparison": comparison.pk}
        if comparison.state == ComparisonState.PASS:
            return Item("comparison", Status.MET, f"{comparison} passed.", shape, rests_on=rests_on)
        if accepted := Acceptance.objects.filter(comparison=comparison).first():
            message = f"{comparison} was blocked, and {accepted.owner} accepted that: {accepted.reason}"
            return Item("comparison", Status.MET, message, shape, rests_on=rests_on | {"acceptance": accepted.pk})
        message = f"{comparison} was blocked. {comparison.progress}"
        return Item("comparison", Status.BLOCKED, message, shape, (Fix.ACCEPT, Fix.COMPARE), rests_on)

    def _check_measurement_and_limit(self, shape: str, *, is_compared: bool) -> Iterator[Item]:
        scope = self._get_lookup(shape)
        related = ("request__decided_by", *(f"request__measurement__{name}" for name in STALENESS_RELATIONS))
        limit = limit_services.get_limits_in_force().filter(**scope).select_related(*related).first()
        cited = limit.request.measurement if limit else None
        is_current = cited is not None and not conditions.find_changes(cited)
        recommending = measurement_services.get_recommending_measurements(self.place.workload_class).select_related(
            *STALENESS_RELATIONS
        )
        newest = cited if is_current else recommending.filter(**scope).first()
        changes = conditions.find_changes(newest) if newest and not is_current else []
        if newest is None or changes:
            yield self._build_unmeasured_item(shape, newest, changes, is_compared)
            yield Item("limit", Status.MISSING, "No limit is approved on current evidence.", shape)
            return
        rests_on = {"measurement": newest.pk}
        yield Item("measurement", Status.MET, f"{newest} recommends {newest.recommended_limit}.", shape, (), rests_on)
        if limit and is_current:
            message = f"{limit.request.decided_by} approved {limit.request.per_host} per host."
            yield Item(
                "limit", Status.MET, message, shape, (), rests_on | {"limit": limit.pk, "request": limit.request.pk}
            )
        elif pending := _get_approvable_request(newest):
            message = f"{pending} is waiting for approval."
            yield Item("limit", Status.MISSING, message, shape, (Fix.APPROVE,), {"request": pending.pk})
        else:
            yield Item("limit", Status.MISSING, "No limit has been asked for.", shape, (Fix.REQUEST,), rests_on)

    def _build_unmeasured_item(
        self, shape: str, stale: Measurement | None, changes: list[conditions.ConditionChange], is_compared: bool
    ) -> Item:
        tried = Measurement.objects.filter(**self._get_lookup(shape), state=MeasurementState.INCONCLUSIVE, mix={})
        if unsure := tried.filter(pk__gt=stale.pk if stale else 0).last():
            is_persistent = is_compared and _ran_to_completion(unsure) and not conditions.find_changes(unsure)
            fixes = (Fix.MEASURE, Fix.LIVE) if is_persistent else (Fix.MEASURE,)
            message = f"{unsure} was inconclusive. {unsure.progress}"
            return Item("measurement", Status.MISSING, message, shape, fixes, {"measurement": unsure.pk})
        if stale:
            message = f"{stale} is stale. {' '.join(change.message for change in changes)}"
            return Item("measurement", Status.STALE, message, shape, (Fix.MEASURE,), {"measurement": stale.pk})
        return Item(
            "measurement", Status.MISSING, f"It has not been measured on {self.release}.", shape, (Fix.MEASURE,)
        )

    def _check_live_jobs(self, canary: Canary, shape: str) -> Item:
        rests_on = {"canary": canary.pk}
        if shape not in canary.images:
            return Item(
                "live_jobs", Status.MISSING, f"{canary} has no host of this shape.", shape, (Fix.LIVE,), rests_on
            )
        facts = canary.workload_class, canary.region, canary.release, shape, canary.images[shape], canary.conditions
        if changes := conditions.find_changes(_LiveEvidence(*facts, canary.created_at)):
            message = f"{canary} is stale. {' '.join(change.message for change in changes)}"
            return Item("live_jobs", Status.STALE, message, shape, (Fix.LIVE,), rests_on)
        figures = canary_metrics.get_figures(canary)
        done = figures.jobs_by_shape.get(shape, 0)
        if done < MIN_LIVE_JOBS:
            message = f"{canary} has run {done} of the {MIN_LIVE_JOBS} live jobs that it needs."
            return Item("live_jobs", Status.MISSING, message, shape, (), rests_on)
        if not figures.is_within:
            message = f"{canary} has run {done} live jobs, and its figures are not within the threshold."
            return Item("live_jobs", Status.MISSING, message, shape, (), rests_on)
        message = f"{canary}, which {canary.actor} authorised, has run {done} live jobs within the threshold."
        return Item("live_jobs", Status.MET, message, shape, (), rests_on)

    def check_profiles(self) -> Item:
        if missing := get_profiles_to_approve(self.place, self.release):
            message = f"These profiles are not approved on {self.release}: {', '.join(map(str, missing))}."
            return Item("profiles", Status.MISSING, message, fixes=(Fix.PROFILES,))
        return Item("profiles", Status.MET, f"The profiles in use are approved on {self.release}.")


def _get_approvable_request(measurement: Measurement) -> LimitRequest | None:
    pending = measurement.requests.filter(state=RequestState.PENDING).order_by("-pk")
    return next((request for request in pending if not limit_services.is_overtaken(request)), None)


def _ran_to_completion(evidence: Comparison | Measurement) -> bool:
    """Return true if the trial ended inconclusive after its full time: it was neither quick nor aborted."""
    reservation = evidence.reservation
    return bool(evidence.started_at and reservation and reservation.why == "inconclusive") and not evidence.quick
