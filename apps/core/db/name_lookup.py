"""Finding things by the names that users type."""

import difflib
import re
from typing import TypeVar

from django.db.models import Model, QuerySet

from apps.core.errors import Invalid

M = TypeVar("M", bound=Model)


def is_storable(name: str) -> bool:
    """PostgreSQL takes neither NUL nor a lone surrogate, and no name has one."""
    return not re.search("[\0\ud800-\udfff]", name)


def get_by_name(rows: QuerySet[M], name: str, *place: str | int, field: str = "name") -> M:
    """The row of that name, or a refusal at `place` with the nearest name."""
    if is_storable(name) and (found := list(rows.filter(**{field: name})[:1])):
        return found[0]
    raise build_unknown_name_error(rows, name, *place, field=field)


def build_unknown_name_error(rows: QuerySet[M], name: str, *place: str | int, field: str = "name") -> Invalid:
    nearest = difflib.get_close_matches(name[:150], rows.values_list(field, flat=True)[:1000], n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return Invalid(f"There is no {rows.model._meta.verbose_name} named {name[:150]!r}.{hint}", *place)
