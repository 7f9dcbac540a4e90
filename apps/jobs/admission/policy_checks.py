"""Resolving a job's region, route, profile and identity, and checking it against its class's policy."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, TypeVar

from django.db.models import Model
from django.utils import timezone

from apps.core.db import name_lookup, raw_sql
from apps.core.db.read_cache import ReadCache
from apps.core.errors import DestinationDenied, Forbidden, Invalid, NoEligibleHost, ProfileNotApproved
from apps.egress import route_rules
from apps.fleet import eligibility, hosts
from apps.fleet.hosts import EligibleHost
from apps.identities import secrets
from apps.identities.models import Identity
from apps.jobs import sql
from apps.jobs.admission.parsing import JobRequest
from apps.jobspec.image_formats import check_screenshot_sizes
from apps.jobspec.steps import Tap
from apps.jobspec.work import Work
from apps.policies import profile_approvals
from apps.policies.models import Profile, Region, Route, WorkloadClass

M = TypeVar("M", bound=Model)

_PROFILE_HEADERS = re.compile("user-agent|accept-language|sec-ch-ua.*", re.IGNORECASE)
_MAX_SCHEDULE_AHEAD = timedelta(days=366)


class RegionRoute(NamedTuple):
    region: Region
    route: Route
    approved_profile_ids: list[int]
    """The profiles that are approved in that region on the active release."""


def load_policy(class_name: str) -> tuple[WorkloadClass, list[RegionRoute]]:
    records = raw_sql.fetch_all(sql.CLASS_POLICY, [class_name]) if name_lookup.is_storable(class_name) else []
    if not records:
        raise name_lookup.build_unknown_name_error(WorkloadClass.objects.all(), class_name, "class")
    rows = [iter(record) for record in records]
    routes = [RegionRoute(sql.REGION.read(row), sql.ROUTE.read(row), next(row)) for row in rows]
    workload_class = sql.CLASS_FOR_ADMISSION.read(rows[0])
    workload_class.isolation = sql.ISOLATION.read(rows[0])
    workload_class.profile = sql.PROFILE_FOR_ADMISSION.read(rows[0])
    return workload_class, [region_route for region_route in routes if region_route.route.pk]


class ResolvedRequest(NamedTuple):
    region_route: RegionRoute
    profile: Profile
    identity: Identity | None
    hosts: list[EligibleHost]


def resolve(
    request: JobRequest, workload_class: WorkloadClass, routes: Sequence[RegionRoute], read: ReadCache
) -> ResolvedRequest:
    """Resolve a request against its class's policy. Anything missing raises a Refusal and is never substituted."""
    if request.timeout_s and request.timeout_s > workload_class.max_timeout_s:
        raise Invalid(f"The limit for a job of this class is {workload_class.max_timeout_s:g} s.", "timeout_s")
    if request.not_before and request.not_before > timezone.now() + _MAX_SCHEDULE_AHEAD:
        raise Invalid(f"The limit is {_MAX_SCHEDULE_AHEAD.days} days from now.", "not_before")
    if mismatch := workload_class.get_function_mismatch(has_params=request.params is not None):
        raise Invalid(mismatch, "params")
    region_route = _select_route(request, workload_class, routes)
    region, profile = region_route.region, workload_class.profile
    if request.profile not in (None, profile.name):
        profile = read(_get_by_name, Profile, str(request.profile), "profile")
    identity = _resolve_identity(request, workload_class, read)
    check_screenshot_sizes(request, profile.width, profile.height, profile.scale)
    require_touch(request, profile)

    for header in filter(_PROFILE_HEADERS.fullmatch, request.headers):
        message = "This header is the profile's to set. Name a profile that has it and is approved for the class."
        raise ProfileNotApproved(message, "headers", header)
    rules = region_route.route.rules()
    origins = [(("origins", index), origin) for index, origin in enumerate(request.origins)]
    for place, url in (*request.urls, *origins):
        if reason := route_rules.get_denial_reason(rules, url):
            raise DestinationDenied(reason, *place)
    if not (eligible := read(hosts.get_eligible, region, workload_class)):
        raise NoEligibleHost(eligibility.format_no_host_message(workload_class, region.name))
    if profile.pk not in region_route.approved_profile_ids:
        raise ProfileNotApproved(profile_approvals.format_not_approved(profile, workload_class, region), "profile")
    return ResolvedRequest(region_route, profile, identity, eligible)


def require_touch(work: Work, profile: Profile) -> None:
    """Refuse a `tap` step on a profile without a touch screen."""
    for index, step in enumerate(work.steps):
        if isinstance(step, Tap) and not profile.touch:
            message = f"`tap` needs a touch screen. Set `touch: true` on the profile {profile}, or use another profile."
            raise Invalid(message, "steps", index)


def _select_route(request: JobRequest, workload_class: WorkloadClass, routes: Sequence[RegionRoute]) -> RegionRoute:
    for region_route in routes:
        if request.region in (None, region_route.region.name):
            return region_route
    regions = ", ".join(region_route.region.name for region_route in routes)
    raise Invalid(f"The class {workload_class} has no route in that region. It runs in: {regions}.", "region")


def _resolve_identity(request: JobRequest, workload_class: WorkloadClass, read: ReadCache) -> Identity | None:
    if request.identity is None:
        if request.secret_names:
            raise Invalid("The job uses a secret, so it needs the identity that has it.", "identity")
        return None
    identity = read(_get_by_name, Identity, request.identity, "identity")
    if identity.workload_class_id != workload_class.pk:
        raise Forbidden(f"The identity {identity} does not belong to the class {workload_class}.", "identity")
    if request.secret_names:
        secrets.check_usable(identity, request)
    return identity


def _get_by_name(model: type[M], name: str, field: str) -> M:
    return name_lookup.get_by_name(model._default_manager.all(), name, field)
