"""Measurements, their staleness, and requests for limits."""

from typing import TYPE_CHECKING

from django.conf import settings
from django.db import models
from django.db.models.functions import Now

from apps.core.approval_requests import ApprovalRequest, ImmutableRecord
from apps.core.states import Colour, State
from apps.core.transitions import StateMachine
from apps.fleet.models import Host, Limit, MarginAction, Reservation
from apps.policies.models import Region, Release, WorkloadClass

if TYPE_CHECKING:
    from apps.capacity.evidence import Evidence


class MeasurementState(State):
    WAITING = "waiting", Colour.NEUTRAL, "Waiting for the host"
    RUNNING = "running", Colour.INFO, "Running"
    CONCLUSIVE = "conclusive", Colour.SUCCESS, "Conclusive"
    INCONCLUSIVE = "inconclusive", Colour.WARNING, "Inconclusive"
    CANCELLED = "cancelled", Colour.NEUTRAL, "Cancelled"


OPEN_STATES = [MeasurementState.WAITING, MeasurementState.RUNNING]

MEASUREMENT = StateMachine(
    "measurement",
    {
        MeasurementState.RUNNING: {MeasurementState.WAITING},
        MeasurementState.CONCLUSIVE: {MeasurementState.RUNNING},
        MeasurementState.INCONCLUSIVE: set(OPEN_STATES),
        MeasurementState.CANCELLED: set(OPEN_STATES),
    },
)


class Measurement(ImmutableRecord):
    """A load test of one class, on one release, on one host shape."""

    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="measurements", verbose_name="class")
    region = models.ForeignKey(Region, models.PROTECT, related_name="+")
    release = models.ForeignKey(Release, models.PROTECT, related_name="+")
    host = models.ForeignKey(Host, models.PROTECT, related_name="measurements")
    reservation = models.OneToOneField(Reservation, models.PROTECT, related_name="measurement")
    requested_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    quick = models.BooleanField(default=False)
    compare_warm = models.BooleanField(default=False, help_text="It also measures what warm contexts would gain.")
    mix = models.JSONField(
        default=dict, help_text="Where classes are confirmed together, each one's share of the jobs."
    )

    shape = models.CharField("host shape", max_length=160)
    os_image = models.CharField("OS image", max_length=200)
    network_class = models.CharField(max_length=63, blank=True)
    conditions = models.JSONField(help_text="The job, profile, route and isolation: each a description and a digest.")

    state = models.CharField(max_length=16, choices=MeasurementState, default=MeasurementState.WAITING)
    progress = models.TextField(blank=True, help_text="What it is doing, or why it recommends nothing.")
    document = models.JSONField(help_text="Its evidence so far.")
    recommended_limit = models.PositiveIntegerField(null=True, blank=True)
    created_at = models.DateTimeField(db_default=Now())
    started_at = models.DateTimeField(null=True, blank=True)
    finished_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            models.CheckConstraint(
                condition=models.Q(recommended_limit=None) | models.Q(state="conclusive"),
                name="only_conclusive_recommends",
            )
        ]

    @property
    def has_ended(self) -> bool:
        return self.state not in OPEN_STATES

    @property
    def evidence(self) -> "Evidence":
        from apps.capacity.evidence import Evidence  # noqa: PLC0415 (every command would import pydantic)

        return Evidence.model_validate(self.document)


class Staleness(models.Model):
    """The causes of staleness last reported for a measurement. It is a separate row because evidence is immutable."""

    measurement = models.OneToOneField(Measurement, models.PROTECT, primary_key=True, related_name="+")
    causes = models.JSONField()

    def __str__(self) -> str:
        return f"Staleness of measurement {self.measurement_id}"


class LimitRequest(ApprovalRequest):
    measurement = models.ForeignKey(Measurement, models.PROTECT, related_name="requests")
    per_host = models.PositiveIntegerField()
    per_group = models.PositiveIntegerField()
    emergency_memory = models.FloatField(help_text="The margin is lost when less than this share is available.")
    on_margin_lost = models.CharField(max_length=16, choices=MarginAction)
    replaces = models.JSONField(help_text="The limit that was in force when it was asked for.")
    limit = models.OneToOneField(Limit, models.PROTECT, null=True, blank=True, related_name="request")

    class Meta:
        constraints = [
            models.CheckConstraint(
                condition=models.Q(state="approved", limit__isnull=False, decided_by__isnull=False)
                | (~models.Q(state="approved") & models.Q(limit=None)),
                name="a_limit_has_an_approver",
            )
        ]

    def __str__(self) -> str:
        return f"Request {self.pk}"
