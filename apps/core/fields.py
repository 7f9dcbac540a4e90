import json
from typing import Any

from django.core.validators import RegexValidator
from django.db import models

NAME_PATTERN = r"^[^\W_][\w.-]{0,62}\Z"
validate_name = RegexValidator(
    NAME_PATTERN, "A name is up to 63 letters, digits, dots, dashes and underscores, and starts with a letter or digit."
)


def name_field() -> "models.CharField[str, str]":
    return models.CharField(max_length=63, unique=True, validators=[validate_name])


class ExactJSONField(models.Field):
    """JSON kept as text, for what users and pages write: jsonb refuses NUL and lone surrogates, and reorders keys."""

    def db_type(self, connection: Any) -> str:
        return "text"

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else json.dumps(value, allow_nan=False, separators=(",", ":"))

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> Any:
        return None if value is None else json.loads(value)
