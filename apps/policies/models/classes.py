"""Models for workload classes, their isolation policies and their routes."""

from django.conf import settings
from django.db import models
from django.db.models import UniqueConstraint

from apps.core.fields import EncryptedJSONField
from apps.core.job_limits import JobLimits
from apps.core.models import NamedModel
from apps.core.states import Mode
from apps.jobspec.attempt import ReuseLimits

MAX_JOB_TIMEOUT_S = 3600
WARM_POLICY = "warm"
"""The name of the built-in isolation policy that reuses contexts."""


class Boundary(models.TextChoices):
    """In rising order. Each includes those before it: a `host` job also has a browser of its own."""

    CONTEXT = "context"
    INSTANCE = "instance"
    HOST = "host"


class Storage(models.TextChoices):
    """What becomes of an identity's storage when a job ends."""

    SAVE = "save"
    DISCARD = "discard"


class QueuedInIncident(models.TextChoices):
    """What becomes of a class's queued jobs when an incident stops its admission."""

    KEEP = "keep"
    CANCEL = "cancel"


class IsolationPolicy(NamedModel):
    boundary = models.CharField(max_length=16, choices=Boundary, default=Boundary.CONTEXT)
    pool = models.CharField(max_length=63, blank=True, help_text="Left empty, the pool has the policy's name.")
    require_sandbox = models.BooleanField(default=False)
    reuse = models.JSONField(null=True, blank=True, help_text="The limits of a warm context. Null if none is reused.")

    class Meta:
        verbose_name_plural = "isolation policies"

    @property
    def reuse_limits(self) -> ReuseLimits | None:
        return None if self.reuse is None else ReuseLimits(**self.reuse)

    @property
    def shared_pool(self) -> str:
        """The pool whose browsers its jobs share; empty if each job has a browser of its own."""
        return (self.pool or self.name) if self.boundary == Boundary.CONTEXT else ""


def default_retry_on() -> list[str]:
    return ["infrastructure", "network"]


def default_remeasure_on() -> list[str]:
    return ["release", "host_shape", "representative", "profile", "route", "isolation"]


class WorkloadClass(NamedModel):
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="owned_classes")
    isolation = models.ForeignKey(IsolationPolicy, models.PROTECT, related_name="classes")
    profile = models.ForeignKey("policies.Profile", models.PROTECT, related_name="classes")
    mode = models.CharField(max_length=16, choices=Mode, default=Mode.SERVING)
    weight = models.PositiveIntegerField(default=1)
    storage = models.CharField(max_length=16, choices=Storage, default=Storage.SAVE)
    representative = EncryptedJSONField(place="representative job", null=True, blank=True)
    safe_to_rehearse = models.BooleanField(default=False)
    login = EncryptedJSONField(
        place="login of a class",
        null=True,
        blank=True,
        help_text="How to tell that a session is logged in, and to log in.",
    )
    function = models.CharField(max_length=200, blank=True, help_text="The import path of the Python that it runs.")

    timeout_s = models.FloatField(default=30)
    max_timeout_s = models.FloatField(default=MAX_JOB_TIMEOUT_S)
    changed_limits = models.JSONField(default=dict, blank=True, help_text="Those of the limits that are not standard.")

    attempts = models.PositiveSmallIntegerField(default=3)
    retry_on = models.JSONField(default=default_retry_on, blank=True, help_text="Kinds of error.")
    retry_backoff_s = models.FloatField(default=0.5)
    retry_max_age_s = models.FloatField(default=3600)
    queue_max_jobs = models.PositiveIntegerField(default=1000)
    queue_max_age_s = models.FloatField(default=600)

    objective_p95_s = models.FloatField(null=True, blank=True)
    objective_success_rate = models.FloatField(default=0.99)
    remeasure_on = models.JSONField(default=default_remeasure_on, blank=True)
    remeasure_after_days = models.FloatField(default=90)
    tolerance_throughput = models.FloatField(default=0.10)
    tolerance_p95 = models.FloatField(default=0.20)
    tolerance_memory = models.FloatField(default=0.15)

    incident_finish_within_s = models.FloatField(null=True, blank=True)
    incident_queued = models.CharField(max_length=16, choices=QueuedInIncident, default=QueuedInIncident.KEEP)
    incident_unattended = models.BooleanField(default=False)

    retain_artifacts_days = models.FloatField(default=30)
    retain_inputs_days = models.FloatField(default=30)
    retain_diagnostics_days = models.FloatField(default=7)
    retain_jobs_days = models.FloatField(default=90)

    class Meta:
        verbose_name = "class"
        verbose_name_plural = "classes"

    @property
    def pool(self) -> str:
        """Return the pool whose browsers its jobs share, or "". A class with a Python function has its own pool."""
        shared = self.isolation.shared_pool
        return f"class:{self.name}" if shared and self.function else shared

    def get_function_mismatch(self, *, has_params: bool) -> str | None:
        """Return an error message if a job has `params` and the class has no function, or the reverse."""
        if has_params == bool(self.function):
            return None
        if has_params:
            return f"The class {self} has no Python function to give them to. An operator can register one."
        return f"The class {self} runs a Python function, so its jobs send only `params`."

    @property
    def limits(self) -> JobLimits:
        return JobLimits(**self.changed_limits)


class ClassRoute(models.Model):
    """A class's route in one region. The first is for jobs that name no region."""

    workload_class = models.ForeignKey(WorkloadClass, models.CASCADE, related_name="class_routes")
    region = models.ForeignKey("policies.Region", models.PROTECT, related_name="+")
    route = models.ForeignKey("policies.Route", models.PROTECT, related_name="class_routes")
    position = models.PositiveSmallIntegerField(default=0)

    class Meta:
        ordering = ["position"]
        constraints = [UniqueConstraint(fields=["workload_class", "region"], name="one_route_per_region")]

    def __str__(self) -> str:
        return f"{self.workload_class} by {self.route}"
