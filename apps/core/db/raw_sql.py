"""Hand-written SQL. A queryset, even a raw one, takes longer to build than the database takes to answer it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

from django.db import DEFAULT_DB_ALIAS, connection, models

M = TypeVar("M", bound=models.Model)
Params = Sequence[Any] | Mapping[str, Any] | None


def fetch_all(statement: str, params: Params = None) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        rows: list[tuple[Any, ...]] = cursor.fetchall()
    return rows


def fetch_value(statement: str, params: Params = None) -> Any:
    """Of a statement that gives one row of one column."""
    [(only,)] = fetch_all(statement, params)
    return only


def execute(statement: str, params: Params = None) -> int:
    """Says how many rows it changed."""
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return int(cursor.rowcount)


class ModelColumns(Generic[M]):
    """A model's columns: as text for a statement, and as the way from its answer to an instance."""

    def __init__(
        self, model: type[M], alias: str, *, only: Collection[str] = (), without: Collection[str] = ()
    ) -> None:
        """A field that is left out is deferred, so it is still read if someone asks for it."""
        fields = [it for it in model._meta.concrete_fields if it.name not in without and (not only or it.name in only)]
        self._model, self._names = model, [it.attname for it in fields]
        self._text = ", ".join(f'{alias}."{it.column}"' for it in fields)
        self._converters = [(at, it.from_db_value) for at, it in enumerate(fields) if hasattr(it, "from_db_value")]

    def __str__(self) -> str:
        return self._text

    def read(self, row: Iterator[Any]) -> M:
        """Takes its own values from the row, and leaves the rest."""
        values = list(islice(row, len(self._names)))
        for at, convert in self._converters:
            values[at] = convert(values[at], None, None)
        return self._model.from_db(DEFAULT_DB_ALIAS, self._names, values)


def to_db_value(model: type[models.Model], field: str, given: Any) -> Any:
    """The value as a parameter for that field's column."""
    column: Any = model._meta.get_field(field)
    return column.get_db_prep_save(given, connection)
