"""Querysets that run again and again unchanged. Compiling one takes several times as long as answering it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models import QuerySet

from apps.core.db import raw_sql

Row = TypeVar("Row")


def _whole(sql: str, params: Sequence[Any]) -> str:
    """With its values written in. PostgreSQL then plans it once, and can still use a partial index."""
    whole: str = connection.ops.compose_sql(sql, params)  # type: ignore[attr-defined]
    return whole.replace("%", "%%")


class Compiled(Generic[Row]):
    """Calling it reads the rows anew. Any thread may. For the present time, the queryset must use `Now()`."""

    def __init__(self, rows: QuerySet[Any, Row]) -> None:
        self._rows = rows

    def __call__(self) -> list[Row]:
        return list(self._fixed._iterable_class(self._fixed))

    @cached_property
    def _fixed(self) -> Any:
        # Django cannot keep a compiler, so this gives a copy of the query one that has its answer ready.
        rows: Any = self._rows.all()
        compiler = rows.query.get_compiler(DEFAULT_DB_ALIAS)
        statement = _whole(*compiler.as_sql()), ()
        compiler.as_sql, compiler.connection = lambda: statement, connection
        rows.query.get_compiler = lambda *_, **__: compiler
        return rows


class ExistsQuery:
    """Whether any of the querysets has a row."""

    def __init__(self, *sets: QuerySet[Any, Any]) -> None:
        self._sets = sets

    @cached_property
    def sql(self) -> str:
        statements = (it.values("pk").order_by().query.sql_with_params() for it in self._sets)
        return " OR ".join(f"EXISTS ({_whole(*it)})" for it in statements)


def affirmed(questions: Sequence[ExistsQuery]) -> set[ExistsQuery]:
    """Those whose answer is yes. They are asked in one statement."""
    if not questions:
        return set()
    [answers] = raw_sql.fetch_all(f"SELECT {', '.join(it.sql for it in questions)}", ())
    return {it for it, answer in zip(questions, answers, strict=True) if answer}
