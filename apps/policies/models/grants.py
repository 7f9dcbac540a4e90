"""Models for the roles of users and of single sign-on groups."""

from django.conf import settings
from django.db import models
from django.db.models import CheckConstraint, Q, UniqueConstraint

from apps.core.models import NamedModel


class Role(models.TextChoices):
    """The roles that are granted. A class names its own owner, and an admin is a Django superuser."""

    VIEWER = "viewer"
    SUBMITTER = "submitter"
    APPROVER = "approver"
    OPERATOR = "operator"


class Grant(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="grants")
    role = models.CharField(max_length=16, choices=Role)
    workload_class = models.ForeignKey("policies.WorkloadClass", models.CASCADE, null=True, related_name="grants")

    class Meta:
        constraints = [
            UniqueConstraint(fields=["user", "role"], condition=Q(workload_class=None), name="one_grant_of_a_role"),
            UniqueConstraint(fields=["user", "workload_class"], name="one_grant_for_a_class"),
            CheckConstraint(
                condition=Q(role="submitter", workload_class__isnull=False)
                | (~Q(role="submitter") & Q(workload_class=None)),
                name="only_submitters_are_per_class",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.user} as {self.role}"


class ProviderGroup(NamedModel):
    """The roles that a single sign-on group gives. Its members get them as ordinary grants."""

    value = models.CharField(max_length=1000, help_text="The group as the provider sends it.")
    roles = models.JSONField(default=list)
    submits_to = models.ManyToManyField("policies.WorkloadClass", related_name="provider_groups")
