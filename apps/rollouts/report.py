"""Releases, comparisons, canaries and promotions as documents, the same from a command and from the API."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from pydantic import Field

from apps.capacity.evidence import Part
from apps.capacity.report import dump
from apps.core.errors import Refusal
from apps.fleet import hosts
from apps.policies.models import ClassRelease, ProfileApproval, Release, ReleaseState
from apps.rollouts import comparisons, gate, live, samples, standing
from apps.rollouts.evidence import Findings, LiveFigures
from apps.rollouts.intervals import Verdict
from apps.rollouts.models import Acceptance, Canary, CanaryState, Comparison, ComparisonState, OfRelease, Promotion
from apps.rollouts.promotions import Outcome
from apps.rollouts.standing import Place


class Document(Part):
    pass


class InPlace(Document):
    class_: str = Field(serialization_alias="class")
    region: str


class Standing(InPlace):
    state: ReleaseState
    """What the release is to this class, in this region."""
    active: str
    """The release that the class is on."""


class ReleaseReport(Document):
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


class Move(InPlace):
    id: int
    release: str
    baseline: str
    """The release that was active."""
    actor: str
    created_at: datetime


class ComparisonSummary(Move):
    state: ComparisonState
    progress: str
    """What it is doing, or the reason for its verdict."""
    quick: bool
    host: str
    baseline_host: str
    shape: str
    os_image: str
    started_at: datetime | None
    finished_at: datetime | None


class Accepted(Document):
    owner: str
    reason: str
    limit: int
    created_at: datetime


class ShownFile(Document):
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


class Held(InPlace):
    """A class that was refused, which holds up no other."""

    code: str
    message: str


class Compared(Document):
    verdict: Verdict | None
    """The worst of them, once all have ended. A class that was skipped is `inconclusive`."""
    results: list[ComparisonReport]
    skipped: list[Held]


class Guarded(Move):
    reason: str
    failure_rise: float
    """The rollback threshold: how much larger a share of jobs may fail."""
    slowdown: float
    """The rollback threshold: how much longer the p95 may be, as a share."""


class CanaryReport(Guarded):
    state: CanaryState
    why: str
    """Why it ended."""
    hosts: list[str]
    """Each gives it one group."""
    for_evidence: bool
    figures: LiveFigures
    """Now, or as they were when it ended."""
    finished_at: datetime | None


class PromotionReport(Guarded):
    """Its `actor` is the reviewer."""

    undoes: int | None
    """On a rollback, the promotion that it took back."""
    evidence: list[gate.Item]
    """The gate's checklist as it was."""
    limits: list[dict[str, Any]]
    """Those that came into force with it."""


class ProfileApproved(InPlace):
    id: int
    profile: str


class Canaries(Document):
    results: list[CanaryReport]
    held: list[Held]


class Promotions(Document):
    results: list[PromotionReport]
    held: list[Held]


class ProfilesApproved(Document):
    results: list[ProfileApproved]
    """Those that were not approved yet."""
    held: list[Held]


_MOVE = ("workload_class", "region", "release", "baseline", "actor")


def comparison_rows() -> QuerySet[Comparison]:
    return Comparison.objects.select_related(*_MOVE, "host", "baseline_host")


def canary_rows() -> QuerySet[Canary]:
    return Canary.objects.select_related(*_MOVE).prefetch_related("hosts")


def promotion_rows() -> QuerySet[Promotion]:
    return Promotion.objects.select_related(*_MOVE)


def names(it: Place | OfRelease | ProfileApproval) -> dict[str, Any]:
    return {"class_": it.workload_class.name, "region": it.region.name}


def _move(row: OfRelease) -> dict[str, Any]:
    return names(row) | {"release": row.release.name, "baseline": row.baseline.name, "actor": row.actor.username}


def standings(releases: Iterable[Release], places: list[Place]) -> dict[Release, list[Standing]]:
    """In the same few queries, however many there are."""
    rows = list(ClassRelease.objects.select_related("release"))
    states = {(it.workload_class_id, it.region_id, it.release_id): it.state for it in rows}
    actives = {(it.workload_class_id, it.region_id): it.release for it in rows if it.state == ReleaseState.ACTIVE}
    default = Release.objects.default()

    def one(release: Release, place: Place) -> Standing:
        key = place.workload_class.pk, place.region.pk
        active = actives.get(key) or default
        assert active is not None, "there is a release, so there is a default"
        is_past = release.pk < active.pk or release.state == ReleaseState.RETIRED
        otherwise = ReleaseState.RETIRED if is_past else ReleaseState.CANDIDATE
        state = ReleaseState.ACTIVE if active == release else ReleaseState(states.get((*key, release.pk), otherwise))
        return Standing(**names(place), state=state, active=active.name)

    return {release: [one(release, it) for it in places] for release in releases}


def of_releases(releases: Iterable[Release]) -> list[dict[str, Any]]:
    held = list(hosts.live().order_by("name").values_list("releases", "name"))
    return [
        dump(ReleaseReport, it, hosts=[name for pk, name in held if pk == it.pk], classes=classes)
        for it, classes in standings(releases, standing.places()).items()
    ]


def of_release(release: Release) -> dict[str, Any]:
    return of_releases([release])[0]


def _hosts(comparison: Comparison) -> dict[str, Any]:
    return {"host": comparison.host.name, "baseline_host": comparison.baseline_host.name}


def summary(comparison: Comparison) -> dict[str, Any]:
    return dump(ComparisonSummary, comparison, **_move(comparison), **_hosts(comparison))


def of_comparison(user: User, comparison: Comparison) -> dict[str, Any]:
    findings, can_see = comparison.findings, samples.can_see(user, comparison)
    if findings.output and not can_see:  # a site chooses the name of what it sends
        findings.output = [it.model_copy(update={"name": ""}) for it in findings.output]
    accepted = Acceptance.objects.filter(comparison=comparison).first()
    return dump(
        ComparisonReport,
        comparison,
        **_move(comparison),
        **_hosts(comparison),
        **dict(findings),
        stale=gate.comparison_changes(comparison),
        acceptance=accepted and dump(Accepted, accepted, owner=accepted.owner.username, limit=accepted.limit_id),
        files=[dump(ShownFile, it) for it in samples.shown(user, comparison)] if can_see else [],
    )


def _held(held: Mapping[Place, Refusal]) -> list[dict[str, Any]]:
    return [dump(Held, why, **names(place), message=str(why)) for place, why in held.items()]


def compared(user: User, started: list[Comparison], skipped: dict[Place, Refusal]) -> dict[str, Any]:
    verdict = comparisons.overall(started, skipped).value if all(it.has_ended for it in started) else None
    return {"verdict": verdict, "results": [of_comparison(user, it) for it in started], "skipped": _held(skipped)}


def of_canary(canary: Canary) -> dict[str, Any]:
    on = sorted(it.name for it in canary.hosts.all())
    return dump(CanaryReport, canary, **_move(canary), hosts=on, figures=live.figures(canary))


def of_promotion(promotion: Promotion) -> dict[str, Any]:
    return dump(PromotionReport, promotion, **_move(promotion), undoes=promotion.undoes_id)


def canaries(outcome: Outcome[Canary]) -> dict[str, Any]:
    return {"results": [of_canary(it) for it in outcome.done], "held": _held(outcome.held)}


def promoted(outcome: Outcome[Promotion]) -> dict[str, Any]:
    return {"results": [of_promotion(it) for it in outcome.done], "held": _held(outcome.held)}


def profiles_approved(outcome: Outcome[list[ProfileApproval]]) -> dict[str, Any]:
    results = [dump(ProfileApproved, it, **names(it), profile=it.profile.name) for its in outcome.done for it in its]
    return {"results": results, "held": _held(outcome.held)}
