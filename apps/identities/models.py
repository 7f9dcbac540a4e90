"""Identities, and their encrypted sessions, secrets and client certificates."""

from django.db import models
from django.db.models.functions import Now

from apps.core.models import NamedModel
from apps.core.states import Colour, State
from apps.policies.models import Profile, Region, WorkloadClass


class Identity(NamedModel):
    """One authorised account. Its class never changes, since that would hand the login to other people."""

    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="identities", verbose_name="class")
    overruns = models.PositiveIntegerField(default=0, help_text="Jobs stopped or fenced while they held it.")
    generation = models.PositiveIntegerField(default=0, help_text="Rises each time that sessions are forgotten.")
    open_logins = models.PositiveSmallIntegerField(default=0, help_text="Sent in a row, with no sign of acceptance.")
    needs_login = models.BooleanField(default=False, help_text="A login has failed, and no job tries another.")

    class Meta:
        verbose_name_plural = "identities"


class SessionState(State):
    SAVED = "saved", Colour.SUCCESS, "Saved"
    UNCERTAIN = "uncertain", Colour.WARNING, "Uncertain"


class StoredSession(models.Model):
    """An identity's storage under one profile in one region. Another profile or region starts a new one."""

    identity = models.ForeignKey(Identity, models.CASCADE, related_name="sessions")
    profile = models.ForeignKey(Profile, models.PROTECT, related_name="+")
    region = models.ForeignKey(Region, models.PROTECT, related_name="+")
    sealed = models.BinaryField()
    state = models.CharField(max_length=16, choices=SessionState, default=SessionState.SAVED)
    saved_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [models.UniqueConstraint(fields=["identity", "profile", "region"], name="one_stored_session")]

    def __str__(self) -> str:
        return f"{self.identity} as {self.profile} in {self.region}"

    @property
    def seal_place(self) -> str:
        return f"session of identity {self.identity_id}, profile {self.profile_id}, region {self.region_id}"


class Secret(models.Model):
    identity = models.ForeignKey(Identity, models.CASCADE, related_name="secrets")
    key = models.CharField(max_length=63)
    sealed = models.BinaryField()
    set_at = models.DateTimeField(db_default=Now())
    totp_used_until = models.DateTimeField(
        null=True, blank=True, help_text="When the last one-time code that was made from this secret expires."
    )

    class Meta:
        constraints = [models.UniqueConstraint(fields=["identity", "key"], name="one_secret_per_key")]

    def __str__(self) -> str:
        return self.key

    @property
    def seal_place(self) -> str:
        return f"secret {self.key} of identity {self.identity_id}"


class StoredCertificate(models.Model):
    """The client certificate that an identity offers to one origin. A certificate has a row for each of its origins."""

    identity = models.ForeignKey(Identity, models.CASCADE, related_name="certificates")
    origin = models.TextField()
    sealed = models.BinaryField(help_text="The certificate chain and the private key.")
    subject = models.TextField()
    issuer = models.TextField()
    fingerprint = models.CharField(max_length=64, help_text="The certificate's SHA-256 digest, in hexadecimal.")
    expires_at = models.DateTimeField()
    set_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [models.UniqueConstraint(fields=["identity", "origin"], name="one_certificate_per_origin")]

    def __str__(self) -> str:
        return f"{self.identity} for {self.origin}"

    @property
    def seal_place(self) -> str:
        return f"client certificate of identity {self.identity_id} for {self.origin}"
