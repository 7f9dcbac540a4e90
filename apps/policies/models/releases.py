from django.db import models
from django.db.models.functions import Now

from apps.core.fields import name_field
from apps.core.states import Colour, State


class ReleaseState(State):
    CANDIDATE = "candidate", Colour.INFO, "Candidate"
    ACTIVE = "active", Colour.SUCCESS, "Active"


class Release(models.Model):
    name = name_field()
    version = models.CharField(max_length=40)
    digest = models.CharField(max_length=128, unique=True, help_text="Of the browser's build.")
    os_image = models.CharField("OS image", max_length=200, help_text="Where the build was first seen.")
    state = models.CharField(max_length=16, choices=ReleaseState)
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["state"], condition=models.Q(state="active"), name="one_active_release")
        ]

    def __str__(self) -> str:
        return self.name
