"""Models for limits, and for the breaches, restraints and peaks that change what a host runs."""

from django.db import models
from django.db.models.functions import Now

from apps.core.states import Colour, State
from apps.fleet.models.hosts import Host
from apps.policies.models import Region, Release, WorkloadClass


class LimitBasis(State):
    PROVISIONAL = "provisional", Colour.WARNING, "Provisional"
    APPROVED = "approved", Colour.SUCCESS, "Approved"
    STALE = "stale", Colour.WARNING, "Stale"
    TRIAL = "trial", Colour.INFO, "Trial"


class MarginAction(models.TextChoices):
    """What happens on a host whose available memory falls below a limit's emergency threshold."""

    REDUCE = "reduce", "Reduce admission"
    DIVERT = "divert", "Divert the class to another host"
    DRAIN = "drain", "Drain the host"


class Limit(models.Model):
    """How many jobs of a class may run on hosts of one shape. A row can only be lowered; a raise is a new row."""

    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="limit_rows", verbose_name="class")
    region = models.ForeignKey(Region, models.PROTECT, related_name="+")
    release = models.ForeignKey(Release, models.PROTECT, related_name="+")
    shape = models.CharField(max_length=160, blank=True, help_text="Empty where a provisional limit was lowered.")
    basis = models.CharField(max_length=16, choices=LimitBasis)

    per_host = models.PositiveIntegerField()
    per_group = models.PositiveIntegerField()
    carried = models.PositiveIntegerField(null=True, help_text="Each job takes one part in this many of a host.")
    ceiling = models.PositiveIntegerField(null=True, blank=True, help_text="Jobs at once in the whole fleet.")
    emergency_memory = models.FloatField(help_text="The margin is lost when less than this share is available.")
    on_margin_lost = models.CharField(max_length=16, choices=MarginAction)

    created_at = models.DateTimeField(db_default=Now())
    ended_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["workload_class", "region", "release", "shape"],
                condition=models.Q(ended_at=None),
                name="one_limit_in_force",
            ),
            models.CheckConstraint(
                condition=models.Q(per_group__gte=1, per_host__gte=models.F("per_group")), name="limit_is_whole"
            ),
        ]

    def __str__(self) -> str:
        return f"{self.per_host} of {self.workload_class}"


class Breach(models.Model):
    """A period in which a host is below a limit's memory threshold, and the limit's action applies."""

    host = models.ForeignKey(Host, models.PROTECT, related_name="breaches")
    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="+")
    action = models.CharField(max_length=16, choices=MarginAction)
    is_diverted = models.BooleanField(default=False, help_text="Another host can take the class.")
    began_at = models.DateTimeField(db_default=Now())
    short_at = models.DateTimeField(db_default=Now(), help_text="When the margin was last seen lost.")
    ended_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        verbose_name_plural = "breaches"
        constraints = [
            models.UniqueConstraint(
                fields=["host", "workload_class"], condition=models.Q(ended_at=None), name="one_open_breach"
            )
        ]

    def __str__(self) -> str:
        return f"{self.workload_class} on {self.host}"


class Level(State):
    """How far an incident holds a host or a class back."""

    RATIONED = "rationed", Colour.WARNING, "Takes only jobs that can start soon"
    REDUCED = "reduced", Colour.WARNING, "At half its limit"
    STOPPED = "stopped", Colour.DANGER, "Takes no new jobs"
    OUT = "out", Colour.DANGER, "Out of rotation"


class Restraint(models.Model):
    """An incident's restriction on a host or a class. It is separate from their modes, so `resume` does not lift it."""

    incident_id = models.BigIntegerField(primary_key=True)
    host = models.ForeignKey(Host, models.CASCADE, null=True, related_name="restraints")
    workload_class = models.ForeignKey(WorkloadClass, models.CASCADE, null=True, related_name="restraints")
    level = models.CharField(max_length=16, choices=Level)

    def __str__(self) -> str:
        return f"{self.host or self.workload_class}: {self.level}"


class Peak(models.Model):
    """A time at which a class expects a high rate. Hosts have its groups open from `warm_from`."""

    workload_class = models.ForeignKey(WorkloadClass, models.CASCADE, related_name="peaks", verbose_name="class")
    region = models.ForeignKey(Region, models.CASCADE, related_name="+")
    rate = models.FloatField(help_text="Jobs a second.")
    provisioning_s = models.FloatField(default=0, help_text="How long a new host takes to exist, before it joins.")
    warm_from = models.DateTimeField()
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Peak {self.pk}"
