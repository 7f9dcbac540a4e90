"""Custom model fields. Migrations import this module, so its path must not change."""

import json
from typing import Any

from django.core.validators import RegexValidator
from django.db import models

from apps.core import encryption

NAME_PATTERN = r"^[^\W_][\w.-]{0,62}\Z"
validate_name = RegexValidator(
    NAME_PATTERN, "A name is up to 63 letters, digits, dots, dashes and underscores, and starts with a letter or digit."
)


class ExactJSONField(models.Field):
    """JSON stored as text, for data from users and pages: jsonb refuses NUL and lone surrogates, and reorders keys."""

    def db_type(self, connection: Any) -> str:
        return "text"

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else json.dumps(value, allow_nan=False, separators=(",", ":"))

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> Any:
        return None if value is None else json.loads(value)


class Undecryptable(dict[str, Any]):
    """A placeholder for an EncryptedJSONField value whose key is lost, so that its row still loads and can be fixed.

    It is not a valid job or login, so any attempt to use it is refused. Saving the row keeps the stored bytes.
    """

    def __init__(self, encrypted: bytes, error: encryption.CannotDecrypt) -> None:
        super().__init__({error.code: str(error)})
        self.encrypted, self.error = encrypted, error


class EncryptedJSONField(models.Field):
    """A JSON object that is stored encrypted with the system's newest key. It can be filtered only by `isnull`."""

    def __init__(self, *args: Any, place: str, **kwargs: Any) -> None:
        """Stored values are bound to `place`, so it can never change."""
        self.place = place
        super().__init__(*args, **kwargs)

    def deconstruct(self) -> Any:
        name, path, args, kwargs = super().deconstruct()
        return name, path, args, kwargs | {"place": self.place}

    def get_internal_type(self) -> str:
        return "BinaryField"

    def get_prep_value(self, value: dict[str, Any] | None) -> bytes | None:
        if isinstance(value, Undecryptable):
            return value.encrypted
        return None if value is None else encryption.encrypt(json.dumps(value, allow_nan=False), self.place)

    def from_db_value(self, value: bytes | None, expression: Any, connection: Any) -> Any:
        if value is None:
            return None
        try:
            return json.loads(encryption.decrypt(value, self.place))
        except encryption.CannotDecrypt as error:
            return Undecryptable(value, error)
