"""Field types and base models for policy entries, and the flat form in which entries are compared."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, model_validator

from apps.core.fields import NAME_PATTERN, validate_name
from apps.jobspec.base import Model

FlatValues = dict[str, Any]
"""An entry's fields by their paths, such as `queue.max_jobs`."""

MASK = "***"
"""Shown in place of a credential. When it is sent back, the stored value is kept."""


class NumberWithText:
    """A number from a policy file, with its source text. As a name, 156.10 differs from 156.1."""

    text: str


def as_text(value: Any) -> Any:
    if isinstance(value, NumberWithText):
        return value.text
    return str(value) if type(value) is int else value


def as_name(value: Any) -> str:
    return unicodedata.normalize("NFC", text) if isinstance(text := as_text(value), str) else ""


def _validate_single_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("Must be one line of printable text.")
    return unicodedata.normalize("NFC", text)


def _validate_name(text: str) -> str:
    if not re.match(NAME_PATTERN, text):
        raise ValueError(validate_name.message)
    return text


def _validate_user_name(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)  # as the login form does
    if not re.fullmatch(r"[^\W_][\w.@+-]{0,149}", text):
        raise ValueError("A user's name is up to 150 letters, digits and . @ + - _, and starts with a letter or digit.")
    return text


SingleLine = Annotated[str, BeforeValidator(as_text), AfterValidator(_validate_single_line)]
Name = Annotated[SingleLine, AfterValidator(_validate_name)]
UserName = Annotated[SingleLine, AfterValidator(_validate_user_name)]


def deduplicate(items: list[str]) -> list[str]:
    return list(dict.fromkeys(items))


class FieldGroup(Model):
    """An entry, or a nested group of its fields. A null resets a field to its default."""

    never_null: ClassVar[set[str]] = set()
    """Fields that refer to another entry, which an accidental null must not replace with the default one."""

    @model_validator(mode="before")
    @classmethod
    def _nulls_are_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for name, field in cls.model_fields.items():
            if name in data and data[name] is None and not field.is_required() and name not in cls.never_null:
                default = field.get_default(call_default_factory=True)
                data[name] = default.model_dump() if isinstance(default, FieldGroup) else default
        return data

    def flatten(self, *, only_provided: bool = False) -> FlatValues:
        values: FlatValues = {}
        for name, field in type(self).model_fields.items():
            if only_provided and name not in self.model_fields_set:
                continue
            if isinstance(value := getattr(self, name), FieldGroup):
                nested = value.flatten(only_provided=only_provided)
                values |= {f"{name}.{path}": inner for path, inner in nested.items()}
            else:
                values[field.alias or name] = value
        return values


class PolicyEntry(FieldGroup):
    name: Name


def unflatten(values: Mapping[str, Any]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for path, value in values.items():
        group, _, name = path.rpartition(".")
        (entry.setdefault(group, {}) if group else entry)[name] = value
    return entry
