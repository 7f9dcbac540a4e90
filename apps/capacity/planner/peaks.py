"""Schedule and delete peaks, and update the time from which hosts keep groups warm for them."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import cache
from typing import Annotated, Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from pydantic import AwareDatetime, Field

from apps.capacity.planner import arithmetic, peak_forecast, supply
from apps.capacity.planner.peak_forecast import PeakOutlook
from apps.capacity.planner.plans import Rate, Seconds
from apps.core.db import advisory_locks, clock
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Conflict, Invalid, NotFound
from apps.core.events import event_log
from apps.fleet.models import Peak
from apps.jobspec.base import Model, Name
from apps.policies import audit, permissions
from apps.policies.models import Region, WorkloadClass

RETENTION = timedelta(days=7)
"""How long a peak is kept after it ends."""
MAX_LENGTH = timedelta(days=31)
MAX_TIME_AHEAD = timedelta(days=731)
MAX_PER_CLASS = 100

Timestamp = Annotated[AwareDatetime, Field(strict=False)]


class PeakRequest(Model):
    workload_class: Name = Field(alias="class")
    region: Name | None = None
    """By default, the class's first."""
    rate: Rate
    """All of the class's jobs a second, and not those above the usual."""
    starts_at: Timestamp
    ends_at: Timestamp
    provisioning_s: Seconds = 0
    """The time to get a machine, which adds to the measured stages of readiness."""


def can_schedule(user: User, workload_class: WorkloadClass) -> bool:
    return permissions.can_manage(user, workload_class) or permissions.can_operate(user)


def can_schedule_any(user: User) -> bool:
    return permissions.can_operate(user) or user.owned_classes.exists()


def require_can_schedule(user: User, workload_class: WorkloadClass) -> None:
    message = f"Only its owner, an operator or an admin can schedule or delete a peak of the class {workload_class}."
    permissions.require(can_schedule(user, workload_class), message)


def get_upcoming() -> QuerySet[Peak]:
    """Return the peaks that have not ended."""
    return Peak.objects.filter(ends_at__gt=Now())


def _build_event_data(peak: Peak) -> dict[str, Any]:
    times = {"starts_at": peak.starts_at.isoformat(), "ends_at": peak.ends_at.isoformat()}
    return {"class": peak.workload_class.name, "region": peak.region.name, "rate": peak.rate, **times}


def _check_times(request: PeakRequest, now: datetime) -> None:
    if not now - MAX_LENGTH <= request.starts_at <= now + MAX_TIME_AHEAD:
        raise Invalid(f"Must be from {MAX_LENGTH.days} days ago to {MAX_TIME_AHEAD.days} days ahead.", "starts_at")
    if not request.starts_at < request.ends_at <= request.starts_at + MAX_LENGTH:
        raise Invalid(f"Must be after the start, by {MAX_LENGTH.days} days at most.", "ends_at")
    if request.ends_at <= now:
        raise Invalid("Must be in the future.", "ends_at")


def _compute_lead_time(stages_s: dict[str, float], provisioning_s: float) -> timedelta:
    return timedelta(seconds=arithmetic.compute_lead_time_s(stages_s) + provisioning_s)


@transaction.atomic
def schedule(actor: User, request: PeakRequest, reason: str = "") -> Peak:
    # The lock stops the class from being deleted meanwhile, and concurrent requests from exceeding MAX_PER_CLASS.
    advisory_locks.acquire("policy")
    workload_class = get_by_name(WorkloadClass.objects.all(), request.workload_class, "class")
    require_can_schedule(actor, workload_class)
    region = supply.get_class_region(workload_class, request.region)
    _check_times(request, clock.now())
    if get_upcoming().filter(workload_class=workload_class).count() >= MAX_PER_CLASS:
        raise Conflict(f"The class {workload_class} has its limit of {MAX_PER_CLASS} coming peaks.", "class")
    lead_time = _compute_lead_time(supply.get_readiness_stages_s(region.pk), request.provisioning_s)
    values = request.model_dump(include={"rate", "provisioning_s", "starts_at", "ends_at"})
    peak = Peak.objects.create(
        workload_class=workload_class, region=region, warm_from=request.starts_at - lead_time, **values
    )
    audit.log("peak.scheduled", peak.pk, actor, reason, **_build_event_data(peak), provisioning_s=peak.provisioning_s)
    return peak


@transaction.atomic
def delete(actor: User, peak: Peak, reason: str = "") -> None:
    require_can_schedule(actor, peak.workload_class)
    if not Peak.objects.filter(pk=peak.pk).delete()[0]:
        raise NotFound(f"{peak} has been deleted already.")
    audit.log("peak.deleted", peak.pk, actor, reason, **_build_event_data(peak))


@transaction.atomic
def refresh_peaks() -> None:
    """Delete old peaks, and update `warm_from` from the measured lead time. This is a periodic task."""
    unclaimed = Peak.objects.select_for_update(of=["self"], skip_locked=True)  # every host runs it
    for peak in unclaimed.filter(ends_at__lt=Now() - RETENTION).select_related("workload_class", "region"):
        event_log.record("peak.removed", peak.pk, **_build_event_data(peak))
        peak.delete()
    readiness_s = cache(supply.get_readiness_stages_s)
    # Skip peaks that are already warm: a faster host that joined for one would otherwise close its groups.
    for peak in unclaimed.filter(warm_from__gt=Now()):
        lead = _compute_lead_time(readiness_s(peak.region_id), peak.provisioning_s)
        if peak.starts_at - lead != peak.warm_from:
            Peak.objects.filter(pk=peak.pk).update(warm_from=peak.starts_at - lead)
            event_log.record("peak.lead_time_changed", peak.pk, lead_time_s=lead.total_seconds())


def forecast_peaks(peaks: Iterable[Peak]) -> dict[int, PeakOutlook]:
    """Return the outlook of each peak that has not ended, by id."""
    wanted = {peak.pk for peak in peaks}
    forecasts: dict[int, PeakOutlook] = {}
    for region in Region.objects.filter(pk__in=get_upcoming().filter(pk__in=wanted).values("region")):
        fleet, scheduled = supply.load_supply(region), list(get_upcoming().filter(region=region))
        for peak in scheduled:
            if peak.pk in wanted:
                forecasts[peak.pk] = peak_forecast.forecast_peak(fleet, peak, scheduled)
    return forecasts
