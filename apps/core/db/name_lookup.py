"""Look up rows by the names that users type."""

import difflib
import re
from typing import TypeVar

from django.db.models import Model, QuerySet

from apps.core.errors import Invalid

M = TypeVar("M", bound=Model)


def is_storable(name: str) -> bool:
    """Return false if the text has a NUL or a lone surrogate, which PostgreSQL refuses."""
    return not re.search("[\0\ud800-\udfff]", name)


def get_name_field(model: type[Model]) -> str:
    return getattr(model, "USERNAME_FIELD", "name")


def get_by_name(rows: QuerySet[M], name: str, *place: str | int) -> M:
    """Return the row with this name, or raise Invalid for the field at `place`, suggesting the closest name."""
    if is_storable(name) and (matches := list(rows.filter(**{get_name_field(rows.model): name})[:1])):
        return matches[0]
    raise build_unknown_name_error(rows, name, *place)


def build_unknown_name_error(rows: QuerySet[M], name: str, *place: str | int) -> Invalid:
    nearest = difflib.get_close_matches(name[:150], rows.values_list(get_name_field(rows.model), flat=True)[:1000], n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return Invalid(f"There is no {rows.model._meta.verbose_name} named {name[:150]!r}.{hint}", *place)
