"""Models for incidents, their recovery rounds, alerts and stored metrics."""

from django.conf import settings
from django.db import models
from django.db.models.functions import Now

from apps.core.approval_requests import ImmutableRecord
from apps.core.models import NumberedModel
from apps.core.states import Colour, State
from apps.core.transitions import StateMachine
from apps.fleet.models import Group, Host
from apps.policies.models import WorkloadClass


class Cause(models.TextChoices):
    MEMORY = "memory", "Short of memory"
    DISK = "disk", "Short of disk"
    PROCESSES = "processes", "Short of processes"
    LEAK = "leak", "A browser's memory keeps growing"
    CLEANUP = "cleanup", "Contexts close ever more slowly"
    LAUNCH = "launch", "Browsers do not start"
    SILENCE = "silence", "Gone silent"
    BACKLOG = "backlog", "The queue keeps growing"
    MONOPOLY = "monopoly", "It holds every slot"
    TIMEOUTS = "timeouts", "Most jobs time out"
    DECLARED = "declared", "Opened by hand"


class IncidentState(State):
    CONTAINING = "containing", Colour.DANGER, "Containing"
    HELD = "held", Colour.DANGER, "Waiting for review"
    RECOVERING = "recovering", Colour.WARNING, "Recovering"
    VERIFIED = "verified", Colour.INFO, "Waiting for authorisation"
    CLOSED = "closed", Colour.NEUTRAL, "Closed"


INCIDENT = StateMachine(
    "incident",
    {
        IncidentState.CONTAINING: {IncidentState.HELD, IncidentState.RECOVERING, IncidentState.VERIFIED},
        IncidentState.HELD: {IncidentState.CONTAINING, IncidentState.RECOVERING, IncidentState.VERIFIED},
        IncidentState.RECOVERING: {IncidentState.CONTAINING, IncidentState.VERIFIED},
        IncidentState.VERIFIED: {IncidentState.RECOVERING},
        IncidentState.CLOSED: set(IncidentState) - {IncidentState.CLOSED},
    },
)


class Incident(ImmutableRecord):
    """One cause of trouble on one host or in one class. Its timeline is in the event log."""

    cause = models.CharField(max_length=16, choices=Cause)
    host = models.ForeignKey(Host, models.PROTECT, null=True, blank=True, related_name="incidents")
    workload_class = models.ForeignKey(
        WorkloadClass, models.PROTECT, null=True, blank=True, related_name="incidents", verbose_name="class"
    )
    affected = models.ManyToManyField(WorkloadClass, related_name="+", help_text="Their work must show the recovery.")
    summary = models.TextField()
    state = models.CharField(max_length=16, choices=IncidentState, default=IncidentState.CONTAINING)
    since = models.DateTimeField(db_default=Now(), help_text="When it came to that state.")
    returns = models.PositiveIntegerField(default=0, help_text="How often the condition has come back.")

    opened_at = models.DateTimeField(db_default=Now())
    opened_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+")
    figures = models.JSONField(default=dict, help_text="How things stood when it opened.")
    changed = models.JSONField(default=list, help_text="The classes that a change touched shortly before, by name.")
    present_at = models.DateTimeField(db_default=Now(), help_text="When the condition was last seen.")
    contained_at = models.DateTimeField(db_default=Now(), help_text="When its scope was last stopped.")
    recovery_began_at = models.DateTimeField(db_default=Now(), help_text="Earlier rounds do not count.")
    closed_at = models.DateTimeField(null=True, blank=True)
    authorised_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+")
    history = models.JSONField(default=dict, help_text="Its readings, kept from when it closed.")

    class Meta:
        indexes = [models.Index(fields=["id"], condition=models.Q(closed_at=None), name="incident_open")]
        constraints = [
            *(
                models.UniqueConstraint(
                    fields=["cause", scope], condition=models.Q(closed_at=None), name=f"one_incident_per_{scope}"
                )
                for scope in ("host", "workload_class")
            ),
            models.CheckConstraint(
                condition=models.Q(host=None) ^ models.Q(workload_class=None), name="incident_has_one_scope"
            ),
        ]

    @property
    def scope(self) -> Host | WorkloadClass:
        scope = self.host or self.workload_class
        assert scope
        return scope

    @property
    def where(self) -> str:
        return f"host {self.host}" if self.host_id else f"class {self.workload_class}"

    @property
    def class_names(self) -> list[str]:
        return sorted(workload_class.name for workload_class in self.affected.all())

    @property
    def title(self) -> str:
        return f"{Cause(self.cause).label}: {self.where}"


class Round(NumberedModel):
    """One run of a class's representative work during a recovery."""

    incident = models.ForeignKey(Incident, models.PROTECT, related_name="rounds")
    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="+", verbose_name="class")
    host = models.ForeignKey(Host, models.PROTECT, related_name="+")
    jobs = models.JSONField(help_text="The ids of its trial jobs; none where the class's own jobs were judged.")
    started_at = models.DateTimeField(db_default=Now())
    finished_at = models.DateTimeField(null=True, blank=True)
    faults = models.JSONField(default=list, help_text="Why it did not pass.")
    figures = models.JSONField(default=dict)


class AlertKind(models.TextChoices):
    QUEUE_AGE = "queue_age", "Queue age keeps growing"
    MONOPOLY = "monopoly", "One class holds every slot"
    TIMEOUTS = "timeouts", "Many jobs time out"
    CLOSE_TIME = "close_time", "Close time keeps growing"
    RESIDUAL_MEMORY = "residual_memory", "Residual memory keeps growing"
    MEMORY_MARGIN = "memory_margin", "The memory margin is running out"
    LAUNCHES = "launches", "Launches are failing"
    SILENCE = "silence", "A host has gone silent"


class AlertState(State):
    OPEN = "open", Colour.DANGER, "Open"
    CLEARED = "cleared", Colour.NEUTRAL, "Cleared"


class Alert(NumberedModel):
    kind = models.CharField(max_length=16, choices=AlertKind)
    host = models.ForeignKey(Host, models.CASCADE, null=True, blank=True, related_name="alerts")
    group = models.ForeignKey(Group, models.CASCADE, null=True, blank=True, related_name="alerts")
    workload_class = models.ForeignKey(
        WorkloadClass, models.CASCADE, null=True, blank=True, related_name="alerts", verbose_name="class"
    )
    state = models.CharField(max_length=16, choices=AlertState, default=AlertState.OPEN)
    summary = models.TextField()
    action = models.CharField(max_length=16, help_text="`pause`, `drain`, `retire` or `roll_back`.")
    command = models.TextField(help_text="The command that takes the action.")
    incident = models.ForeignKey(Incident, models.PROTECT, null=True, blank=True, related_name="alerts")

    raised_at = models.DateTimeField()
    seen_at = models.DateTimeField(help_text="When its rule last held.")
    told_at = models.DateTimeField(help_text="When it was raised, or last repeated.")
    cleared_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["kind", "host", "group", "workload_class"],
                condition=models.Q(state="open"),
                nulls_distinct=False,
                name="one_open_alert",
            )
        ]

    @property
    def where(self) -> str:
        if self.group_id:
            return f"group {self.group_id} on {self.host}"
        return f"host {self.host}" if self.host_id else f"class {self.workload_class}"


class Watch(models.Model):
    """The single row that records when the fleet was last read. Whoever locks it runs the next monitoring cycle."""

    id = models.BooleanField(primary_key=True, default=True)
    read_at = models.DateTimeField()
    summed_up_at = models.DateTimeField()

    class Meta:
        verbose_name_plural = "watches"
        constraints = [models.CheckConstraint(condition=models.Q(id=True), name="one_watch")]

    def __str__(self) -> str:
        return f"Read at {self.read_at}"


class Scope(models.TextChoices):
    CLASS = "class"
    HOST = "host"
    GROUP = "group"
    ROUTE = "route"


class Reading(models.Model):
    """The metrics of one class, host, group or route over a few seconds, or their summary over a minute."""

    scope = models.CharField(max_length=8, choices=Scope)
    subject = models.CharField(max_length=63, help_text="Its name; a group's number.")
    is_summary = models.BooleanField(default=False)
    at = models.DateTimeField(help_text="The end of its span.")
    span_s = models.FloatField()
    levels = models.JSONField(default=dict, help_text="How things stood; in a summary, the medians.")
    counts = models.JSONField(default=dict, help_text="What happened during its span.")
    phases = models.JSONField(default=dict, help_text="For each phase, how many attempts took how long.")

    class Meta:
        indexes = [
            models.Index(fields=["is_summary", "at"], name="reading_by_time"),
            models.Index(fields=["scope", "subject", "is_summary", "at"], name="reading_of_subject"),
        ]

    def __str__(self) -> str:
        return f"{self.scope} {self.subject} at {self.at}"


class Total(models.Model):
    """A fleet-wide counter. It is stored so that every web process gives Prometheus the same value."""

    pk = models.CompositePrimaryKey("scope", "subject", "name")
    scope = models.CharField(max_length=8, choices=Scope)
    subject = models.CharField(max_length=63)
    name = models.CharField(max_length=100, help_text="As in `admitted`, or `failed:timeout`.")
    value = models.FloatField()
    unread = models.FloatField(help_text="The part that no reading has yet.")

    def __str__(self) -> str:
        return f"{self.name} of {self.scope} {self.subject}"
