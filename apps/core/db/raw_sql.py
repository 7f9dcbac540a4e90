"""Helpers for hand-written SQL, which the hot paths use because a queryset takes longer to build than to run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

from django.db import DEFAULT_DB_ALIAS, connection, models

M = TypeVar("M", bound=models.Model)
Params = Sequence[Any] | Mapping[str, Any] | None


def fetch_all(statement: str, params: Params = None) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return list(cursor.fetchall())


def fetch_value(statement: str, params: Params = None) -> Any:
    """Return the result of a statement that yields one row with one column."""
    [(result,)] = fetch_all(statement, params)
    return result


def execute(statement: str, params: Params = None) -> int:
    """Run a statement, and return the number of rows that it affected."""
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return int(cursor.rowcount)


def execute_many(statement: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Run a statement with each row of parameters, in one round trip."""
    if len(rows) == 1:  # psycopg's pipeline mode costs more than a single statement does
        execute(statement, rows[0])
    elif rows:
        with connection.cursor() as cursor:
            cursor.executemany(statement, rows)


class ModelColumns(Generic[M]):
    """A model's column list for a SELECT, and the conversion of those columns to an instance."""

    def __init__(
        self, model: type[M], alias: str, *, only: Collection[str] = (), without: Collection[str] = ()
    ) -> None:
        """Omitted fields are deferred, so Django still loads them on access."""
        selected = (field for field in model._meta.concrete_fields if not only or field.name in only)
        fields = [field for field in selected if field.name not in without]
        self._model, self._names = model, [field.attname for field in fields]
        self._text = ", ".join(f'{alias}."{field.column}"' for field in fields)
        self._converters = [
            (index, field.from_db_value) for index, field in enumerate(fields) if hasattr(field, "from_db_value")
        ]

    def __str__(self) -> str:
        return self._text

    def read(self, row: Iterator[Any]) -> M:
        """Build an instance from the row's next values, and leave the rest in the iterator."""
        values = list(islice(row, len(self._names)))
        for index, convert in self._converters:
            values[index] = convert(values[index], None, None)
        return self._model.from_db(DEFAULT_DB_ALIAS, self._names, values)


def to_db_value(model: type[models.Model], field: str, value: Any) -> Any:
    """Convert a Python value to a query parameter for the field's column."""
    column: Any = model._meta.get_field(field)
    return column.get_db_prep_save(value, connection)
