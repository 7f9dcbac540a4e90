"""The matrix of the profiles that a class may use, by region and release."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.contrib.auth.models import User
from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import OuterRef

from apps.console.components import cells
from apps.core.rendering.sections import Section
from apps.policies import permissions
from apps.policies.models import Profile, ProfileApproval, Region, Release, ReleaseState, WorkloadClass
from apps.rollouts import schemas as rollout_schemas
from apps.rollouts.models import Promotion
from apps.rollouts.releases import active_release


class MatrixColumn(NamedTuple):
    region: Region
    release: Release
    state: ReleaseState | None
    """None for the release that a rollback would return to."""

    @property
    def role(self) -> str:
        return cells.state(self.state) if self.state else cells.label("Rollback target")


class MatrixCell(NamedTuple):
    column: MatrixColumn
    latest: ProfileApproval | None
    is_needed: bool
    """True if jobs that name no profile need this approval."""

    @property
    def is_approved(self) -> bool:
        return self.latest is not None and self.latest.ended_at is None


@dataclass
class ApprovalMatrix(Section):
    template = "console/sections/approval_matrix.html"
    workload_class: WorkloadClass
    columns: Sequence[MatrixColumn]
    rows: Sequence[tuple[Profile, list[MatrixCell]]]
    can_decide: bool
    next: str
    """The URL to return to after a decision."""


def _get_columns(workload_class: WorkloadClass) -> Iterator[MatrixColumn]:
    """Yield a column for each release that the class runs on, may move to or would roll back to, by region."""
    latest = Promotion.objects.filter(workload_class=workload_class).order_by("region", "-pk").distinct("region")
    left = Promotion.objects.filter(pk__in=latest.values("pk"), baseline=OuterRef("pk"), undoes=None)
    if not (releases := list(Release.objects.annotate(left_in=ArraySubquery(left.values("region"))).order_by("pk"))):
        return
    places = active_release.get_class_regions(workload_class)
    states = rollout_schemas.get_release_states(releases, places)
    for index, place in enumerate(places):
        for release in releases:
            state = states[release][index].state
            if place.region.pk in release.left_in:
                yield MatrixColumn(place.region, release, None)
            elif state in (ReleaseState.ACTIVE, ReleaseState.CANARY, ReleaseState.CANDIDATE):
                yield MatrixColumn(place.region, release, state)


def build_matrix(user: User, workload_class: WorkloadClass, title: str, next_url: str) -> ApprovalMatrix:
    columns, scope = list(_get_columns(workload_class)), ("profile_id", "region_id", "release_id")
    decided = workload_class.approvals.filter(release__in=[column.release for column in columns])
    newest = decided.order_by(*scope, "-pk").distinct(*scope).select_related("approved_by", "ended_by")
    latest = {(approval.profile_id, approval.region_id, approval.release_id): approval for approval in newest}
    rows = []
    for profile in sorted(Profile.objects.order_by("name"), key=lambda other: other.pk != workload_class.profile_id):
        is_own = profile.pk == workload_class.profile_id
        row_cells = []
        for column in columns:
            approval = latest.get((profile.pk, column.region.pk, column.release.pk))
            row_cells.append(MatrixCell(column, approval, is_own and column.state == ReleaseState.ACTIVE))
        rows.append((profile, row_cells))
    return ApprovalMatrix(title, workload_class, columns, rows, permissions.can_approve(user, workload_class), next_url)
