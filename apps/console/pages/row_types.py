"""Types for model instances that carry extra attributes, set by an admin's `get_rows` or `prepare_rows`."""

from datetime import timedelta
from typing import TYPE_CHECKING, TypedDict

from apps.capacity.planner.peak_forecast import PeakOutlook
from apps.core.models import Token
from apps.fleet.models import Group, Limit, Peak
from apps.identities.models import Identity, StoredSession
from apps.incidents.models import Incident
from apps.jobs.models import Job
from apps.jobs.queue.wait_reasons import WaitingFor
from apps.jobs.route_stats import RouteStats
from apps.policies.models import Profile, ProfileApproval, Route, WorkloadClass

if TYPE_CHECKING:
    from django_stubs_ext import WithAnnotations as WithAnnotations
else:
    from typing import Annotated as WithAnnotations


class _Class(TypedDict):
    restraint_levels: list[str]


class _Group(TypedDict):
    running: int


class _Identity(TypedDict):
    is_held: bool
    stored_sessions: list[StoredSession]


class _Incident(TypedDict):
    restraint_level: str | None


class _Job(TypedDict):
    wait_reason: WaitingFor | None


class _Limit(TypedDict):
    causes: list[str] | None
    is_left: bool


class _Peak(TypedDict):
    forecast: PeakOutlook | None


class _Profile(TypedDict):
    in_force: list[ProfileApproval]


class _Route(TypedDict):
    max_window: timedelta | None
    """How far back the attempts that a page may read go. None if it may read them all."""
    last_hour: RouteStats


class _Token(TypedDict):
    has_expired: bool


ClassRow = WithAnnotations[WorkloadClass, _Class]
GroupRow = WithAnnotations[Group, _Group]
IdentityRow = WithAnnotations[Identity, _Identity]
IncidentRow = WithAnnotations[Incident, _Incident]
JobRow = WithAnnotations[Job, _Job]
LimitRow = WithAnnotations[Limit, _Limit]
PeakRow = WithAnnotations[Peak, _Peak]
ProfileRow = WithAnnotations[Profile, _Profile]
RouteRow = WithAnnotations[Route, _Route]
TokenRow = WithAnnotations[Token, _Token]
