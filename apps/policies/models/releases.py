"""Models for browser releases, and for the state of each release for a class in a region."""

from typing import Any

from django.db import models
from django.db.models import Q, UniqueConstraint
from django.db.models.functions import Coalesce, Now

from apps.core.models import NamedModel
from apps.core.states import Colour, State


class ReleaseState(State):
    CANDIDATE = "candidate", Colour.INFO, "Candidate"
    CANARY = "canary", Colour.WARNING, "Canary"
    ACTIVE = "active", Colour.SUCCESS, "Active"
    RETIRED = "retired", Colour.NEUTRAL, "Retired"
    ROLLED_BACK = "rolled_back", Colour.DANGER, "Rolled back"


class ReleaseManager(models.Manager["Release"]):
    def default(self) -> "Release | None":
        return self.filter(is_default=True).first()

    def active_id(self, workload_class: Any, region: Any) -> Coalesce:
        """Return an expression for the id of the class's active release in the region, or else the default's."""
        own = ClassRelease.objects.filter(workload_class=workload_class, region=region, state=ReleaseState.ACTIVE)
        return Coalesce(own.values("release")[:1], self.filter(is_default=True).values("pk")[:1])

    def active_for(self, workload_class: Any, region: Any) -> "Release | None":
        return self.filter(pk=self.active_id(workload_class, region)).first()


class Release(NamedModel):
    version = models.CharField(max_length=40)
    digest = models.CharField(max_length=128, help_text="Of the browser's build.")
    options = models.JSONField(default=list, blank=True, help_text="What its browser is launched with.")
    os_image = models.CharField("OS image", max_length=200, help_text="Where the build was first seen.")
    state = models.CharField(max_length=16, choices=ReleaseState, help_text="The furthest that any class is with it.")
    is_default = models.BooleanField(default=False, help_text="A new class begins on it.")
    created_at = models.DateTimeField(db_default=Now())

    objects = ReleaseManager()

    class Meta:
        constraints = [
            UniqueConstraint(fields=["is_default"], condition=Q(is_default=True), name="one_default_release")
        ]


class ClassRelease(models.Model):
    """The state of one release for one class in one region. A class with no active row uses the default release."""

    workload_class = models.ForeignKey("policies.WorkloadClass", models.CASCADE, related_name="releases")
    region = models.ForeignKey("policies.Region", models.CASCADE, related_name="+")
    release = models.ForeignKey(Release, models.PROTECT, related_name="uses")
    state = models.CharField(max_length=16, choices=ReleaseState)
    canary_hosts = models.JSONField(default=list, help_text="The ids of the hosts that give a canary one group each.")
    since = models.DateTimeField(db_default=Now())
    rolled_back_at = models.DateTimeField(null=True, blank=True, help_text="Evidence from before this is stale.")

    class Meta:
        constraints = [
            UniqueConstraint(fields=["workload_class", "region", "release"], name="one_standing_per_release"),
            UniqueConstraint(
                fields=["workload_class", "region", "state"],
                condition=Q(state__in=["active", "canary"]),
                name="one_active_and_one_canary",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.release} for {self.workload_class} in {self.region}"
