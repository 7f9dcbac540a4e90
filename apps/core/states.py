"""Lifecycle states, each with its label and colour defined once."""

from enum import StrEnum
from typing import Self

from django.db import models


class Colour(StrEnum):
    NEUTRAL = "neutral"
    INFO = "info"
    SUCCESS = "success"
    WARNING = "warning"
    DANGER = "danger"


class State(models.TextChoices):
    """Declare members as `NAME = "value", Colour.X, "Label"`."""

    colour: Colour

    def __new__(cls, value: str, colour: Colour = Colour.NEUTRAL) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.colour = colour
        return member


class Mode(State):
    """What an operator has asked of a class, a host or a group."""

    SERVING = "serving", Colour.SUCCESS, "Serving"
    PAUSED = "paused", Colour.WARNING, "Paused"
    DRAINING = "draining", Colour.WARNING, "Draining"
    RETIRED = "retired", Colour.NEUTRAL, "Retired"
