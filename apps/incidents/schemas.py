"""The fleet's status, diagnoses, alerts and incidents as documents for the API and `--json`."""

from datetime import datetime
from typing import Any, Literal

from django.db.models import QuerySet
from pydantic import BaseModel, ConfigDict, Field

from apps.core.rendering.documents import RowName, build_document
from apps.core.states import Mode
from apps.fleet.models import HostState, Level, LimitBasis
from apps.incidents import services, status
from apps.incidents.diagnosis.bottlenecks import Bottleneck, WaitShare
from apps.incidents.metrics.aggregates import Aggregate
from apps.incidents.models import Alert, AlertKind, AlertState, Cause, Incident, IncidentState, Reading, Scope
from apps.incidents.response import selectors, timeline, transitions
from apps.incidents.response.recovery import RecoveryCheck
from apps.incidents.response.timeline import ComparableRun, TimelineEntry


class OnCallSchema(BaseModel):
    model_config = ConfigDict(
        defer_build=True,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
        use_enum_values=True,
        from_attributes=True,
    )

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Why(OnCallSchema):
    cause: Bottleneck | None
    """Of the largest share; null if nothing waits."""
    headline: str
    more_hosts_help: bool
    advice: str
    shares: list[WaitShare]


class AlertReport(OnCallSchema):
    id: int
    kind: AlertKind
    state: AlertState
    host: RowName | None
    group: int | None
    class_: RowName | None = Field(serialization_alias="class")
    where: str
    summary: str
    action: Literal["pause", "drain", "retire", "roll_back"]
    command: str
    incident: int | None
    raised_at: datetime
    cleared_at: datetime | None


class IncidentReport(OnCallSchema):
    id: int
    cause: Cause
    state: IncidentState
    title: str
    summary: str
    next: str
    """What a person should do."""
    host: RowName | None
    class_: RowName | None = Field(serialization_alias="class")
    classes: list[str]
    """Those whose work must show the recovery."""
    changed: list[str]
    """Those of them that need a new measurement first."""
    returns: int
    opened_at: datetime
    opened_by: RowName | None
    since: datetime
    closed_at: datetime | None
    authorised_by: RowName | None


class Story(IncidentReport):
    restraint: Level | None
    """How far it holds its host or class back now."""
    releases: list[str]
    images: list[str]
    groups: list[int]
    """Those that were open when it opened."""
    checks: list[RecoveryCheck]
    timeline: list[TimelineEntry]
    comparable_runs: list[ComparableRun]


class ClassStanding(OnCallSchema):
    name: str
    mode: Mode
    restraint: Level | None
    running: int
    limit: int
    """Jobs at once that the hosts would start now."""
    normal_limit: int
    basis: LimitBasis
    queued: int
    scheduled: int
    queue_age_s: float
    jobs_per_s: float
    p95_s: float | None
    failed: int
    refused: int
    why: Why


class HostStanding(OnCallSchema):
    name: str
    state: HostState
    mode: Mode
    restraint: Level | None
    note: str
    shortage: str
    is_available: bool
    running: int
    groups: int
    memory_share: float | None
    """Available. Null while the host is not heard from."""
    cpu_busy: float | None


class SubscriptionFailure(OnCallSchema):
    name: str
    reason: str
    """A code, such as `refused`, `retrying` or `destination_denied`."""
    summary: str
    advice: str
    since: datetime | None
    """Null if the fault is in the configuration, and no delivery has failed yet."""


class StatusReport(OnCallSchema):
    health: status.Health
    summary: str
    window_s: float
    """What rates, percentiles, `failed` and `refused` cover."""
    classes: list[ClassStanding]
    hosts: list[HostStanding]
    alerts: list[AlertReport]
    incidents: list[IncidentReport]
    failing_subscriptions: list[SubscriptionFailure]


class ReadingReport(OnCallSchema):
    scope: Scope
    subject: str
    is_summary: bool
    at: datetime
    span_s: float
    levels: dict[str, float]
    counts: dict[str, int]
    phases_s: dict[str, dict[str, float | None]]
    """p50, p95 and p99 of each."""


def get_alerts() -> QuerySet[Alert]:
    return Alert.objects.select_related("host", "workload_class")


def build_alert_report(row: Alert) -> AlertReport:
    return build_document(AlertReport, row, group=row.group_id, incident=row.incident_id)


def get_incidents() -> QuerySet[Incident]:
    related = ("host__region", "workload_class", "opened_by", "authorised_by")
    return Incident.objects.select_related(*related).prefetch_related("affected").defer("history")


def build_incident_report(row: Incident) -> IncidentReport:
    return build_document(IncidentReport, row, classes=row.class_names, next=transitions.describe_next_step(row))


def build_incident_detail(row: Incident) -> Story:
    return Story(
        **dict(build_incident_report(row)),
        **{name: row.figures[name] for name in ("releases", "images", "groups")},
        restraint=selectors.get_restraint(row),
        checks=services.get_recovery_checklist(row),
        timeline=timeline.build_timeline(row),
        comparable_runs=timeline.get_before_after_runs(row),
    )


def _build_host_report(row: status.HostStatus) -> HostStanding:
    unknown = {} if row.is_reporting else {"memory_share": None, "cpu_busy": None}
    return build_document(HostStanding, row, row.host, **unknown)


def build_status_report(fleet_status: status.FleetStatus) -> StatusReport:
    return build_document(
        StatusReport,
        fleet_status,
        classes=[build_document(ClassStanding, row, row.workload_class) for row in fleet_status.classes],
        hosts=[_build_host_report(host_status) for host_status in fleet_status.hosts],
        alerts=[build_alert_report(alert) for alert in fleet_status.alerts],
        incidents=[build_incident_report(incident) for incident in fleet_status.incidents],
    )


def build_reading_report(row: Reading) -> ReadingReport:
    return build_document(ReadingReport, row, phases_s=Aggregate.from_readings([row]).get_percentiles_s())
