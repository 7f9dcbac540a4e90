"""The fleet's status, diagnoses, alerts and incidents as documents for the API and `--json`."""

from datetime import datetime
from typing import Any, Literal, TypeVar

from django.db.models import QuerySet
from pydantic import BaseModel, ConfigDict, Field

from apps.core.states import Mode
from apps.fleet.models import HostState, Level, LimitBasis
from apps.incidents import services, status
from apps.incidents.diagnosis.bottlenecks import Bottleneck, Diagnosis
from apps.incidents.metrics.aggregates import Aggregate
from apps.incidents.models import Alert, AlertKind, AlertState, Cause, Incident, IncidentState, Reading, Scope
from apps.incidents.response import selectors, timeline, transitions


class OnCallSchema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, serialize_by_alias=True, use_enum_values=True)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class WaitShare(OnCallSchema):
    cause: Bottleneck
    subject: str
    """The identity, route, class or incident in question, if there is one."""
    share: float
    what: str
    more_hosts_help: bool
    advice: str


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
    host: str | None
    group: int | None
    class_: str | None = Field(serialization_alias="class")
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
    host: str | None
    class_: str | None = Field(serialization_alias="class")
    classes: list[str]
    """Those whose work must show the recovery."""
    changed: list[str]
    """Those of them that need a new measurement first."""
    returns: int
    opened_at: datetime
    opened_by: str | None
    since: datetime
    closed_at: datetime | None
    authorised_by: str | None


class RecoveryCheck(OnCallSchema):
    name: Literal["observation", "alerts", "work", "measurement"]
    is_met: bool
    detail: str


class TimelineEntry(OnCallSchema):
    event: int
    at: datetime
    kind: str
    part: Literal["change", "alert", "response", "recovery", "note", "fleet"]
    actor: str
    text: str
    figures: dict[str, float]


class ComparableRun(OnCallSchema):
    class_: str = Field(serialization_alias="class")
    when: Literal["before", "after"]
    what: str
    figures: dict[str, float]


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


S = TypeVar("S", bound=OnCallSchema)


def _str_or_none(row: object) -> str | None:
    return None if row is None else str(row)


def _build(schema: type[S], *sources: object, **overrides: Any) -> S:
    """Build a document from the sources' attributes that are named like its fields. Later sources take precedence."""
    names = [name for name in schema.model_fields if name not in overrides]
    values = {name: getattr(source, name) for source in sources for name in names if hasattr(source, name)}
    return schema(**values, **overrides)


def build_diagnosis_report(diagnosis: Diagnosis) -> Why:
    return _build(Why, diagnosis, shares=[_build(WaitShare, share) for share in diagnosis.shares])


def get_alerts() -> QuerySet[Alert]:
    return Alert.objects.select_related("host", "workload_class")


def build_alert_report(row: Alert) -> AlertReport:
    host, class_name = _str_or_none(row.host), _str_or_none(row.workload_class)
    return _build(AlertReport, row, host=host, class_=class_name, group=row.group_id, incident=row.incident_id)


def get_incidents() -> QuerySet[Incident]:
    related = ("host__region", "workload_class", "opened_by", "authorised_by")
    return Incident.objects.select_related(*related).prefetch_related("affected").defer("history")


def build_incident_report(row: Incident) -> IncidentReport:
    names = {name: _str_or_none(getattr(row, name)) for name in ("host", "opened_by", "authorised_by")}
    names["class_"] = _str_or_none(row.workload_class)
    return _build(IncidentReport, row, classes=row.class_names, next=transitions.describe_next_step(row), **names)


def build_incident_detail(row: Incident) -> Story:
    runs = timeline.get_before_after_runs(row)
    return Story(
        **dict(build_incident_report(row)),
        **{name: row.figures[name] for name in ("releases", "images", "groups")},
        restraint=selectors.get_restraint(row),
        checks=[_build(RecoveryCheck, check) for check in services.get_recovery_checklist(row)],
        timeline=[_build(TimelineEntry, entry) for entry in timeline.build_timeline(row)],
        comparable_runs=[_build(ComparableRun, run, class_=run.workload_class) for run in runs],
    )


def _build_class_report(row: status.ClassStatus) -> ClassStanding:
    return _build(ClassStanding, row.workload_class, row, why=build_diagnosis_report(row.why))


def _build_host_report(row: status.HostStatus) -> HostStanding:
    unknown = {} if row.is_reporting else {"memory_share": None, "cpu_busy": None}
    return _build(HostStanding, row.host, row, **unknown)


def build_subscription_failure(failure: status.FailingSubscription) -> SubscriptionFailure:
    return _build(SubscriptionFailure, failure)


def build_status_report(fleet_status: status.FleetStatus) -> StatusReport:
    return _build(
        StatusReport,
        fleet_status,
        classes=[_build_class_report(class_status) for class_status in fleet_status.classes],
        hosts=[_build_host_report(host_status) for host_status in fleet_status.hosts],
        alerts=[build_alert_report(alert) for alert in fleet_status.alerts],
        incidents=[build_incident_report(incident) for incident in fleet_status.incidents],
        failing_subscriptions=[build_subscription_failure(failure) for failure in fleet_status.failing_subscriptions],
    )


def build_reading_report(row: Reading) -> ReadingReport:
    return _build(ReadingReport, row, phases_s=Aggregate.from_readings([row]).get_percentiles_s())
