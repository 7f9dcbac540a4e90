"""Subscriptions, signing secrets, receivers, deliveries and lanes."""

import uuid

from django.conf import settings
from django.db import models
from django.db.models import F, Q
from django.db.models.functions import Now

from apps.core import encryption
from apps.core.models import NamedModel, NumberedModel
from apps.core.states import Colour, State
from apps.jobs.models import Job
from apps.policies.models import Route, WorkloadClass


class Channel(models.TextChoices):
    WEBHOOK = "webhook"
    SLACK = "slack"
    EMAIL = "email", "E-mail"


class Subscription(NamedModel):
    events = models.JSONField(default=list, help_text="Kinds of event, or their beginnings with `*`.")
    channel = models.CharField(max_length=16, choices=Channel)
    address = models.CharField(max_length=300, help_text="The e-mail address, or the URL's origin.")
    sealed_url = models.BinaryField(null=True)
    sealed_secret = models.BinaryField(null=True)
    route = models.ForeignKey(Route, models.PROTECT, related_name="subscriptions")
    enabled = models.BooleanField(default=True)
    disabled_by_restore = models.BooleanField(default=False, help_text="A restore disabled it, and no admin did.")

    @property
    def seal_place(self) -> str:
        return f"URL or secret of subscription {self.name}"

    @property
    def class_names(self) -> list[str]:
        return sorted(choice.workload_class.name for choice in self.choices.all())

    def url(self) -> str:
        return encryption.decrypt(self.sealed_url, self.seal_place) if self.sealed_url else ""

    def secret(self) -> str:
        return encryption.decrypt(self.sealed_secret, self.seal_place) if self.sealed_secret else ""


class ClassChoice(models.Model):
    """A class that a subscription is limited to. The class is protected, since no choices means every class."""

    subscription = models.ForeignKey(Subscription, models.CASCADE, related_name="choices")
    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="+")

    class Meta:
        verbose_name = "subscription"

    def __str__(self) -> str:
        return self.subscription.name


class SubmitterSecret(models.Model):
    """The secret that signs deliveries to the webhooks of one user's jobs."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    sealed = models.BinaryField()

    def __str__(self) -> str:
        return self.seal_place

    @property
    def seal_place(self) -> str:
        return f"webhook secret of user {self.user_id}"


class PreviousSecret(models.Model):
    """A replaced signing secret of a subscription or a submitter. It signs beside the current one until it expires."""

    subscription = models.ForeignKey(Subscription, models.CASCADE, null=True, related_name="previous_secrets")
    submitter = models.ForeignKey(SubmitterSecret, models.CASCADE, null=True, related_name="previous_secrets")
    sealed = models.BinaryField()
    expires_at = models.DateTimeField()

    class Meta:
        constraints = [
            models.CheckConstraint(
                condition=Q(subscription=None) ^ Q(submitter=None), name="previous_secret_has_one_owner"
            )
        ]

    def __str__(self) -> str:
        return f"previous {self.seal_place}"

    @property
    def seal_place(self) -> str:
        """The same as the current secret's, so that the encrypted value moves here unchanged."""
        owner = self.subscription or self.submitter
        assert owner
        return owner.seal_place


class FailureReason(models.TextChoices):
    """Why a receiver is failing. A value that `Reason` also has means that a delivery was given up for it."""

    DENIED = "destination_denied", "Its route does not allow the destination"
    REFUSED = "refused", "The receiver refused a delivery"
    TOO_OLD = "too_old", "A delivery could not be made within a day"
    BACKLOG_FULL = "backlog_full", "Deliveries were dropped from its full backlog"
    RETRYING = "retrying", "Deliveries fail and are being retried"
    DELAYED = "delayed", "Deliveries have waited for more than 10 minutes"
    CANNOT_DECRYPT = "cannot_decrypt", "Its URL, secret or proxy cannot be decrypted"
    NO_MAIL_SERVER = "no_mail_server", "No mail server is configured"
    ACCESS_EXPIRED = "access_expired", "The access of the person at its address has expired"
    RESTORED = "restored", "It was disabled when the system was restored from a backup"


class Receiver(models.Model):
    """The unit whose failures are tracked: a subscription, or one class's job webhooks at one origin."""

    subscription = models.OneToOneField(Subscription, models.CASCADE, null=True, related_name="receiver")
    origin = models.TextField(blank=True, help_text="With the class's name after it.")
    dealt = models.PositiveBigIntegerField(default=0, help_text="Its deliveries so far, which picks the next lane.")
    is_answering = models.BooleanField(default=False, help_text="Until it is, it gets one delivery at a time.")
    failures = models.PositiveIntegerField(default=0, help_text="In a row.")
    aside_until = models.DateTimeField(db_default=Now())
    failing_since = models.DateTimeField(null=True, help_text="Only a successful delivery clears it.")
    failure_reason = models.CharField(max_length=32, choices=FailureReason, blank=True)
    last_error = models.TextField(blank=True)
    failure_announced = models.BooleanField(default=False, help_text="The other subscriptions have been told.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["origin"], condition=Q(subscription=None), name="one_origin")]

    def __str__(self) -> str:
        """Omit the origin, which is part of a job's content."""
        return self.subscription.name if self.subscription else "job webhooks"


class DeliveryState(State):
    WAITING = "waiting", Colour.INFO, "Waiting"
    DELIVERED = "delivered", Colour.SUCCESS, "Delivered"
    GIVEN_UP = "given_up", Colour.DANGER, "Given up"


class Reason(models.TextChoices):
    """Why a delivery was given up."""

    DENIED = "destination_denied", "The route does not reach it"
    REFUSED = "refused", "The receiver refused it"
    TOO_OLD = "too_old", "It could not be delivered in time"
    BACKLOG_FULL = "backlog_full", "The backlog was full"
    DISABLED = "disabled", "The subscription was disabled"
    RESTORED = "restored", "The system was restored from a backup"


class Delivery(NumberedModel):
    """One event for one receiver. It stays `waiting` while it is being sent, so a crash has nothing to undo."""

    uuid = models.UUIDField(default=uuid.uuid4, editable=False)
    receiver = models.ForeignKey(Receiver, models.CASCADE, related_name="deliveries")
    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="+", db_index=False)
    """Set if it goes to the job's own webhook."""
    sealed_url = models.BinaryField(null=True, help_text="The job's webhook, until delivered.")
    """A copy, since retention may remove the job's input first."""
    kind = models.CharField(max_length=64)
    subject = models.CharField(max_length=150)
    payload = models.JSONField()
    is_urgent = models.BooleanField(default=False)
    lane = models.PositiveSmallIntegerField()

    state = models.CharField(max_length=16, choices=DeliveryState, default=DeliveryState.WAITING)
    reason = models.CharField(max_length=32, choices=Reason, blank=True)
    attempts = models.PositiveIntegerField(default=0)
    error = models.TextField(blank=True, help_text="What went wrong the last time.")
    queued_at = models.DateTimeField(db_default=Now())
    due_at = models.DateTimeField(db_default=Now())
    ended_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        verbose_name_plural = "deliveries"
        indexes = [
            models.Index(
                *("receiver", "lane", F("is_urgent").desc(), "due_at", "id"),
                condition=Q(state="waiting"),
                name="delivery_queue",
            ),
            models.Index(fields=["state", "ended_at"], condition=Q(ended_at__isnull=False), name="delivery_ended"),
        ]
        constraints = [
            models.CheckConstraint(
                condition=Q(state="waiting", ended_at=None) | (~Q(state="waiting") & Q(ended_at__isnull=False)),
                name="delivery_ended_unless_waiting",
            )
        ]

    @property
    def message_id(self) -> str:
        return f"msg_{self.uuid.hex}"

    @property
    def seal_place(self) -> str:
        return f"webhook URL of delivery {self.message_id}"

    @property
    def url(self) -> str:
        return encryption.decrypt(self.sealed_url, self.seal_place) if self.sealed_url else ""

    @url.setter
    def url(self, url: str) -> None:
        self.sealed_url = encryption.encrypt(url, self.seal_place)


class Lane(models.Model):
    number = models.PositiveSmallIntegerField(primary_key=True)
    term = models.PositiveBigIntegerField(default=0, help_text="Only the worker of this term may begin a send.")
    sends = models.PositiveBigIntegerField(default=0, help_text="So far. The last number is the lease's token.")
    last_receiver = models.PositiveBigIntegerField(default=0)
    leased_until = models.DateTimeField(db_default=Now())
    heard_at = models.DateTimeField(db_default=Now())

    def __str__(self) -> str:
        return f"Lane {self.number}"


class Term(models.Model):
    """The single row that holds the lease on running the lanes' cluster."""

    id = models.BooleanField(primary_key=True, default=True)
    number = models.PositiveBigIntegerField(default=0)
    lanes = models.PositiveSmallIntegerField(help_text="Its holder's setting, which then counts for the fleet.")
    lapses_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [models.CheckConstraint(condition=Q(id=True), name="one_term")]

    def __str__(self) -> str:
        return f"Term {self.number}"
