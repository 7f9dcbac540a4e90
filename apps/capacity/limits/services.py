"""Request, approve, reject and lower limits. No other module writes a limit's values."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now

from apps.capacity import conditions
from apps.capacity.limits import evidence_checks
from apps.capacity.models import LimitRequest, Measurement
from apps.core import approval_requests
from apps.core.approval_requests import RequestState
from apps.core.auth import accounts
from apps.core.db import advisory_locks
from apps.core.errors import Conflict, Invalid
from apps.core.events import event_log
from apps.core.rendering.formats import join_truncated
from apps.fleet import hosts, limits_in_force
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Limit, LimitBasis, MarginAction
from apps.policies import audit, permissions
from apps.policies.models import Release, WorkloadClass

OVERTAKEN_MESSAGE = "The limit in force has been lowered since this was asked for. To raise it, ask again."
_NOT_AN_APPROVER = "Only an approver, an admin or the owner of the class {} decides on its limits."


@dataclass(frozen=True)
class LimitSettings:
    per_host: int
    per_group: int
    emergency_memory: float
    on_margin_lost: str

    @classmethod
    def from_row(cls, row: Limit | LimitRequest | EffectiveLimit) -> "LimitSettings":
        return cls(row.per_host, row.per_group, row.emergency_memory, row.on_margin_lost)

    def is_lower_than(self, other: "LimitSettings") -> bool:
        """Return true if these settings are stricter in some respect and looser in none."""
        jobs = self.per_host <= other.per_host and self.per_group <= other.per_group
        guard = self.emergency_memory >= other.emergency_memory and self.on_margin_lost == other.on_margin_lost
        return jobs and guard and self != other


def get_limits_in_force() -> QuerySet[Limit]:
    return Limit.objects.filter(ended_at=None)


def _get_scope(evidence: conditions.TrialEvidence) -> dict[str, Any]:
    return {name: getattr(evidence, name) for name in ("workload_class", "region", "release", "shape")}


def get_limit_to_replace(evidence: conditions.TrialEvidence) -> Limit | None:
    """Return the approved limit for the evidence's class, region, release and shape, which a request would replace."""
    return get_limits_in_force().filter(**_get_scope(evidence)).first()


def get_settings_in_force(measurement: Measurement) -> dict[str, Any]:
    """Return the settings now in force for the measurement's class and host, which may be provisional."""
    if limit := get_limit_to_replace(measurement):
        return asdict(LimitSettings.from_row(limit)) | {"ceiling": limit.ceiling, "basis": limit.basis}
    host = measurement.host
    in_force = limits_in_force.load(host.region_id)
    host_limit = in_force.get_configured_limit(host, measurement.workload_class_id, measurement.release_id)
    emergency_memory = max(host_limit.emergency_memory, host.emergency_memory)
    settings = replace(LimitSettings.from_row(host_limit), emergency_memory=emergency_memory)
    return asdict(settings) | {"ceiling": host_limit.ceiling, "basis": LimitBasis.PROVISIONAL}


def build_settings(measurement: Measurement, **overrides: Any) -> LimitSettings:
    """Return the settings for a request. Those not given come from the recommendation or the current limit."""
    recommended, current = evidence_checks.require_recommendation(measurement), get_limit_to_replace(measurement)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    defaults = {
        "per_host": recommended.per_host,
        "per_group": min(recommended.per_group, overrides.get("per_host", recommended.per_host)),
        "emergency_memory": max(measurement.evidence.emergency_memory, current.emergency_memory if current else 0),
        "on_margin_lost": current.on_margin_lost if current else MarginAction.REDUCE.value,
    }
    return LimitSettings(**defaults | overrides)


def _validate_settings(settings: LimitSettings, measurement: Measurement) -> None:
    for name in ("per_host", "per_group"):
        if getattr(settings, name) < 1:
            raise Invalid("Must be at least 1. To run nothing, pause the class.", name)
    if settings.per_group > settings.per_host:
        raise Invalid("Must be at most `per_host`.", "per_group")
    if settings.on_margin_lost not in MarginAction.values:
        raise Invalid(f"Must be one of: {', '.join(MarginAction.values)}.", "on_margin_lost")
    minimum = measurement.evidence.emergency_memory
    maximum = evidence_checks.require_recommendation(measurement).memory_margin
    if not settings.emergency_memory >= minimum:
        raise Invalid(f"Must be at least the host's own threshold, which is {minimum:g}.", "emergency_memory")
    if settings.emergency_memory >= maximum:
        message = f"Must be below {maximum:g}, the share of memory that was available at the measured limit."
        raise Invalid(message, "emergency_memory")


def can_request(user: User, workload_class: WorkloadClass) -> bool:
    """Return true if the user may request or lower a limit of the class."""
    return permissions.can_run_trials(user, workload_class) or permissions.can_approve(user, workload_class)


def require_can_request(actor: User, workload_class: WorkloadClass) -> None:
    message = f"Only its owner, an approver, an operator or an admin can change a limit of the class {workload_class}."
    permissions.require(can_request(actor, workload_class), message)


def require_can_decide(actor: User, workload_class: WorkloadClass) -> None:
    permissions.require(permissions.can_approve(actor, workload_class), _NOT_AN_APPROVER.format(workload_class))


def _build_event_data(request: LimitRequest) -> dict[str, Any]:
    measurement, settings = request.measurement, LimitSettings.from_row(request)
    return {"class": measurement.workload_class.name, "measurement": measurement.pk, **asdict(settings)}


@transaction.atomic
def request_limit(actor: User, measurement: Measurement, settings: LimitSettings, reason: str = "") -> LimitRequest:
    """Create a request. Lowering an approved limit applies at once, but moving it to new evidence needs approval."""
    require_can_request(actor, measurement.workload_class)
    advisory_locks.acquire("policy")
    _validate_settings(settings, measurement)
    current = get_limit_to_replace(measurement)
    limit_to_lower = current if current and settings.is_lower_than(LimitSettings.from_row(current)) else None
    refusal = evidence_checks.find_refusal(measurement, settings.per_host, settings.per_group)
    if not limit_to_lower:
        if refusal:
            raise refusal
        for pending in measurement.requests.filter(state=RequestState.PENDING, **asdict(settings)):
            if not is_overtaken(pending):
                raise Conflict(f"{pending} asks for the same, and is waiting for approval.")
    request = LimitRequest.objects.create(
        measurement=measurement,
        requested_by=actor,
        reason=approval_requests.clean_comment(reason, "reason"),
        replaces=get_settings_in_force(measurement),
        **asdict(settings),
    )
    event_log.record("limit_request.pending", request.pk, actor=actor, **_build_event_data(request))
    if limit_to_lower:
        if refusal or not LimitRequest.objects.filter(limit=limit_to_lower, measurement__lt=measurement.pk).exists():
            _decide(request, RequestState.APPLIED, actor, "")
        _apply_lowering(actor, limit_to_lower, asdict(settings), "")
    request.refresh_from_db()
    return request


def is_overtaken(request: LimitRequest) -> bool:
    """Return true if approving the request would undo a lowering that happened after it was made."""
    measurement = request.measurement
    ceiling = evidence_checks.require_recommendation(measurement).ceiling
    requested = asdict(LimitSettings.from_row(request)) | {"ceiling": ceiling}
    limits = map(_get_permissiveness, (get_settings_in_force(measurement), request.replaces, requested))
    return any(now < min(before, wanted) for now, before, wanted in zip(*limits, strict=True))


def _get_permissiveness(values: dict[str, Any]) -> tuple[float, ...]:
    """Return a limit's values, each in a form in which a higher number allows more."""
    return values["per_host"], values["per_group"], values["ceiling"] or math.inf, 1 - values["emergency_memory"]


def _decide(request: LimitRequest, to: RequestState, actor: User, comment: str, **fields: Any) -> None:
    approvers = permissions.get_approvers(request.measurement.workload_class)
    data = _build_event_data(request)
    approval_requests.decide("limit_request", request, to, actor, approvers, comment, fields, **data)


def find_approval_obstacle(user: User, request: LimitRequest) -> str | None:
    """Return why the user may not approve the request, apart from its evidence, or None if they may."""
    workload_class = request.measurement.workload_class
    if not permissions.can_approve(user, workload_class):
        return _NOT_AN_APPROVER.format(workload_class)
    approvers = permissions.get_approvers(workload_class)
    return approval_requests.get_self_approval_error(user, request.requested_by, approvers)


def get_own_approval_warning(user: User, request: LimitRequest) -> str:
    """Return a warning if the user is the only approver of their own request because the others' access expired."""
    if user != request.requested_by:
        return ""
    expired = permissions.get_expired_approvers(request.measurement.workload_class)
    names = join_truncated([approver.username for approver in expired])
    return names and f"No second person could approve this, because the single sign-on access of {names} had expired."


@transaction.atomic
def approve(actor: User, request: LimitRequest, comment: str = "") -> None:
    accounts.require_person(actor, "approve a limit")
    # The lock stops a policy change from making the evidence stale between the check and the commit.
    advisory_locks.acquire("policy")
    request.refresh_from_db()
    obstacle = find_approval_obstacle(actor, request)
    permissions.require(obstacle is None, obstacle or "")
    approval_requests.require_pending(request)
    measurement, settings = Measurement.objects.get(pk=request.measurement_id), LimitSettings.from_row(request)
    if refusal := evidence_checks.find_refusal(measurement, settings.per_host, settings.per_group):
        raise refusal
    if is_overtaken(request):
        raise Conflict(OVERTAKEN_MESSAGE)
    recommended = evidence_checks.require_recommendation(measurement)
    ended = _end_replaced_limits(measurement)
    limit = Limit.objects.create(
        **_get_scope(measurement),
        **asdict(settings),
        basis=LimitBasis.APPROVED,
        carried=recommended.carried,
        ceiling=recommended.ceiling,
    )
    warning = get_own_approval_warning(actor, request)
    _decide(request, RequestState.APPROVED, actor, f"{warning} {comment}", limit=limit)
    if warning:
        data = _build_event_data(request)
        event_log.record("limit_request.approved_alone", request.pk, actor=actor, summary=warning, **data)
    scope = {"region": measurement.region.name, "release": measurement.release.name, "shape": measurement.shape}
    values = asdict(settings) | {"ceiling": limit.ceiling, "ended_limits": ended}
    audit.log("class.limit_approved", measurement.workload_class.name, actor, request=request.pk, **scope, **values)


def _end_replaced_limits(measurement: Measurement) -> list[int]:
    """End the limits that an approval replaces, and return their ids."""
    in_use = {host.shape for host in conditions.get_hosts_in_use(measurement.workload_class, measurement.region)}
    scope = _get_scope(measurement)
    # Nothing else ends a lowered provisional limit, or a ceiling that was measured on a shape that is gone.
    replaced = Q(shape__in=[scope.pop("shape"), ""]) | (Q(ceiling__isnull=False) & ~Q(shape__in=in_use))
    ended = list(get_limits_in_force().filter(replaced, **scope).values_list("pk", flat=True))
    Limit.objects.filter(pk__in=ended).update(ended_at=Now())
    return ended


@transaction.atomic
def reject(actor: User, request: LimitRequest, comment: str) -> None:
    accounts.require_person(actor, "decide on a limit")
    require_can_decide(actor, request.measurement.workload_class)
    _decide(request, RequestState.REJECTED, actor, comment)


@transaction.atomic
def withdraw(actor: User, request: LimitRequest) -> None:
    permissions.require(actor == request.requested_by, "Only the requester can withdraw a request.")
    _decide(request, RequestState.WITHDRAWN, actor, "")


@transaction.atomic
def lower_limits(
    actor: User,
    workload_class: WorkloadClass,
    *,
    per_host: int | None = None,
    per_group: int | None = None,
    ceiling: int | None = None,
    reason: str = "",
) -> list[Limit]:
    """Cap every limit of the class immediately, and return those that changed. Only an approval raises one again."""
    require_can_request(actor, workload_class)
    requested = {"per_host": per_host, "per_group": per_group, "ceiling": ceiling}
    if not (caps := {name: value for name, value in requested.items() if value is not None}):
        raise Invalid("Give `per_host`, `per_group` or `ceiling`.")
    for name, value in caps.items():
        if not 1 <= value <= 1_000_000:
            raise Invalid("Must be from 1 to 1000000. To run nothing, pause the class.", name)
    advisory_locks.acquire("policy")
    lowered = []
    stored = get_limits_in_force().filter(workload_class=workload_class)
    for limit in [*stored, *_build_provisional_limits(workload_class)]:
        values = {name: min(value, getattr(limit, name) or value) for name, value in caps.items()}
        values["per_group"] = min(values.get("per_group", limit.per_group), values.get("per_host", limit.per_host))
        if _apply_lowering(actor, limit, values, reason):
            lowered.append(limit)
    if not lowered:
        raise Conflict(f"No limit of the class {workload_class} is above that. Raising one takes a measurement.")
    return lowered


def _build_provisional_limits(workload_class: WorkloadClass) -> list[Limit]:
    """Return an unsaved provisional limit for each region where the class's active release has no limit."""
    scopes, allowed = [], []
    for region in (class_route.region for class_route in workload_class.class_routes.all()):
        release = Release.objects.active_for(workload_class, region)
        scope = {"workload_class": workload_class, "region": region, "release": release}
        eligible = hosts.get_eligible(region, workload_class)
        if eligible and not get_limits_in_force().filter(**scope).exists():
            in_force = limits_in_force.load(region.pk)
            scopes.append(scope)
            allowed += [in_force.get_configured_limit(host, workload_class.pk) for host in eligible]
    # Each row also caps the other regions, so all start from the limit of the largest host.
    if not (largest := max(allowed, key=lambda host_limit: host_limit.per_host, default=None)):
        return []
    values = asdict(LimitSettings.from_row(largest)) | {"ceiling": largest.ceiling, "basis": LimitBasis.PROVISIONAL}
    return [Limit(**scope, **values) for scope in scopes]


def _apply_lowering(actor: User, limit: Limit, values: dict[str, Any], reason: str) -> bool:
    changes = {name: {"from": was, "to": to} for name, to in values.items() if (was := getattr(limit, name)) != to}
    if changes:
        for name, value in values.items():
            setattr(limit, name, value)
        limit.save(update_fields=list(changes) if limit.pk else None)
        audit.log("class.limit_lowered", limit.workload_class.name, actor, reason, limit=limit.pk, changes=changes)
    return bool(changes)
