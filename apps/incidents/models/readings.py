"""Models for stored metrics: readings, running totals and the monitor's lock row."""

from django.db import models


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
