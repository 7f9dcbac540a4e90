"""The release gate: the evidence that a class needs before a canary or a promotion. Both always check it here."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.capacity.measurement import services as measurement_services
from apps.capacity.models import Measurement, MeasurementState
from apps.core.approval_requests import RequestState
from apps.core.errors import EvidenceMissing, EvidenceStale, GateBlocked, Refusal
from apps.core.states import Colour, State
from apps.fleet import hosts
from apps.fleet.models import Host, Limit
from apps.jobs.trials import services as trials
from apps.policies import profile_approvals
from apps.policies.models import Profile, Release, ReleaseState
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


REFUSALS = {Status.BLOCKED: GateBlocked, Status.STALE: EvidenceStale, Status.MISSING: EvidenceMissing}
"""The errors that the gate raises, the most severe first."""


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
class GateChecklist:
    scope: ClassRegion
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
        """Return the most severe error that applies, if any."""
        statuses = {item.status for item in self.unmet}
        kind = next((kind for status, kind in REFUSALS.items() if status in statuses), None)
        return kind and kind(f"For {self.scope}: {' '.join(item.message for item in self.unmet)}")


def build_checklist(scope: ClassRegion, release: Release, active: Release | None = None) -> GateChecklist:
    """Check every item of the gate. A caller that has already read the active release may pass it as `active`."""
    in_use = conditions.get_hosts_in_use(scope.workload_class, scope.region)
    holders = list(hosts.live().filter(pk__in=[host.pk for host in in_use], releases=release).order_by("name"))
    running = Canary.objects.filter(**scope.lookup, release=release, state=CanaryState.RUNNING)
    canary = running.select_related("baseline").first()
    baseline = active or scope.get_active_release()
    items = []
    for shape in sorted({host.shape for host in in_use}) or [""]:
        if any(host.shape == shape for host in holders):
            has_baseline = any(host.shape == shape and host.is_live for host in in_use)
            items += _ShapeChecker(scope, release, baseline, shape, has_baseline, canary).check()
        else:
            message = f"No ready host{f' of the shape {shape}' if shape else ''} holds the release “{release}”."
            items.append(Item("host", Status.MISSING, message, shape, (Fix.ADD,)))
    if missing := get_profiles_to_approve(scope, release):
        message = f"These profiles are not approved on {release}: {', '.join(map(str, missing))}."
        items.append(Item("profiles", Status.MISSING, message, fixes=(Fix.PROFILES,)))
    else:
        items.append(Item("profiles", Status.MET, f"The profiles in use are approved on {release}."))
    if canary and (crossed := canary_metrics.get_figures(canary).crossed):
        items.append(Item("canary", Status.BLOCKED, f"Its canary is past the rollback threshold. {crossed}"))
    items.sort(key=lambda item: _NEED_ORDER.index(item.need))
    return GateChecklist(scope, release, baseline, items, holders, canary)


def get_blocking_comparisons(release: Release) -> list[Comparison]:
    """Return, in one query, each class's newest comparison if it is blocked and its regression is not accepted."""
    decided = Comparison.objects.filter(release=release, state__in=[ComparisonState.PASS, ComparisonState.BLOCKED])
    key = ("workload_class_id", "region_id", "shape")
    newest = decided.order_by(*key, "-pk").distinct(*key).values("pk")
    # No fallback to the default release is needed: `activate` gives each class its own row before the default changes.
    uses = release.uses.filter(workload_class=OuterRef("workload_class"), region=OuterRef("region"))
    blocked = decided.filter(pk__in=newest, state=ComparisonState.BLOCKED, acceptance=None)
    blocking = blocked.exclude(Exists(uses.filter(state=ReleaseState.ACTIVE)))
    return list(blocking.select_related("workload_class").defer("document").order_by("pk"))


def get_profiles_to_approve(scope: ClassRegion, release: Release) -> QuerySet[Profile]:
    """Return the profiles that are approved on the active release but not on this one."""
    approved, active = profile_approvals.in_force().filter(**scope.lookup), Release.objects.active_id(**scope.lookup)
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
    limit = limit_services.get_limit_to_replace(comparison)
    return limit if limit and not conditions.find_changes(limit.request.measurement) else None


@dataclass(frozen=True)
class _ShapeChecker:
    """Checks the evidence that a class has for a release on one host shape."""

    scope: ClassRegion
    release: Release
    baseline: Release
    shape: str
    has_baseline: bool
    """A live host of this shape has the baseline, so a comparison is possible."""
    canary: Canary | None

    @property
    def _lookup(self) -> dict[str, Any]:
        return {**self.scope.lookup, "release": self.release, "shape": self.shape}

    def _build_item(self, need: str, status: Status, message: str, *fixes: Fix, **rests_on: int) -> Item:
        return Item(need, status, message, self.shape, fixes, rests_on)

    def check(self) -> list[Item]:
        comparison = self._check_comparison()
        # The comparison and the measurement are checked separately: one does not replace the other.
        by_trial = [comparison, *self._check_measurement_and_limit(is_compared=comparison.status == Status.MET)]
        # Live jobs replace trial evidence that cannot be obtained. They never override a measured regression.
        if comparison.status == Status.BLOCKED or all(item.status == Status.MET for item in by_trial):
            return by_trial
        if self.canary and self.canary.for_evidence:
            return [self._check_live_jobs(self.canary)]
        try:
            trials.build_workload(self.scope.workload_class, self.scope.region)
        except trials.CannotRunTrial as refusal:
            message = f"{refusal} Otherwise a canary of live jobs, at the provisional limit, can be its evidence."
            return [self._build_item("live_jobs", Status.MISSING, message, Fix.LIVE)]
        return by_trial

    def _check_comparison(self) -> Item:
        """Check the newest pass or block. A later inconclusive comparison overrides neither."""
        item = partial(self._build_item, "comparison")
        comparisons = Comparison.objects.filter(**self._lookup).select_related(*STALENESS_RELATIONS, "baseline")
        decided = comparisons.filter(state__in=[ComparisonState.PASS, ComparisonState.BLOCKED]).last()
        changes = get_stale_reasons(decided, self.baseline) if decided else []
        if decided and not changes:
            return self._check_verdict(decided)
        if not self.has_baseline:
            message = f"No host of this shape holds {self.baseline}, so there is nothing to compare it with."
            return item(Status.MISSING, message, Fix.LIVE)
        if later := comparisons.filter(state=ComparisonState.INCONCLUSIVE, pk__gt=decided.pk if decided else 0).last():
            is_persistent = _ran_to_completion(later) and not get_stale_reasons(later)
            fixes = (Fix.COMPARE, Fix.LIVE) if is_persistent else (Fix.COMPARE,)
            return item(Status.MISSING, f"{later} was inconclusive. {later.progress}", *fixes, comparison=later.pk)
        if decided:
            return item(Status.STALE, f"{decided} is stale. {' '.join(changes)}", Fix.COMPARE, comparison=decided.pk)
        return item(Status.MISSING, f"It has not been compared with {self.baseline}.", Fix.COMPARE)

    def _check_verdict(self, comparison: Comparison) -> Item:
        item = partial(self._build_item, "comparison", comparison=comparison.pk)
        if comparison.state == ComparisonState.PASS:
            return item(Status.MET, f"{comparison} passed.")
        if accepted := Acceptance.objects.filter(comparison=comparison).first():
            message = f"{comparison} was blocked, and {accepted.owner} accepted that: {accepted.reason}"
            return item(Status.MET, message, acceptance=accepted.pk)
        return item(Status.BLOCKED, f"{comparison} was blocked. {comparison.progress}", Fix.ACCEPT, Fix.COMPARE)

    def _check_measurement_and_limit(self, *, is_compared: bool) -> Iterator[Item]:
        item = partial(self._build_item, "limit")
        related = ("request__decided_by", *(f"request__measurement__{name}" for name in STALENESS_RELATIONS))
        limit = limit_services.get_limits_in_force().filter(**self._lookup).select_related(*related).first()
        cited = limit.request.measurement if limit else None
        is_current = cited is not None and not conditions.find_changes(cited)
        usable = measurement_services.get_recommending_measurements(self.scope.workload_class).filter(**self._lookup)
        newest = cited if is_current else usable.select_related(*STALENESS_RELATIONS).first()
        changes = conditions.find_changes(newest) if newest and not is_current else []
        if newest is None or changes:
            yield self._explain_missing_measurement(newest, changes, is_compared)
            yield item(Status.MISSING, "No limit is approved on current evidence.")
            return
        message = f"{newest} recommends {newest.recommended_limit}."
        yield self._build_item("measurement", Status.MET, message, measurement=newest.pk)
        pending = newest.requests.filter(state=RequestState.PENDING).order_by("-pk")
        if limit and is_current:
            message = f"{limit.request.decided_by} approved {limit.request.per_host} per host."
            yield item(Status.MET, message, measurement=newest.pk, limit=limit.pk, request=limit.request.pk)
        elif request := next((request for request in pending if not limit_services.is_overtaken(request)), None):
            yield item(Status.MISSING, f"{request} is waiting for approval.", Fix.APPROVE, request=request.pk)
        else:
            yield item(Status.MISSING, "No limit has been asked for.", Fix.REQUEST, measurement=newest.pk)

    def _explain_missing_measurement(
        self, stale: Measurement | None, changes: list[conditions.ConditionChange], is_compared: bool
    ) -> Item:
        item = partial(self._build_item, "measurement")
        inconclusive = Measurement.objects.filter(**self._lookup, state=MeasurementState.INCONCLUSIVE, mix={})
        if later := inconclusive.filter(pk__gt=stale.pk if stale else 0).last():
            is_persistent = is_compared and _ran_to_completion(later) and not conditions.find_changes(later)
            fixes = (Fix.MEASURE, Fix.LIVE) if is_persistent else (Fix.MEASURE,)
            return item(Status.MISSING, f"{later} was inconclusive. {later.progress}", *fixes, measurement=later.pk)
        if stale:
            message = f"{stale} is stale. {' '.join(change.message for change in changes)}"
            return item(Status.STALE, message, Fix.MEASURE, measurement=stale.pk)
        return item(Status.MISSING, f"It has not been measured on {self.release}.", Fix.MEASURE)

    def _check_live_jobs(self, canary: Canary) -> Item:
        item, shape = partial(self._build_item, "live_jobs", canary=canary.pk), self.shape
        if shape not in canary.images:
            return item(Status.MISSING, f"{canary} has no host of this shape.", Fix.LIVE)
        # A canary is stale for the same reasons as a trial on this shape that finished when the canary began.
        facts = {"release": canary.release, "conditions": canary.conditions, **ClassRegion.from_row(canary).lookup}
        evidence = SimpleNamespace(**facts, shape=shape, os_image=canary.images[shape], finished_at=canary.created_at)
        if changes := conditions.find_changes(evidence):
            return item(Status.STALE, f"{canary} is stale. {' '.join(change.message for change in changes)}", Fix.LIVE)
        figures = canary_metrics.get_figures(canary)
        if (jobs := figures.jobs_by_shape.get(shape, 0)) < MIN_LIVE_JOBS:
            return item(Status.MISSING, f"{canary} has run {jobs} of the {MIN_LIVE_JOBS} live jobs that it needs.")
        if not figures.is_within:
            message = f"{canary} has run {jobs} live jobs, and its figures are not within the threshold."
            return item(Status.MISSING, message)
        message = f"{canary}, which {canary.actor} authorised, has run {jobs} live jobs within the threshold."
        return item(Status.MET, message)


def _ran_to_completion(evidence: Comparison | Measurement) -> bool:
    """Return true if the trial ended inconclusive after its full time: it was neither quick nor aborted."""
    reservation = evidence.reservation
    return bool(evidence.started_at and reservation and reservation.why == "inconclusive") and not evidence.quick
