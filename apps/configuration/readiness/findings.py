"""What a check of readiness finds, and what it looks at."""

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
from apps.jobs.models import Job
from apps.jobs.trials.services import BUNDLED_JOB
from apps.policies import permissions, profile_approvals, sso_users
from apps.policies.models import ClassRoute, Release, WorkloadClass

IN_USE_JOBS, IN_USE_WITHIN = 20, timedelta(days=7)
"""Fewer are what starting the system and trying it out leave behind."""


class CheckStatus(State):
    TO_DO = "to_do", Colour.WARNING, "To do"
    WAITING = "waiting", Colour.NEUTRAL, "Waiting"
    """For another item, or for something under way."""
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
        return (
            permissions.can_manage(user, workload_class)
            or (
                self in (FixRole.OWNER_OR_OPERATOR, FixRole.REQUESTER)
                and permissions.can_run_trials(user, workload_class)
            )
            or (
                self in (FixRole.OWNER_OR_APPROVER, FixRole.REQUESTER) and permissions.can_approve(user, workload_class)
            )
        )


@dataclass(frozen=True)
class Fix:
    what: str
    who: FixRole
    how: str
    """A command, or what to put in the policy file."""
    target: Model | type[Model] | None = None
    """What it is done to. Nothing, if it can only be done at a terminal."""
    action: str = "change"
    initial: Mapping[str, object] = field(default_factory=dict)
    """What the action starts with, such as the `field` to change."""


@dataclass(frozen=True)
class Finding:
    status: CheckStatus
    message: str
    """For anyone with a role, so it holds nothing of a job's content."""
    workload_class: WorkloadClass | None = None
    fixes: tuple[Fix, ...] = ()
    """Any one of them will do."""


def policy_fix(what: str, row: Model, path: str, who: FixRole = FixRole.OWNER) -> Fix:
    how = f"Set `{path}` of the {row._meta.verbose_name} {row} in a policy file, and `loadline apply` it."
    return Fix(what, who, how, row, "edit", {"field": path})


@dataclass(frozen=True)
class CheckedClass:
    """A class, with what more than one check needs of it."""

    row: WorkloadClass
    routes: list[ClassRoute]
    active_releases: dict[int, Release]
    """By the region's id. Empty until a host has joined."""
    approved: set[tuple[str, int, int]]
    """A profile's name, and the ids of a region and a release."""
    job: job_parsing.Submission | None
    """Its representative job, if it has one of its own that can be read."""
    owner_has_no_role: bool
    """The owner is from the provider, and in no group that has a role."""
    owner_has_expired: bool
    """The owner is from the provider, and must sign in again."""

    def finding(self, status: CheckStatus, message: str, *fixes: Fix) -> Finding:
        return Finding(status, message, self.row, fixes)

    def region_suffix(self, class_route: ClassRoute) -> str:
        return f" in {class_route.region}" if len(self.routes) > 1 else ""


def _parse_representative(row: WorkloadClass) -> job_parsing.Submission | None:
    if row.representative in (None, BUNDLED_JOB):
        return None
    try:
        return job_parsing.parse_submission(job_parsing.Upload(row.representative), row.limits)
    except Refusal:
        return None


def load_classes() -> tuple[list[CheckedClass], WorkloadClass | None]:
    """In the same few queries, however many classes there are. Also gives the built-in class, if it is left out."""
    related = ("route", "region", *(f"workload_class__{it}" for it in ("owner", "isolation", "profile")))
    active_id = Release.objects.active_id(OuterRef("workload_class"), OuterRef("region"))
    class_routes = ClassRoute.objects.select_related(*related).annotate(
        active_id=ExpressionWrapper(active_id, IntegerField()),
        owner_is_shut_out=Exists(sso_users.get_users_without_role().filter(pk=OuterRef("workload_class__owner"))),
        owner_has_expired=Exists(User.objects.filter(accounts.EXPIRED, pk=OuterRef("workload_class__owner"))),
    )
    releases = Release.objects.in_bulk()
    approved = defaultdict(set)
    in_force = profile_approvals.in_force().values_list("workload_class", "profile__name", "region", "release")
    for class_id, profile, region_id, release_id in in_force:
        approved[class_id].add((profile, region_id, release_id))
    found: dict[int, CheckedClass] = {}
    for it in class_routes.order_by("workload_class__name", "position"):
        row = it.workload_class
        if row.pk not in found:
            found[row.pk] = CheckedClass(
                row, [], {}, approved[row.pk], _parse_representative(row), it.owner_is_shut_out, it.owner_has_expired
            )
        found[row.pk].routes.append(it)
        if it.active_id:
            found[row.pk].active_releases[it.region_id] = releases[it.active_id]
    default = next(it.row for it in found.values() if it.row.name == job_parsing.DEFAULT_CLASS)
    recent = Job.objects.filter(workload_class=default, trial_host=None, created_at__gt=Now() - IN_USE_WITHIN)
    is_in_use = bool(recent.order_by("-created_at").values("pk")[IN_USE_JOBS - 1 : IN_USE_JOBS])
    # It cannot be deleted, and would keep a system that never uses it from being ready.
    if len(found) > 1 and default.representative == BUNDLED_JOB and not is_in_use:
        del found[default.pk]
        return list(found.values()), default
    return list(found.values()), None
