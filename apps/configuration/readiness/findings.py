"""The results of readiness checks, and the data about each class that the checks share."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from enum import StrEnum

from django.contrib.auth.models import User
from django.db.models import Exists, ExpressionWrapper, IntegerField, Model, OuterRef
from django.db.models.functions import Now

from apps.core.auth import accounts
from apps.core.errors import Refusal
from apps.core.states import Colour, State
from apps.jobs.admission import parsing as job_parsing
from apps.jobs.trials.services import BUNDLED_JOB
from apps.policies import permissions, profile_approvals, sso_users
from apps.policies.models import ClassRoute, ProfileApproval, Release, WorkloadClass

IN_USE_JOBS, IN_USE_WITHIN = 20, timedelta(days=7)
"""Starting the system and trying it out creates fewer jobs than this."""


class CheckStatus(State):
    TO_DO = "to_do", Colour.WARNING, "To do"
    WAITING = "waiting", Colour.NEUTRAL, "Waiting"
    """Waiting for another item, or for work in progress."""
    DONE = "done", Colour.SUCCESS, "Done"


class FixRole(StrEnum):
    ANYONE = "anyone"
    ADMIN = "an admin"
    OWNER = "its owner"
    OWNER_OR_OPERATOR = "its owner or an operator"
    OWNER_OR_APPROVER = "its owner or an approver"
    REQUESTER = "its owner, an approver or an operator"

    def includes(self, user: User, workload_class: WorkloadClass | None) -> bool:
        if self == FixRole.ANYONE or permissions.is_admin(user):
            return True
        if self == FixRole.ADMIN or workload_class is None:
            return False
        if self in (FixRole.OWNER_OR_OPERATOR, FixRole.REQUESTER) and permissions.can_run_trials(user, workload_class):
            return True
        if self in (FixRole.OWNER_OR_APPROVER, FixRole.REQUESTER) and permissions.can_approve(user, workload_class):
            return True
        return permissions.can_manage(user, workload_class)


@dataclass(frozen=True)
class Fix:
    what: str
    who: FixRole
    how: str
    """A command, or what to put in the policy file."""
    target: Model | type[Model] | None = None
    """The row or model that the fix changes. None if it can only be done in a terminal."""
    action: str = "change"
    initial: Mapping[str, object] = field(default_factory=dict)
    """Initial values for the action's form, such as the `field` to change."""


@dataclass(frozen=True)
class Finding:
    status: CheckStatus
    message: str
    """Shown to anyone with a role, so it must not contain any of a job's content."""
    workload_class: WorkloadClass | None = None
    fixes: tuple[Fix, ...] = ()
    """Alternatives: any one of them is enough."""


def policy_fix(what: str, row: Model, path: str, who: FixRole = FixRole.OWNER) -> Fix:
    how = f"Set `{path}` of the {row._meta.verbose_name} {row} in a policy file, and `loadline apply` it."
    return Fix(what, who, how, row, "edit", {"field": path})


@dataclass(frozen=True)
class CheckedClass:
    """A workload class, with the data that several checks need."""

    row: WorkloadClass
    routes: list[ClassRoute]
    active_releases: dict[int, Release]
    """By region id. Empty until a host has joined."""
    approved: set[tuple[str, int, int]]
    """The approvals in force, as (profile name, region id, release id)."""
    job: job_parsing.Submission | None
    """Its representative job, unless that is missing, unreadable or the bundled sample."""
    owner_has_no_role: bool
    """The owner is from the provider, and in no group that has a role."""
    owner_has_expired: bool
    """The owner is from the provider, and must sign in again."""

    def done(self, message: str) -> Finding:
        return Finding(CheckStatus.DONE, message, self.row)

    def to_do(self, message: str, *fixes: Fix) -> Finding:
        return Finding(CheckStatus.TO_DO, message, self.row, fixes)

    def waiting(self, message: str, *fixes: Fix) -> Finding:
        return Finding(CheckStatus.WAITING, message, self.row, fixes)

    def region_suffix(self, class_route: ClassRoute) -> str:
        return f" in {class_route.region}" if len(self.routes) > 1 else ""

    def approve_profile_fix(self) -> Fix:
        who, initial = FixRole.OWNER_OR_APPROVER, {"class": self.row}
        how = "List the class under the profile's `approved` in a policy file, and `loadline apply` it."
        return Fix("Approve the profile", who, how, ProfileApproval, "changelist", initial)


def _parse_representative(row: WorkloadClass) -> job_parsing.Submission | None:
    if row.representative in (None, BUNDLED_JOB):
        return None
    try:
        return job_parsing.parse_submission(job_parsing.Upload(row.representative), row.limits)
    except Refusal:
        return None


def load_classes() -> tuple[list[CheckedClass], WorkloadClass | None]:
    """Return the classes to check, and the built-in class if it is left out. The number of queries is constant."""
    related = ("route", "region", *(f"workload_class__{name}" for name in ("owner", "isolation", "profile")))
    active_id = Release.objects.active_id(OuterRef("workload_class"), OuterRef("region"))
    class_routes = ClassRoute.objects.select_related(*related).annotate(
        active_id=ExpressionWrapper(active_id, IntegerField()),
        owner_has_no_role=Exists(sso_users.get_users_without_role().filter(pk=OuterRef("workload_class__owner"))),
        owner_has_expired=Exists(User.objects.filter(accounts.EXPIRED, pk=OuterRef("workload_class__owner"))),
    )
    releases = Release.objects.in_bulk()
    approved = defaultdict(set)
    in_force = profile_approvals.in_force().values_list("workload_class", "profile__name", "region", "release")
    for class_id, profile, region_id, release_id in in_force:
        approved[class_id].add((profile, region_id, release_id))
    classes: dict[int, CheckedClass] = {}
    for class_route in class_routes.order_by("workload_class__name", "position"):
        row = class_route.workload_class
        if row.pk not in classes:
            owner_flags = class_route.owner_has_no_role, class_route.owner_has_expired
            classes[row.pk] = CheckedClass(row, [], {}, approved[row.pk], _parse_representative(row), *owner_flags)
        classes[row.pk].routes.append(class_route)
        if class_route.active_id:
            classes[row.pk].active_releases[class_route.region_id] = releases[class_route.active_id]
    default = next(checked.row for checked in classes.values() if checked.row.name == job_parsing.DEFAULT_CLASS)
    recent = default.jobs.without_trials().filter(created_at__gt=Now() - IN_USE_WITHIN)
    is_in_use = bool(recent.order_by("-created_at").values("pk")[IN_USE_JOBS - 1 : IN_USE_JOBS])
    # The built-in class cannot be deleted, and would keep a system that never uses it from being ready.
    if len(classes) > 1 and default.representative == BUNDLED_JOB and not is_in_use:
        del classes[default.pk]
        return list(classes.values()), default
    return list(classes.values()), None
