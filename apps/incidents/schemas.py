"""The fleet's status, diagnoses, alerts and incidents as documents for the API and `--json`."""

from datetime import datetime
from typing import Any, Literal

from django.db.models import QuerySet
from pydantic import BaseModel, ConfigDict, Field

from apps.core.states import Mode
from apps.fleet.models import HostState, Level, LimitBasis, Restraint
from apps.incidents import services, status
from apps.incidents.diagnosis.bottlenecks import Bottleneck, Diagnosis
from apps.incidents.metrics.aggregates import Aggregate
from apps.incidents.models import Alert, AlertKind, AlertState, Cause, Incident, IncidentState, Reading, Scope
from apps.incidents.response import timeline
from apps.incidents.response import transitions as incident_transitions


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


def _str_or_none(row: object) -> str | None:
    return None if row is None else str(row)


def _get_shared_fields(row: object, schema: type[OnCallSchema], *, exclude: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the row's attributes that have the same names as the schema's fields."""
    return {name: getattr(row, name) for name in schema.model_fields if name not in exclude and hasattr(row, name)}


def build_diagnosis_report(diagnosis: Diagnosis) -> Why:
    shares = [WaitShare(**vars(share)) for share in diagnosis.shares]
    return Why(**_get_shared_fields(diagnosis, Why, exclude=("shares",)), shares=shares)


def get_alerts() -> QuerySet[Alert]:
    return Alert.objects.select_related("host", "workload_class")


def build_alert_report(row: Alert) -> AlertReport:
    links = {"host": _str_or_none(row.host), "group": row.group_id, "incident": row.incident_id}
    return AlertReport(
        **_get_shared_fields(row, AlertReport, exclude=tuple(links)) | links, class_=_str_or_none(row.workload_class)
    )


def get_incidents() -> QuerySet[Incident]:
    related = ("host__region", "workload_class", "opened_by", "authorised_by")
    return Incident.objects.select_related(*related).prefetch_related("affected").defer("history")


def build_incident_report(row: Incident) -> IncidentReport:
    names = {name: _str_or_none(getattr(row, name)) for name in ("host", "opened_by", "authorised_by")}
    event_fields = {
        name: value for name, value in incident_transitions.get_event_data(row).items() if name in ("classes", "next")
    }
    return IncidentReport(
        **_get_shared_fields(row, IncidentReport) | names | event_fields, class_=_str_or_none(row.workload_class)
    )


def build_incident_detail(row: Incident) -> Story:
    return Story(
        **dict(build_incident_report(row)),
        **{name: row.figures[name] for name in ("releases", "images", "groups")},
        restraint=next(map(Level, Restraint.objects.filter(pk=row.pk).values_list("level", flat=True)), None),
        checks=[RecoveryCheck(**check._asdict()) for check in services.get_recovery_checklist(row)],
        timeline=[TimelineEntry(**entry._asdict()) for entry in timeline.build_timeline(row)],
        comparable_runs=[
            ComparableRun(**_get_shared_fields(run, ComparableRun), class_=run.workload_class)
            for run in timeline.get_before_after_runs(row)
        ],
    )


def _build_class_report(class_status: status.ClassStatus) -> ClassStanding:
    return ClassStanding(
        **_get_shared_fields(class_status.workload_class, ClassStanding)
        | _get_shared_fields(class_status, ClassStanding)
        | {"why": build_diagnosis_report(class_status.why)}
    )


def _build_host_report(host_status: status.HostStatus) -> HostStanding:
    unknown = {} if host_status.is_reporting else {"memory_share": None, "cpu_busy": None}
    return HostStanding(
        **_get_shared_fields(host_status.host, HostStanding) | _get_shared_fields(host_status, HostStanding) | unknown
    )


def build_subscription_failure(failure: status.FailingSubscription) -> SubscriptionFailure:
    return SubscriptionFailure(**_get_shared_fields(failure, SubscriptionFailure))


def build_status_report(fleet_status: status.FleetStatus) -> StatusReport:
    return StatusReport(
        health=fleet_status.health,
        summary=fleet_status.summary,
        window_s=fleet_status.window_s,
        classes=[_build_class_report(class_status) for class_status in fleet_status.classes],
        hosts=[_build_host_report(host_status) for host_status in fleet_status.hosts],
        alerts=[build_alert_report(alert) for alert in fleet_status.alerts],
        incidents=[build_incident_report(incident) for incident in fleet_status.incidents],
        failing_subscriptions=[build_subscription_failure(failure) for failure in fleet_status.failing_subscriptions],
    )


def build_reading_report(row: Reading) -> ReadingReport:
    return ReadingReport(**_get_shared_fields(row, ReadingReport), phases_s=Aggregate.of([row]).get_percentiles_s())
