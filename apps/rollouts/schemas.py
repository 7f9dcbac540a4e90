"""Releases, comparisons, canaries and promotions as documents for the API and `--json`."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from django.contrib.auth.models import User
from django.db.models import OuterRef, QuerySet
from pydantic import Field

from apps.capacity.evidence import ReportModel
from apps.core.errors import Refusal
from apps.core.rendering.documents import RowName, serialize
from apps.fleet import hosts
from apps.policies.models import ClassRelease, ClassRoute, ProfileApproval, Release, ReleaseState
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.comparison import output_samples
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.evidence import Findings, LiveFigures, Verdict
from apps.rollouts.models import Acceptance, Canary, CanaryState, Comparison, ComparisonState, Promotion
from apps.rollouts.promotion import canary_metrics, gate
from apps.rollouts.promotion.services import PerClassResult
from apps.rollouts.releases import active_release
from apps.rollouts.releases.active_release import ClassRegion


class RolloutSchema(ReportModel):
    """Its subclasses get the prefix `Rollout` in the OpenAPI schema."""


class ClassRegionSchema(RolloutSchema):
    class_: RowName = Field(serialization_alias="class")
    region: RowName


class Standing(ClassRegionSchema):
    state: ReleaseState
    """What the release is to this class, in this region."""
    active: str
    """The release that the class is on."""


class ReleaseReport(RolloutSchema):
    name: str
    state: ReleaseState
    """The furthest that any class is with it."""
    version: str
    digest: str
    options: list[str]
    """What its browser is launched with."""
    os_image: str
    """Where the build was first seen."""
    is_default: bool
    """A new class begins on it."""
    created_at: datetime
    hosts: list[str]
    """The live hosts that hold it."""
    classes: list[Standing]


class ReleaseChangeSchema(ClassRegionSchema):
    id: int
    release: RowName
    baseline: RowName
    """The release that was active."""
    actor: RowName
    created_at: datetime


class ComparisonSummary(ReleaseChangeSchema):
    state: ComparisonState
    progress: str
    """What it is doing, or the reason for its verdict."""
    quick: bool
    host: RowName
    baseline_host: RowName
    shape: str
    os_image: str
    started_at: datetime | None
    finished_at: datetime | None


class Accepted(RolloutSchema):
    owner: RowName
    reason: str
    limit: int
    created_at: datetime


class ShownFile(RolloutSchema):
    id: int
    side: str
    """`baseline`, `candidate`, or `marked` for where they differ."""
    name: str
    """Empty for the job's values, as JSON."""
    content_type: str
    bytes: int


class ComparisonReport(Findings, ComparisonSummary):
    """With its findings so far. Only the class's owner and admins get `files`, and the names in `output`."""

    stale: list[str]
    """What has changed since. Unless this is empty, the gate does not count it."""
    acceptance: Accepted | None
    files: list[ShownFile]


class Held(ClassRegionSchema):
    """A class that was refused, which holds up no other."""

    code: str
    message: str


class Compared(RolloutSchema):
    verdict: Verdict | None
    """The worst of them, once all have ended. A class that was skipped is `inconclusive`."""
    results: list[ComparisonReport]
    skipped: list[Held]


class ThresholdSchema(ReleaseChangeSchema):
    reason: str
    failure_rise: float
    """The rollback threshold: how much larger a share of jobs may fail."""
    slowdown: float
    """The rollback threshold: how much longer the p95 may be, as a share."""


class CanaryReport(ThresholdSchema):
    state: CanaryState
    why: str
    """Why it ended."""
    hosts: list[str]
    """Each gives it one group."""
    for_evidence: bool
    figures: LiveFigures
    """Now, or as they were when it ended."""
    finished_at: datetime | None


class PromotionReport(ThresholdSchema):
    """Its `actor` is the reviewer."""

    undoes: int | None
    """On a rollback, the promotion that it took back."""
    evidence: list[gate.Item]
    """The gate's checklist as it was."""
    limits: list[dict[str, Any]]
    """Those that came into force with it."""


class ProfileApproved(ClassRegionSchema):
    id: int
    profile: RowName


class Canaries(RolloutSchema):
    results: list[CanaryReport]
    held: list[Held]


class Promotions(RolloutSchema):
    results: list[PromotionReport]
    held: list[Held]


class ProfilesApproved(RolloutSchema):
    results: list[ProfileApproved]
    """Those that were not approved yet."""
    held: list[Held]


_RELATED_FIELDS = ("workload_class", "region", "release", "baseline", "actor")


def get_comparisons() -> QuerySet[Comparison]:
    return Comparison.objects.select_related(*_RELATED_FIELDS, "host", "baseline_host")


def get_canaries() -> QuerySet[Canary]:
    return Canary.objects.select_related(*_RELATED_FIELDS).prefetch_related("hosts")


def get_promotions() -> QuerySet[Promotion]:
    return Promotion.objects.select_related(*_RELATED_FIELDS)


def get_release_states(releases: Iterable[Release], scopes: list[ClassRegion]) -> dict[Release, list[Standing]]:
    """Return each release's state for each class and region, in a constant number of queries."""
    rows = ClassRelease.objects.values_list("workload_class", "region", "release", "state")
    states = {(class_id, region_id, release_id): state for class_id, region_id, release_id, state in rows}
    active_id = Release.objects.active_id(OuterRef(OuterRef("workload_class")), OuterRef(OuterRef("region")))
    active_rows = Release.objects.filter(pk=active_id)
    routes = ClassRoute.objects.annotate(active_pk=active_rows.values("pk"), name=active_rows.values("name"))
    # Only the id and the name are needed, and loading whole releases would cost another query.
    actives = {(row.workload_class_id, row.region_id): Release(pk=row.active_pk, name=row.name) for row in routes}

    def get_standing(release: Release, scope: ClassRegion) -> Standing:
        key = scope.workload_class.pk, scope.region.pk
        active = actives.get(key) or scope.get_active_release()  # its route may have just been removed
        is_past = release.pk < active.pk or release.state == ReleaseState.RETIRED
        otherwise = ReleaseState.RETIRED if is_past else ReleaseState.CANDIDATE
        state = ReleaseState.ACTIVE if active == release else ReleaseState(states.get((*key, release.pk), otherwise))
        return Standing(class_=scope.workload_class, region=scope.region, state=state, active=active.name)

    return {release: [get_standing(release, scope) for scope in scopes] for release in releases}


def serialize_releases(releases: Iterable[Release]) -> list[dict[str, Any]]:
    holders = list(hosts.live().order_by("name").values_list("releases", "name"))
    return [
        serialize(ReleaseReport, release, hosts=[name for pk, name in holders if pk == release.pk], classes=classes)
        for release, classes in get_release_states(releases, active_release.get_class_regions()).items()
    ]


def serialize_release(release: Release) -> dict[str, Any]:
    return serialize_releases([release])[0]


def serialize_comparison_summary(comparison: Comparison) -> dict[str, Any]:
    return serialize(ComparisonSummary, comparison)


def serialize_comparison(user: User, comparison: Comparison) -> dict[str, Any]:
    findings, can_see = comparison.findings, rollout_permissions.can_view_outputs(user, comparison)
    if findings.output and not can_see:  # a site can choose the name of a download
        findings.output = [difference.model_copy(update={"name": ""}) for difference in findings.output]
    files = output_samples.get_shown_files(user, comparison) if can_see else ()
    accepted = Acceptance.objects.filter(comparison=comparison).first()
    acceptance = accepted and serialize(Accepted, accepted, limit=accepted.limit_id)
    stale = gate.get_stale_reasons(comparison)
    return serialize(ComparisonReport, comparison, findings, stale=stale, acceptance=acceptance, files=list(files))


def _serialize_refusals(refusals: Mapping[ClassRegion, Refusal]) -> list[dict[str, Any]]:
    return [serialize(Held, scope, code=error.code, message=str(error)) for scope, error in refusals.items()]


def serialize_comparison_results(
    user: User, started: list[Comparison], skipped: dict[ClassRegion, Refusal]
) -> dict[str, Any]:
    have_ended = all(comparison.has_ended for comparison in started)
    verdict = comparison_services.get_overall_verdict(started, skipped).value if have_ended else None
    results = [serialize_comparison(user, comparison) for comparison in started]
    return {"verdict": verdict, "results": results, "skipped": _serialize_refusals(skipped)}


def serialize_canary(canary: Canary) -> dict[str, Any]:
    host_names = sorted(host.name for host in canary.hosts.all())
    return serialize(CanaryReport, canary, hosts=host_names, figures=canary_metrics.get_figures(canary))


def serialize_promotion(promotion: Promotion) -> dict[str, Any]:
    return serialize(PromotionReport, promotion, undoes=promotion.undoes_id)


def serialize_canary_results(outcome: PerClassResult[Canary]) -> dict[str, Any]:
    return {"results": list(map(serialize_canary, outcome.done)), "held": _serialize_refusals(outcome.refused)}


def serialize_promotion_results(outcome: PerClassResult[Promotion]) -> dict[str, Any]:
    return {"results": list(map(serialize_promotion, outcome.done)), "held": _serialize_refusals(outcome.refused)}


def serialize_profile_approvals(outcome: PerClassResult[list[ProfileApproval]]) -> dict[str, Any]:
    results = [serialize(ProfileApproved, approval) for approvals in outcome.done for approval in approvals]
    return {"results": results, "held": _serialize_refusals(outcome.refused)}
