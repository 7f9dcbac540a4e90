"""Models for device profiles and their approvals."""

import dataclasses

from django.conf import settings
from django.db import models
from django.db.models import Q, UniqueConstraint
from django.db.models.functions import Now

from apps.core.models import NamedModel
from apps.jobspec.attempt import DeviceProfile


class Profile(NamedModel):
    locale = models.CharField(max_length=35, default=DeviceProfile.locale)
    timezone = models.CharField(max_length=64, default=DeviceProfile.timezone)
    width = models.PositiveIntegerField(default=DeviceProfile.width)
    height = models.PositiveIntegerField(default=DeviceProfile.height)
    scale = models.FloatField(default=DeviceProfile.scale)
    color_scheme = models.CharField(max_length=16, default=DeviceProfile.color_scheme)
    user_agent = models.CharField(max_length=500, blank=True)
    latitude = models.FloatField(null=True, blank=True)
    longitude = models.FloatField(null=True, blank=True)
    mobile = models.BooleanField(default=DeviceProfile.mobile)
    touch = models.BooleanField(default=DeviceProfile.touch)

    def device(self) -> DeviceProfile:
        return DeviceProfile(**{field.name: getattr(self, field.name) for field in dataclasses.fields(DeviceProfile)})


class ProfileApproval(models.Model):
    """An approval that is in force until `ended_at`. An ended one is kept as a record, and never reactivated."""

    profile = models.ForeignKey(Profile, models.CASCADE, related_name="approvals")
    workload_class = models.ForeignKey("policies.WorkloadClass", models.CASCADE, related_name="approvals")
    region = models.ForeignKey("policies.Region", models.CASCADE, related_name="+")
    release = models.ForeignKey("policies.Release", models.PROTECT, related_name="+")
    approved_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    approved_at = models.DateTimeField(db_default=Now())
    ended_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+")
    ended_at = models.DateTimeField(null=True, blank=True)
    end_reason = models.CharField(max_length=32, blank=True, help_text="`revoked` or `profile_edited`.")

    class Meta:
        constraints = [
            UniqueConstraint(
                fields=["profile", "workload_class", "region", "release"],
                condition=Q(ended_at=None),
                name="one_approval_in_force",
            )
        ]

    def __str__(self) -> str:
        return f"{self.profile} for {self.workload_class} in {self.region} on {self.release}"
