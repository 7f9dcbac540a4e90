"""Asking for a limit, deciding on it, and lowering one. Nothing else writes a limit's figures."""

import math
from dataclasses import asdict, dataclass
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
from apps.fleet.models import Limit, LimitBasis, MarginAction
from apps.policies import audit, permissions
from apps.policies.models import Release, WorkloadClass

_EVENT_PREFIX = "limit_request"


@dataclass(frozen=True)
class LimitSettings:
    per_host: int
    per_group: int
    emergency_memory: float
    on_margin_lost: str

    @classmethod
    def of(cls, row: Limit | LimitRequest) -> "LimitSettings":
        return cls(row.per_host, row.per_group, row.emergency_memory, row.on_margin_lost)

    def is_lower_than(self, other: "LimitSettings") -> bool:
        """In some respect, and higher in none."""
        jobs = self.per_host <= other.per_host and self.per_group <= other.per_group
        guard = self.emergency_memory >= other.emergency_memory and self.on_margin_lost == other.on_margin_lost
        return jobs and guard and self != other


def get_limits_in_force() -> QuerySet[Limit]:
    return Limit.objects.filter(ended_at=None)


def _get_scope(measurement: Measurement) -> dict[str, Any]:
    return {name: getattr(measurement, name) for name in ("workload_class", "region", "release", "shape")}


def get_limit_to_replace(measurement: Measurement) -> Limit | None:
    """The approved limit that a request on this evidence would replace."""
    return get_limits_in_force().filter(**_get_scope(measurement)).first()


def get_settings_in_force(measurement: Measurement) -> dict[str, Any]:
    """The figures that apply now where it was measured, provisional ones too."""
    if limit := get_limit_to_replace(measurement):
        return asdict(LimitSettings.of(limit)) | {"ceiling": limit.ceiling, "basis": limit.basis}
    host = measurement.host
    own = limits_in_force.load(host.region_id).get_configured_limit(
        host, measurement.workload_class_id, measurement.release_id
    )
    terms = LimitSettings(
        own.per_host, own.per_group, max(own.emergency_memory, host.emergency_memory), own.on_margin_lost
    )
    return asdict(terms) | {"ceiling": own.ceiling, "basis": LimitBasis.PROVISIONAL}


def build_settings(measurement: Measurement, **given: Any) -> LimitSettings:
    """What is not given is as recommended, or else as it is now."""
    recommended, now = evidence_checks.require_recommendation(measurement), get_limit_to_replace(measurement)
    given = {name: value for name, value in given.items() if value is not None}
    defaults = {
        "per_host": recommended.per_host,
        "per_group": min(recommended.per_group, given.get("per_host", recommended.per_host)),
        "emergency_memory": max(measurement.evidence.emergency_memory, now.emergency_memory if now else 0),
        "on_margin_lost": now.on_margin_lost if now else MarginAction.REDUCE.value,
    }
    return LimitSettings(**defaults | given)


def _validate_settings(terms: LimitSettings, measurement: Measurement) -> None:
    for name in ("per_host", "per_group"):
        if getattr(terms, name) < 1:
            raise Invalid("Must be at least 1. To run nothing, pause the class.", name)
    if terms.per_group > terms.per_host:
        raise Invalid("Must be at most `per_host`.", "per_group")
    if terms.on_margin_lost not in MarginAction.values:
        raise Invalid(f"Must be one of: {', '.join(MarginAction.values)}.", "on_margin_lost")
    least, most = (
        measurement.evidence.emergency_memory,
        evidence_checks.require_recommendation(measurement).memory_margin,
    )
    if not terms.emergency_memory >= least:
        raise Invalid(f"Must be at least the host's own threshold, which is {least:g}.", "emergency_memory")
    if terms.emergency_memory >= most:
        message = f"Must be below {most:g}, the share of memory that was available at the measured limit."
        raise Invalid(message, "emergency_memory")


def can_request(user: User, workload_class: WorkloadClass) -> bool:
    """Or lower."""
    return permissions.can_run_trials(user, workload_class) or permissions.can_approve(user, workload_class)


def require_can_request(actor: User, workload_class: WorkloadClass) -> None:
    message = f"Only its owner, an approver, an operator or an admin can change a limit of the class {workload_class}."
    permissions.require(can_request(actor, workload_class), message)


def require_can_decide(actor: User, workload_class: WorkloadClass) -> None:
    message = f"Only an approver, an admin or the owner of the class {workload_class} decides on its limits."
    permissions.require(permissions.can_approve(actor, workload_class), message)


def _build_event_data(request: LimitRequest) -> dict[str, Any]:
    measurement = request.measurement
    return {
        "class": measurement.workload_class.name,
        "measurement": measurement.pk,
        **asdict(LimitSettings.of(request)),
    }


@transaction.atomic
def request_limit(actor: User, measurement: Measurement, terms: LimitSettings, reason: str = "") -> LimitRequest:
    """Terms that only lower an approved limit take effect at once. Putting it on new evidence still needs approval."""
    require_can_request(actor, measurement.workload_class)
    advisory_locks.acquire("policy")
    _validate_settings(terms, measurement)
    now = get_limit_to_replace(measurement)
    lowers = now if now and terms.is_lower_than(LimitSettings.of(now)) else None
    refusal = evidence_checks.find_refusal(measurement, terms.per_host, terms.per_group)
    if not lowers:
        if refusal:
            raise refusal
        for pending in measurement.requests.filter(state=RequestState.PENDING, **asdict(terms)):
            if not is_overtaken(pending):
                raise Conflict(f"{pending} asks for the same, and is waiting for approval.")
    request = LimitRequest.objects.create(
        measurement=measurement,
        requested_by=actor,
        reason=approval_requests.clean_comment(reason, "reason"),
        replaces=get_settings_in_force(measurement),
        **asdict(terms),
    )
    event_log.record(f"{_EVENT_PREFIX}.pending", request.pk, actor=actor, **_build_event_data(request))
    if lowers:
        if refusal or not LimitRequest.objects.filter(limit=lowers, measurement__lt=measurement.pk).exists():
            _decide(request, RequestState.APPLIED, actor, "")
        _apply_lowering(actor, lowers, asdict(terms), "")
    request.refresh_from_db()
    return request


def is_overtaken(request: LimitRequest) -> bool:
    """Whether approving it would undo a lowering that its requester could not have known of."""
    measurement = request.measurement
    asked = asdict(LimitSettings.of(request)) | {"ceiling": evidence_checks.require_recommendation(measurement).ceiling}
    wanted, then, now = map(_get_permissiveness, (asked, request.replaces, get_settings_in_force(measurement)))
    return any(left < min(before, after) for left, before, after in zip(now, then, wanted, strict=True))


def _get_permissiveness(figures: dict[str, Any]) -> tuple[float, ...]:
    return figures["per_host"], figures["per_group"], figures["ceiling"] or math.inf, 1 - figures["emergency_memory"]


def _decide(request: LimitRequest, to: RequestState, actor: User, comment: str, **fields: Any) -> None:
    approvers = permissions.get_approvers(request.measurement.workload_class)
    approval_requests.decide(
        _EVENT_PREFIX, request, to, actor, approvers, comment, fields, **_build_event_data(request)
    )


def find_approval_obstacle(user: User, request: LimitRequest) -> str | None:
    """Why this person may not approve it, whatever its evidence."""
    workload_class = request.measurement.workload_class
    if not permissions.can_approve(user, workload_class):
        return f"Only an approver, an admin or the owner of the class {workload_class} decides on its limits."
    return approval_requests.get_self_approval_error(
        user, request.requested_by, permissions.get_approvers(workload_class)
    )


def get_own_approval_warning(user: User, request: LimitRequest) -> str:
    """Return a warning if the user is the only approver of their own request because the others' access expired."""
    if user != request.requested_by:
        return ""
    names = join_truncated(
        [expired.username for expired in permissions.get_expired_approvers(request.measurement.workload_class)]
    )
    return names and f"No second person could approve this, because the single sign-on access of {names} had expired."


@transaction.atomic
def approve(actor: User, request: LimitRequest, comment: str = "") -> None:
    accounts.require_person(actor, "approve a limit")
    advisory_locks.acquire("policy")  # so that nothing makes the evidence stale between the look and the commit
    request.refresh_from_db()
    obstacle = find_approval_obstacle(actor, request)
    permissions.require(obstacle is None, obstacle or "")
    approval_requests.require_pending(request)
    measurement, terms = Measurement.objects.get(pk=request.measurement_id), LimitSettings.of(request)
    if refusal := evidence_checks.find_refusal(measurement, terms.per_host, terms.per_group):
        raise refusal
    if is_overtaken(request):
        raise Conflict("The limit in force has been lowered since this was asked for. To raise it, ask again.")
    recommended = evidence_checks.require_recommendation(measurement)
    ended = _end_replaced_limits(measurement)
    limit = Limit.objects.create(
        **_get_scope(measurement),
        **asdict(terms),
        basis=LimitBasis.APPROVED,
        carried=recommended.carried,
        ceiling=recommended.ceiling,
    )
    warning = get_own_approval_warning(actor, request)
    _decide(request, RequestState.APPROVED, actor, f"{warning} {comment}", limit=limit)
    if warning:
        event_log.record(
            f"{_EVENT_PREFIX}.approved_alone", request.pk, actor=actor, summary=warning, **_build_event_data(request)
        )
    place = {"region": measurement.region.name, "release": measurement.release.name, "shape": measurement.shape}
    figures = asdict(terms) | {"ceiling": limit.ceiling, "ended_limits": ended}
    audit.log("class.limit_approved", measurement.workload_class.name, actor, request=request.pk, **place, **figures)


def _end_replaced_limits(measurement: Measurement) -> list[int]:
    """Also a lowered provisional limit, and a ceiling found on a shape that is gone: nothing else would lift it."""
    in_use = {it.shape for it in conditions.get_hosts_in_use(measurement.workload_class, measurement.region)}
    place = _get_scope(measurement)
    replaced = Q(shape__in=[place.pop("shape"), ""]) | (Q(ceiling__isnull=False) & ~Q(shape__in=in_use))
    ended = list(get_limits_in_force().filter(replaced, **place).values_list("pk", flat=True))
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
    """Caps every limit of the class, at once. Gives those that fell. Only an approval raises one again."""
    require_can_request(actor, workload_class)
    given = {"per_host": per_host, "per_group": per_group, "ceiling": ceiling}
    if not (caps := {name: value for name, value in given.items() if value is not None}):
        raise Invalid("Give `per_host`, `per_group` or `ceiling`.")
    for name, value in caps.items():
        if not 1 <= value <= 1_000_000:
            raise Invalid("Must be from 1 to 1000000. To run nothing, pause the class.", name)
    advisory_locks.acquire("policy")
    fell = []
    for limit in [
        *get_limits_in_force().filter(workload_class=workload_class),
        *_build_provisional_limits(workload_class),
    ]:
        figures = {name: min(value, getattr(limit, name) or value) for name, value in caps.items()}
        figures["per_group"] = min(figures.get("per_group", limit.per_group), figures.get("per_host", limit.per_host))
        if _apply_lowering(actor, limit, figures, reason):
            fell.append(limit)
    if not fell:
        raise Conflict(f"No limit of the class {workload_class} is above that. Raising one takes a measurement.")
    return fell


def _build_provisional_limits(workload_class: WorkloadClass) -> list[Limit]:
    """Unsaved, for each region in which the class's active release has no limit to lower."""
    places, allowed = [], []
    for region in (it.region for it in workload_class.class_routes.all()):
        release = Release.objects.active_for(workload_class, region)
        place = {"workload_class": workload_class, "region": region, "release": release}
        if (eligible := hosts.get_eligible(region, workload_class)) and not get_limits_in_force().filter(
            **place
        ).exists():
            in_force = limits_in_force.load(region.pk)
            places.append(place)
            allowed += [in_force.get_configured_limit(it, workload_class.pk) for it in eligible]
    # Each row caps the other regions too, so none may begin at the figures of a small host.
    if not (now := max(allowed, key=lambda it: it.per_host, default=None)):
        return []
    terms = LimitSettings(now.per_host, now.per_group, now.emergency_memory, now.on_margin_lost)
    return [Limit(**place, **asdict(terms), ceiling=now.ceiling, basis=LimitBasis.PROVISIONAL) for place in places]


def _apply_lowering(actor: User, limit: Limit, figures: dict[str, Any], reason: str) -> bool:
    changes = {name: {"from": was, "to": to} for name, to in figures.items() if (was := getattr(limit, name)) != to}
    if changes:
        vars(limit).update(figures)
        limit.save(update_fields=list(changes) if limit.pk else None)
        audit.log("class.limit_lowered", limit.workload_class.name, actor, reason, limit=limit.pk, changes=changes)
    return bool(changes)
