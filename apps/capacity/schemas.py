"""The JSON documents of measurements, limit requests and limits, for both the API and `--json`."""

from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from pydantic import Field

from apps.capacity import conditions
from apps.capacity.evidence import Evidence, ReportModel
from apps.capacity.models import LimitRequest, Measurement, MeasurementState
from apps.core.approval_requests import RequestState
from apps.core.rendering.documents import RowName, serialize
from apps.fleet.models import Limit, LimitBasis, MarginAction


class Change(ReportModel):
    cause: str
    """One of a class's `remeasure_on`, `rollback`, `objectives`, `identities` or `age`."""
    message: str


class ClassScope(ReportModel):
    id: int
    class_: RowName = Field(serialization_alias="class")
    region: RowName
    release: RowName
    shape: str
    """The host shape."""


class Summary(ClassScope):
    state: MeasurementState
    progress: str
    """What it is doing, or why it recommends nothing."""
    recommended_limit: int | None
    """Jobs at once on one host. Only a conclusive measurement of one class has it."""
    quick: bool
    compare_warm: bool
    """It also measures what warm contexts would gain."""
    mix: dict[str, float]
    """Where classes are confirmed together, each one's share of the jobs."""
    host: RowName
    os_image: str
    network_class: str
    requested_by: RowName
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Report(Evidence, Summary):
    """A measurement with its evidence so far."""

    conditions: dict[str, str]
    """What the `representative` job, the `profile`, the `route` and the `isolation` were."""
    period_s: float | None
    """From its start to its end."""
    stale: list[Change]
    """What has changed since. Unless this is empty, it supports no new approval."""


class LimitTerms(ReportModel):
    per_host: int
    per_group: int
    emergency_memory: float
    """The margin is lost when less than this share of memory is available."""


class Replaced(LimitTerms):
    on_margin_lost: str
    """Empty for a provisional limit."""
    ceiling: int | None
    basis: LimitBasis


class LimitRequestReport(LimitTerms, ClassScope):
    on_margin_lost: MarginAction
    state: RequestState
    measurement: int
    replaces: Replaced
    """What was in force when it was asked for."""
    requested_by: RowName
    requested_at: datetime
    reason: str
    decided_by: RowName | None
    decided_at: datetime | None
    comment: str
    is_own_approval: bool
    """The requester was the only approver."""
    limit: int | None
    """The limit that its approval made."""


class LimitReport(Replaced, ClassScope):
    """A provisional one was lowered by a person. It has no shape, request, approver or measurement."""

    carried: int | None
    """Each job takes one part in this many of a host."""
    request: int | None
    approved_by: RowName | None
    is_own_approval: bool
    measurement: int | None
    stale: list[Change]
    """What has changed since its measurement, while it is in force."""
    created_at: datetime
    ended_at: datetime | None


_SCOPE_FIELDS = ("workload_class", "region", "release")


def get_measurements() -> QuerySet[Measurement]:
    return Measurement.objects.select_related(*_SCOPE_FIELDS, "host", "requested_by")


def get_limit_requests() -> QuerySet[LimitRequest]:
    related = ("requested_by", "decided_by", *(f"measurement__{field}" for field in _SCOPE_FIELDS))
    return LimitRequest.objects.select_related(*related).defer("measurement__document")


def get_limits() -> QuerySet[Limit]:
    return Limit.objects.select_related(*_SCOPE_FIELDS, "request__decided_by")


def serialize_summary(measurement: Measurement) -> dict[str, Any]:
    return serialize(Summary, measurement)


def serialize_measurement(measurement: Measurement) -> dict[str, Any]:
    began, ended = measurement.started_at, measurement.finished_at
    return serialize(
        Report,
        measurement,
        measurement.evidence,
        conditions={cause: condition["name"] for cause, condition in measurement.conditions.items()},
        period_s=round((ended - began).total_seconds(), 1) if began and ended else None,
        stale=conditions.find_changes(measurement),
    )


def serialize_request(request: LimitRequest) -> dict[str, Any]:
    ids = {"measurement": request.measurement_id, "limit": request.limit_id}
    return serialize(LimitRequestReport, request, request.measurement, **ids)


def serialize_limit(limit: Limit) -> dict[str, Any]:
    request: LimitRequest | None = getattr(limit, "request", None)
    is_stale = limit.basis == LimitBasis.STALE and limit.ended_at is None
    return serialize(
        LimitReport,
        limit,
        request=request.pk if request else None,
        approved_by=request.decided_by if request else None,
        is_own_approval=bool(request and request.is_own_approval),
        measurement=request.measurement_id if request else None,
        stale=conditions.find_changes(request.measurement) if request and is_stale else [],
    )
