"""Models for events, accounts and tokens, and for the keys and storage that the fleet shares."""

import uuid
from datetime import timedelta

from django.conf import settings
from django.db import models
from django.db.models.functions import Now
from django.utils.text import capfirst

from apps.core.fields import validate_name


class NamedModel(models.Model):
    """An abstract base for the rows that users refer to by a unique name."""

    name = models.CharField(max_length=63, unique=True, validators=[validate_name])

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name


class NumberedModel(models.Model):
    """An abstract base for the rows that users refer to by id, as in "Incident 7"."""

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{capfirst(self._meta.verbose_name)} {self.pk}"


class Event(models.Model):
    """An entry in the event log. It holds ids, states and numbers: never page content, a URL's query or a secret."""

    at = models.DateTimeField(db_default=Now())
    kind = models.CharField(max_length=64, help_text="The subject's type and what happened, as in `job.succeeded`.")
    subject = models.CharField(max_length=150, help_text="The subject's name, or its id if it has none.")
    actor = models.CharField(max_length=150, blank=True, help_text="The user who did it; empty if Loadline did.")
    data = models.JSONField(default=dict)

    class Meta:
        indexes = [
            models.Index(fields=["subject", "id"], name="event_by_subject"),
            models.Index(fields=["kind", "id"], name="event_by_kind"),
            models.Index(fields=["id"], condition=~models.Q(actor=""), name="event_by_people"),
        ]

    def __str__(self) -> str:
        return f"{self.kind} {self.subject}"


class EventReader(models.TextChoices):
    """The consumers that must process every event exactly once."""

    SIGNALS = "signals"
    NOTIFICATIONS = "notifications"


class Unread(models.Model):
    """An outbox row: an event that a reader has not processed. Ids commit out of order, so a cursor would skip some."""

    pk = models.CompositePrimaryKey("reader", "event_id")
    reader = models.CharField(max_length=16, choices=EventReader)
    event = models.ForeignKey(Event, models.DO_NOTHING, related_name="+", db_index=False, db_constraint=False)

    def __str__(self) -> str:
        return f"Event {self.event_id} for {self.reader}"


class Token(models.Model):
    """An API token. Only the digest of its secret is stored."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="tokens")
    label = models.CharField(max_length=100, blank=True)
    prefix = models.CharField(max_length=12, help_text="The first characters, to tell tokens apart.")
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(db_default=Now())
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)

    def __str__(self) -> str:
        return f"{self.prefix}…"


class ServiceAccount(models.Model):
    """Marks a user as a program."""

    user = models.OneToOneField(
        settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="service_account"
    )

    def __str__(self) -> str:
        return str(self.user)


class ProviderAccount(models.Model):
    """A user's identity at the single sign-on provider. None of the provider's tokens is stored."""

    user = models.OneToOneField(
        settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="provider_account"
    )
    issuer = models.CharField(max_length=500)
    subject = models.CharField(max_length=255)
    groups = models.JSONField(default=list, help_text="All of them, so that a new mapping needs no new sign-in.")
    confirmed_at = models.DateTimeField(null=True, blank=True, help_text="When the provider last vouched for them.")
    # The default is for a person whom a policy file names before their first sign-in.
    expires_at = models.DateTimeField(
        db_default=Now() + timedelta(days=30), help_text="When their access ends, unless they sign in again."
    )

    class Meta:
        constraints = [models.UniqueConstraint(fields=["issuer", "subject"], name="one_user_for_a_subject")]

    def __str__(self) -> str:
        return str(self.user)


class TemporaryPassword(models.Model):
    """Marks a user's password as one that Loadline generated. It expires, because its output may have been logged."""

    user = models.OneToOneField(
        settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="temporary_password"
    )
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return str(self.user)


class Installation(models.Model):
    """A singleton row with what every machine of the fleet must share. Keys are stored only as fingerprints."""

    id = models.BooleanField(primary_key=True, default=True)
    secret_key = models.CharField(max_length=64)
    keys_in_use = models.JSONField(help_text="Each encryption key that stored values may be sealed with.")
    storage_mark = models.UUIDField(default=uuid.uuid4)
    storage_is_marked = models.BooleanField(default=False)

    class Meta:
        constraints = [models.CheckConstraint(condition=models.Q(id=True), name="one_installation")]

    def __str__(self) -> str:
        return "Loadline"


class Keyring(models.Model):
    """The fingerprints of the encryption keys that a host, or web, last started with. The first key encrypts."""

    holder = models.CharField(max_length=63, primary_key=True)
    keys = models.JSONField()

    def __str__(self) -> str:
        return self.holder


class BucketAddress(models.Model):
    """The digest of an endpoint, bucket and prefix at which this system's storage marker has been seen."""

    digest = models.CharField(max_length=64, primary_key=True)

    def __str__(self) -> str:
        return self.digest


class PendingDeletion(models.Model):
    """A stored file whose row has been deleted, and which has yet to be deleted from the storage."""

    key = models.CharField(max_length=100, primary_key=True)
    due_at = models.DateTimeField(db_default=Now())
    failures = models.PositiveIntegerField(db_default=0)

    class Meta:
        indexes = [models.Index(fields=["failures", "due_at"], name="deletion_in_order")]

    def __str__(self) -> str:
        return self.key


class BucketCleanup(models.Model):
    """The progress of one daily task on the S3 bucket, such as aborting interrupted uploads."""

    task = models.CharField(max_length=32, primary_key=True)
    due_at = models.DateTimeField(db_default=Now())
    cursor = models.TextField(blank=True, help_text="The object key after which an unfinished run continues.")
    missing_permission = models.CharField(max_length=64, blank=True, help_text="What S3 refused in the latest run.")

    def __str__(self) -> str:
        return self.task
