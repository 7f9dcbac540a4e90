"""Models for jobs, their inputs, attempts, leases and artifacts, and for recurring jobs."""

import json
import uuid
from functools import cached_property
from typing import Any, Self, TypeVar

from django.conf import settings
from django.db import models
from django.db.models import CheckConstraint, Q, UniqueConstraint
from django.db.models.functions import Now

from apps.core.encryption import Binary, DataKey
from apps.core.fields import EncryptedJSONField, ExactJSONField
from apps.core.models import NamedModel, NumberedModel
from apps.core.states import Colour, State
from apps.core.transitions import StateMachine
from apps.fleet.models import Group, Host, Reservation
from apps.identities.models import Identity
from apps.jobs import inputs, warning_codes
from apps.policies.models import Boundary, Profile, Region, Release, Route, WorkloadClass


class JobState(State):
    QUEUED = "queued", Colour.NEUTRAL, "Queued"
    RUNNING = "running", Colour.INFO, "Running"
    SUCCEEDED = "succeeded", Colour.SUCCESS, "Succeeded"
    FAILED = "failed", Colour.DANGER, "Failed"
    CANCELLED = "cancelled", Colour.WARNING, "Cancelled"
    EXPIRED = "expired", Colour.WARNING, "Expired"


OPEN_STATES = [JobState.QUEUED, JobState.RUNNING]
_IS_QUEUED = Q(finished_at=None) & ~Q(state="running")
"""The condition of the indexes that claims use. `sql.IS_QUEUED_FOR_CLAIMS` says why it is not `state="queued"`."""
QUEUE_ORDER = ("queued_at", "created_at")
_SUCCEEDED_WITH_WARNINGS = Q(state="succeeded") & ~Q(warnings=[])
# The column is JSON text. A message cannot match the pattern, because its quotes are escaped.
IS_INCOMPLETE = _SUCCEEDED_WITH_WARNINGS & Q(warnings__regex=f'"code": ?"({"|".join(warning_codes.INCOMPLETE)})"')
"""`Job.incomplete` as a filter. Its first part is the condition of an index."""

JOB_LIFECYCLE = StateMachine(
    "job",
    {
        JobState.QUEUED: {JobState.RUNNING},
        JobState.RUNNING: {JobState.QUEUED},
        JobState.SUCCEEDED: {JobState.RUNNING},
        JobState.FAILED: set(OPEN_STATES),
        JobState.CANCELLED: set(OPEN_STATES),
        JobState.EXPIRED: {JobState.QUEUED},
    },
)


def _partial_index(name: str, fields: list[str], condition: Q) -> models.Index:
    return models.Index(name=name, fields=fields, condition=condition)


class RecurringJob(NamedModel):
    workload_class = models.ForeignKey(
        WorkloadClass, models.PROTECT, related_name="recurring_jobs", verbose_name="class"
    )
    cron = models.CharField(max_length=200)
    timezone = models.CharField(max_length=64, default="UTC")
    job = EncryptedJSONField(place="recurring job")
    each_identity = models.BooleanField(default=False)
    enabled = models.BooleanField(default=True)
    run_as = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+")
    """The service account that submits its jobs. If it is empty, the class's owner does."""

    next_at = models.DateTimeField(null=True, blank=True, help_text="Empty while it is disabled.")
    last_at = models.DateTimeField(null=True, blank=True)
    last_outcomes = ExactJSONField(default=list, blank=True)


_Job = TypeVar("_Job", bound="Job")  # a generic queryset keeps the types of its annotations


class JobQuerySet(models.QuerySet[_Job]):
    def queued(self) -> Self:
        return self.filter(state=JobState.QUEUED)

    def overdue(self) -> Self:
        """Return the queued jobs that are past their `start_by` time."""
        return self.queued().filter(start_by__lte=Now())

    def without_trials(self) -> Self:
        return self.filter(trial_host=None)


class Job(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    workload_class = models.ForeignKey(
        WorkloadClass, models.PROTECT, related_name="jobs", verbose_name="class", db_index=False
    )
    region = models.ForeignKey(Region, models.PROTECT, related_name="+", db_index=False)
    profile = models.ForeignKey(Profile, models.PROTECT, related_name="+", db_index=False)
    identity = models.ForeignKey(Identity, models.PROTECT, null=True, blank=True, related_name="jobs", db_index=False)
    submitter = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="jobs", db_index=False)
    idempotency_key = models.TextField(blank=True)
    request_digest = models.CharField(max_length=64, blank=True)
    trial_host = models.ForeignKey(Host, models.PROTECT, null=True, blank=True, related_name="trials", db_index=False)
    """Set on a trial job, which runs only on that host, ignores pauses, and is left out of statistics."""
    reservation = models.ForeignKey(
        Reservation, models.PROTECT, null=True, blank=True, related_name="jobs", db_index=False
    )
    """Set on the trial jobs of a measurement or a comparison."""
    is_startup_check = models.BooleanField(default=False, help_text="A host runs this job before it takes others.")
    trial_reuse = models.JSONField(null=True, blank=True)
    """The reuse limits of a trial job that measures warm contexts for a class whose policy has no `reuse`."""
    retry_of = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="retries", db_index=False)
    recurring_job = models.ForeignKey(
        RecurringJob,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="jobs",
        related_query_name="fired",
        db_index=False,
    )

    timeout_s = models.FloatField()
    repeatable = models.BooleanField(default=False)
    state = models.CharField(max_length=16, choices=JobState, default=JobState.QUEUED)
    attempt_count = models.PositiveSmallIntegerField(default=0)
    is_behind = models.BooleanField(default=False, db_default=False)
    """An earlier job of its identity is queued, so claims can skip this one. `queue.claimable` maintains it."""

    created_at = models.DateTimeField(db_default=Now())
    queued_at = models.DateTimeField(help_text="Its place in the queue, which a retry keeps.")
    due_at = models.DateTimeField(help_text="The next attempt starts no earlier than this.")
    start_by = models.DateTimeField(help_text="The next attempt starts no later than this.")
    cancel_requested_at = models.DateTimeField(null=True, blank=True)
    finished_at = models.DateTimeField(null=True, blank=True)

    result = ExactJSONField(null=True, blank=True)
    warnings = ExactJSONField(default=list, blank=True)
    error = ExactJSONField(null=True, blank=True)
    error_code = models.CharField(max_length=64, blank=True)
    artifacts_removed = models.BooleanField(default=False, help_text="Retention has removed its artifacts and result.")
    diagnostics_removed = models.BooleanField(default=False)
    input_removed = models.BooleanField(default=False)

    objects = JobQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["created_at"], name="job_newest"),
            models.Index(fields=["workload_class", "created_at"], name="job_newest_of_class"),
            models.Index(fields=["submitter", "created_at"], name="job_newest_of_submitter"),
            _partial_index(
                "job_newest_in_state",
                ["state", "created_at"],
                Q(state__in=["running", "failed", "cancelled", "expired"]),
            ),
            _partial_index("job_newest_with_error", ["error_code", "created_at"], ~Q(error_code="")),
            _partial_index("job_newest_with_warnings", ["created_at"], _SUCCEEDED_WITH_WARNINGS),
            _partial_index("job_queue", ["workload_class", "region", "queued_at"], Q(state="queued", trial_host=None)),
            _partial_index(
                "job_front_of_queue",
                ["workload_class", "region", *QUEUE_ORDER],
                _IS_QUEUED & Q(trial_host=None, is_behind=False),
            ),
            _partial_index(
                "job_trial_queue",
                ["trial_host", "workload_class", *QUEUE_ORDER],
                _IS_QUEUED & Q(trial_host__isnull=False),
            ),
            _partial_index("job_of_reservation", ["reservation"], Q(reservation__isnull=False, input_removed=False)),
            _partial_index("job_recurring", ["recurring_job", "created_at"], Q(recurring_job__isnull=False)),
            _partial_index("job_recurring_open", ["recurring_job"], Q(recurring_job__isnull=False, finished_at=None)),
            _partial_index("job_of_identity", ["identity", "finished_at", *QUEUE_ORDER], Q(identity__isnull=False)),
            _partial_index("job_ended_trial", ["finished_at"], Q(finished_at__isnull=False, trial_host__isnull=False)),
            _partial_index("job_expiry", ["start_by"], Q(state="queued")),
            _partial_index("job_identity_queue", ["identity", "queued_at"], Q(state="queued", identity__isnull=False)),
            *(
                _partial_index(
                    f"job_keeps_{part}",
                    ["workload_class", "finished_at"],
                    Q(finished_at__isnull=False, **{f"{part}_removed": False}),
                )
                for part in ("artifacts", "diagnostics", "input")
            ),
        ]
        constraints = [
            UniqueConstraint(
                fields=["submitter", "idempotency_key"], condition=~Q(idempotency_key=""), name="one_job_per_key"
            ),
            UniqueConstraint(fields=["retry_of"], condition=Q(retry_of__isnull=False), name="one_retry_per_job"),
            CheckConstraint(
                condition=Q(state__in=["queued", "running"], finished_at=None)
                | (~Q(state__in=["queued", "running"]) & Q(finished_at__isnull=False)),
                name="job_finished_when_final",
            ),
        ]

    def __str__(self) -> str:
        return str(self.pk)

    @property
    def has_ended(self) -> bool:
        return self.state not in OPEN_STATES

    @property
    def incomplete_codes(self) -> list[str]:
        """The codes of the warnings that say that part of the page is missing. It is empty unless the job succeeded."""
        codes = warning_codes.get_codes(self.warnings) if self.state == JobState.SUCCEEDED else []
        return [code for code in codes if code in warning_codes.INCOMPLETE]

    @property
    def incomplete(self) -> bool:
        return bool(self.incomplete_codes)


class Tally(models.Model):
    """A partial count of queued jobs, without trial jobs. The rows of one class, region and identity sum to its count.

    Database triggers maintain it like an index, in the transaction of whichever statement changes a job.
    """

    class_id = models.BigIntegerField()
    region_id = models.BigIntegerField()
    identity_id = models.BigIntegerField(help_text="0 for jobs that have none.")
    jobs = models.IntegerField()

    class Meta:
        indexes = [models.Index(fields=["class_id", "region_id", "identity_id"], name="tally_of_queue")]

    def __str__(self) -> str:
        return f"{self.jobs} jobs of class {self.class_id}"


class JobInput(models.Model):
    """The submitted content of a job, kept out of the row that the queue reads and rewrites.

    Reading `work`, `html`, `webhook` or the assets decrypts them, and raises CannotDecrypt if the key is lost.
    """

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="input")
    wrapped_key = models.BinaryField(help_text="The data key of the encrypted columns, and of the assets.")
    encrypted_work = models.BinaryField()
    encrypted_html = models.BinaryField(null=True)
    encrypted_webhook = models.BinaryField(null=True)
    html_bytes = models.PositiveBigIntegerField(null=True)
    terms = ExactJSONField(
        default=dict, help_text="What it asked of the scheduler, as opposed to its class's defaults."
    )
    acts = models.BooleanField(default=False, help_text="Its steps or its document may change something at a site.")

    def __str__(self) -> str:
        return f"Input of {self.job_id}"

    @cached_property
    def key(self) -> DataKey:
        return DataKey.unwrap(self.wrapped_key, inputs.KEY)

    @cached_property
    def work(self) -> dict[str, Any]:
        return dict(json.loads(self.key.decrypt(self.encrypted_work, inputs.WORK)))

    @property
    def html(self) -> bytes | None:
        return None if self.encrypted_html is None else self.key.decrypt(self.encrypted_html, inputs.HTML)

    @property
    def webhook(self) -> str | None:
        if self.encrypted_webhook is None:
            return None
        return self.key.decrypt(self.encrypted_webhook, inputs.WEBHOOK).decode()

    def read_assets(self) -> dict[str, bytes]:
        rows = self.assets.values_list("encrypted_name", "encrypted_data")
        return {self._decrypt_asset_name(name): self.key.decrypt(data, inputs.ASSET_DATA) for name, data in rows}

    def summary(self) -> dict[str, Any]:
        """Return the work without its credentials, and the size in bytes of each file that came with it."""
        work = inputs.mask_credentials(self.work)
        rows = self.assets.values_list("encrypted_name", "size")
        sizes = {self._decrypt_asset_name(name): size for name, size in rows}
        if self.html_bytes is None:
            return work | {"asset_bytes": sizes} if sizes else work
        return {**work, "html_bytes": self.html_bytes, "asset_bytes": sizes}

    def _decrypt_asset_name(self, encrypted: Binary) -> str:
        return self.key.decrypt(encrypted, inputs.ASSET_NAME).decode()


class Asset(NumberedModel):
    input = models.ForeignKey(JobInput, models.CASCADE, related_name="assets")
    encrypted_name = models.BinaryField()
    encrypted_data = models.BinaryField()
    size = models.PositiveBigIntegerField()


class Attempt(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="attempts", db_index=False)
    number = models.PositiveSmallIntegerField()
    counts_for = models.ForeignKey(WorkloadClass, models.PROTECT, null=True, related_name="+", db_index=False)
    """The class whose statistics and ceilings include this attempt. It is null for a trial job."""
    host = models.ForeignKey(Host, models.PROTECT, related_name="attempts", db_index=False)
    group = models.ForeignKey(Group, models.PROTECT, related_name="attempts")
    release = models.ForeignKey(Release, models.PROTECT, related_name="+", db_index=False)
    route = models.ForeignKey(Route, models.PROTECT, related_name="attempts", db_index=False)
    assignment = models.JSONField(editable=False)
    boundary = models.CharField(max_length=16, choices=Boundary)
    warm = models.BooleanField(
        default=False, db_default=False, help_text="Its context had served an earlier job. Set when the attempt ends."
    )

    started_at = models.DateTimeField(db_default=Now())
    finished_at = models.DateTimeField(null=True, blank=True)
    timings_ms = models.JSONField(default=dict)
    traffic = models.JSONField(default=dict, help_text="What its gate counted.")
    error_kind = models.CharField(max_length=16, blank=True)
    error_code = models.CharField(max_length=64, blank=True)
    has_stray_files = models.BooleanField(default=False, help_text="It may have stored files that no artifact names.")

    class Meta:
        ordering = ["number"]
        indexes = [
            models.Index(fields=["route", "started_at"], name="attempt_by_route"),
            models.Index(fields=["counts_for", "started_at"], name="attempt_by_class"),
            _partial_index("attempt_with_stray_files", ["id"], Q(has_stray_files=True)),
        ]
        constraints = [UniqueConstraint(fields=["job", "number"], name="one_attempt_per_number")]

    def __str__(self) -> str:
        return f"Attempt {self.number} of {self.job_id}"

    def save(self, **kwargs: Any) -> None:
        if not self._state.adding:
            raise TypeError("An attempt is written once, with its assignment. Only its lease's holder adds the end.")
        super().save(**kwargs)


class ContextState(State):
    """The states of a browser context, in order. A context never goes back."""

    PENDING = "pending", Colour.NEUTRAL, "Pending"
    STARTING = "starting", Colour.INFO, "Starting"
    ACTIVE = "active", Colour.SUCCESS, "Active"
    CLOSING = "closing", Colour.WARNING, "Closing"
    CLOSED = "closed", Colour.NEUTRAL, "Closed"


class Lease(NumberedModel):
    """An attempt's hold on its job and identity until `ended_at`, and on its slot until `released_at`."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, related_name="lease")
    job = models.ForeignKey(Job, models.CASCADE, related_name="leases")
    identity = models.ForeignKey(Identity, models.PROTECT, null=True, blank=True, related_name="leases", db_index=False)
    # No constraint: the attempt's foreign key already protects the group, and one here would need an index for deletes.
    group = models.ForeignKey(Group, models.DO_NOTHING, related_name="leases", db_index=False, db_constraint=False)

    context = models.CharField(max_length=16, choices=ContextState, default=ContextState.PENDING)
    expires_at = models.DateTimeField(help_text="It lapses then, unless it is renewed.")
    deadline_at = models.DateTimeField(help_text="No renewal goes past this.")
    ended_at = models.DateTimeField(null=True, blank=True)
    fenced = models.BooleanField(default=False, help_text="It was taken from its holder.")
    released_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        indexes = [
            _partial_index("lease_holds_slot", ["group"], Q(released_at=None)),
            _partial_index("lease_fenced", ["id"], Q(fenced=True)),
            _partial_index("lease_of_identity", ["identity", "ended_at"], Q(identity__isnull=False)),
        ]
        constraints = [
            UniqueConstraint(fields=["job"], condition=Q(ended_at=None), name="one_lease_per_job"),
            UniqueConstraint(fields=["identity"], condition=Q(ended_at=None), name="one_lease_per_identity"),
            CheckConstraint(
                condition=Q(released_at=None) | Q(ended_at__isnull=False), name="lease_ends_before_release"
            ),
            CheckConstraint(
                condition=Q(released_at=None) | Q(context="closed"), name="slot_returns_with_its_context_closed"
            ),
        ]


class ArtifactPurpose(models.TextChoices):
    OUTPUT = "output"
    STEP = "step"
    DIAGNOSTIC = "diagnostic"


class Artifact(models.Model):
    job = models.ForeignKey(Job, models.PROTECT, related_name="artifacts", db_index=False)
    name = models.CharField(max_length=255)
    purpose = models.CharField(max_length=16, choices=ArtifactPurpose)
    content_type = models.CharField(max_length=255)
    bytes = models.PositiveBigIntegerField()
    key = models.CharField(max_length=100, help_text="Its name in storage, which no user or site chooses.")

    class Meta:
        ordering = ["id"]
        constraints = [UniqueConstraint(fields=["job", "name"], name="one_artifact_per_name")]

    def __str__(self) -> str:
        return self.name
