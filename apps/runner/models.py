"""The table through which hosts take turns at periodic tasks."""

from django.db import models


class Turn(models.Model):
    """When a periodic task that one host runs for the whole fleet is next due. `chore` is the task's name."""

    chore = models.CharField(max_length=200, primary_key=True)
    due_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.chore
