"""Models for comparisons, accepted regressions, canaries and promotions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import models
from django.db.models.functions import Now

from apps.core.approval_requests import ImmutableRecord
from apps.core.states import Colour, State
from apps.core.transitions import StateMachine
from apps.fleet.models import Host, Limit, Reservation
from apps.jobs.models import Artifact
from apps.policies.models import Region, Release, WorkloadClass

if TYPE_CHECKING:
    from apps.rollouts.evidence import Findings


class ReleaseRecord(ImmutableRecord):
    """A record of one class, in one region, moving from its baseline to another release."""

    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="+", verbose_name="class")
    region = models.ForeignKey(Region, models.PROTECT, related_name="+")
    release = models.ForeignKey(Release, models.PROTECT, related_name="%(class)s_set")
    baseline = models.ForeignKey(Release, models.PROTECT, related_name="+", help_text="The release that was active.")
    actor = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        abstract = True

    @property
    def event_data(self) -> dict[str, Any]:
        """The fields that every event about this record carries."""
        names = {"class": self.workload_class, "region": self.region, "release": self.release}
        return {key: str(value) for key, value in (names | {"baseline": self.baseline}).items()}


class ComparisonState(State):
    WAITING = "waiting", Colour.NEUTRAL, "Waiting for the host"
    RUNNING = "running", Colour.INFO, "Running"
    PASS = "pass", Colour.SUCCESS, "Pass"
    BLOCKED = "blocked", Colour.DANGER, "Blocked"
    INCONCLUSIVE = "inconclusive", Colour.WARNING, "Inconclusive"
    CANCELLED = "cancelled", Colour.NEUTRAL, "Cancelled"


OPEN_STATES = [ComparisonState.WAITING, ComparisonState.RUNNING]

COMPARISON = StateMachine(
    "comparison",
    {
        ComparisonState.RUNNING: {ComparisonState.WAITING},
        ComparisonState.PASS: {ComparisonState.RUNNING},
        ComparisonState.BLOCKED: {ComparisonState.RUNNING},
        ComparisonState.INCONCLUSIVE: set(OPEN_STATES),
        ComparisonState.CANCELLED: set(OPEN_STATES),
    },
)


class Comparison(ReleaseRecord):
    host = models.ForeignKey(Host, models.PROTECT, related_name="+", help_text="Where the candidate runs.")
    baseline_host = models.ForeignKey(Host, models.PROTECT, related_name="+", help_text="The same, if one holds both.")
    reservation = models.ForeignKey(Reservation, models.PROTECT, null=True, blank=True, related_name="+")
    baseline_reservation = models.ForeignKey(Reservation, models.PROTECT, null=True, blank=True, related_name="+")
    quick = models.BooleanField(default=False)

    shape = models.CharField("host shape", max_length=160)
    os_image = models.CharField("OS image", max_length=200)
    conditions = models.JSONField()

    state = models.CharField(max_length=16, choices=ComparisonState, default=ComparisonState.WAITING)
    progress = models.TextField(blank=True, help_text="What it is doing, or the reason for its verdict.")
    document = models.JSONField(help_text="Its findings so far.")
    started_at = models.DateTimeField(null=True, blank=True)
    finished_at = models.DateTimeField(null=True, blank=True)

    @property
    def has_ended(self) -> bool:
        return self.state not in OPEN_STATES

    @property
    def findings(self) -> "Findings":
        from apps.rollouts.evidence import Findings  # noqa: PLC0415 (every command would import pydantic)

        return Findings.model_validate(self.document)


class ComparisonFile(models.Model):
    """A copy of a job's output. It is visible to the class's owner and admins, and retained like an artifact."""

    comparison = models.ForeignKey(Comparison, models.PROTECT, related_name="files")
    side = models.CharField(max_length=16, help_text="`baseline`, `candidate`, or `marked` for where they differ.")
    sample = models.PositiveSmallIntegerField(help_text="The files of one job have the same.")
    name = models.CharField(max_length=255, blank=True, help_text="Empty for the job's values, as JSON.")
    content_type = models.CharField(max_length=255)
    bytes = models.PositiveBigIntegerField()
    key = models.CharField(max_length=100)
    is_shown = models.BooleanField(default=False, help_text="It is of the pair that is kept to show side by side.")

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.name or "values"

    @property
    def download_name(self) -> str:
        return f"{self.side}-{self.name or 'values.json'}"

    def as_artifact(self) -> Artifact:
        """Return an unsaved Artifact, so that a download is treated as untrusted like any job's artifact."""
        return Artifact(name=self.download_name, content_type=self.content_type, bytes=self.bytes, key=self.key)


class Acceptance(ImmutableRecord):
    """A class owner's acceptance of a measured regression."""

    comparison = models.OneToOneField(Comparison, models.PROTECT, related_name="acceptance")
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    reason = models.TextField()
    limit = models.ForeignKey(Limit, models.PROTECT, related_name="+", help_text="On the candidate's own evidence.")
    created_at = models.DateTimeField(db_default=Now())

    def __str__(self) -> str:
        return f"Acceptance of comparison {self.comparison_id}"


@dataclass(frozen=True)
class Threshold:
    """How much worse a canary's live jobs may be before it is rolled back."""

    failure_rise: float = 0.05
    """The tolerated rise in the share of jobs that fail."""
    slowdown: float = 0.5
    """The tolerated rise in p95 duration, as a share of the baseline's."""


class ThresholdRecord(ReleaseRecord):
    failure_rise = models.FloatField(default=Threshold.failure_rise)
    slowdown = models.FloatField(default=Threshold.slowdown)
    reason = models.TextField(blank=True)

    class Meta:
        abstract = True

    @property
    def threshold(self) -> Threshold:
        return Threshold(self.failure_rise, self.slowdown)


class CanaryState(State):
    RUNNING = "running", Colour.WARNING, "Running"
    PROMOTED = "promoted", Colour.SUCCESS, "Promoted"
    STOPPED = "stopped", Colour.NEUTRAL, "Stopped"
    ROLLED_BACK = "rolled_back", Colour.DANGER, "Rolled back"


CANARY = StateMachine("canary", {state: {CanaryState.RUNNING} for state in CanaryState if state != CanaryState.RUNNING})


class Canary(ThresholdRecord):
    hosts = models.ManyToManyField(Host, related_name="+", help_text="Each gives it one group.")
    for_evidence = models.BooleanField(default=False, help_text="The owner lets live jobs stand in for trial jobs.")
    images = models.JSONField(help_text="The OS image of each shape among its hosts.")
    conditions = models.JSONField()

    state = models.CharField(max_length=16, choices=CanaryState, default=CanaryState.RUNNING)
    why = models.TextField(blank=True, help_text="Why it ended.")
    figures = models.JSONField(null=True, blank=True, help_text="As they were when it ended.")
    finished_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        verbose_name_plural = "canaries"
        constraints = [
            models.UniqueConstraint(
                fields=["workload_class", "region"], condition=models.Q(state="running"), name="one_running_canary"
            )
        ]


class Promotion(ThresholdRecord):
    """A change of a class's active release. Its `actor` is the reviewer."""

    undoes = models.OneToOneField(
        "self", models.PROTECT, null=True, blank=True, related_name="+", help_text="Set on a rollback."
    )
    evidence = models.JSONField(help_text="The gate's checklist as it was, with what each item rested on.")
    limits = models.JSONField(help_text="Those that came into force with it.")
