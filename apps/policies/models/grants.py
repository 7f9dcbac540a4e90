"""Models for the roles of users and of single sign-on groups."""

from django.conf import settings
from django.db import models

from apps.core.fields import name_field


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
            models.UniqueConstraint(
                fields=["user", "role"], condition=models.Q(workload_class=None), name="one_grant_of_a_role"
            ),
            models.UniqueConstraint(fields=["user", "workload_class"], name="one_grant_for_a_class"),
            models.CheckConstraint(
                condition=models.Q(role="submitter", workload_class__isnull=False)
                | (~models.Q(role="submitter") & models.Q(workload_class=None)),
                name="only_submitters_are_per_class",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.user} as {self.role}"


class ProviderGroup(models.Model):
    """The roles that a single sign-on group gives. Its members get them as ordinary grants."""

    name = name_field()
    value = models.CharField(max_length=1000, help_text="The group as the provider sends it.")
    roles = models.JSONField(default=list)
    submits_to = models.ManyToManyField("policies.WorkloadClass", related_name="provider_groups")

    def __str__(self) -> str:
        return self.name
