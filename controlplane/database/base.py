"""The `DatabaseWrapper` that Django loads for this backend."""

import select
from types import SimpleNamespace
from typing import Any

import psycopg
from django.db.backends.postgresql import base

from apps.core.db.connections import Connection, ReadOnlyServer, found_read_only_server


def _was_closed_by_server(idle: Connection) -> bool:
    """Return true if an idle connection is readable, which means that the server has closed it."""
    poller = select.poll()
    poller.register(idle.fileno(), select.POLLIN)
    return bool(poller.poll(0))


class DatabaseWrapper(base.DatabaseWrapper):
    # Django has no setting for the class of a connection: it calls the driver's `connect`.
    Database = SimpleNamespace(**vars(psycopg) | {"connect": Connection.connect})

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        pool: Any = self.pool  # type: ignore[attr-defined]
        if not pool:
            return super().get_new_connection(conn_params)
        while True:
            # The pool connects on its own threads, and would report only a timeout to the request.
            if found_read_only_server() and not pool.get_stats()["pool_available"]:
                raise ReadOnlyServer
            try:
                connection = super().get_new_connection(conn_params)
            except psycopg.OperationalError:
                if found_read_only_server():
                    raise ReadOnlyServer from None
                raise
            if not _was_closed_by_server(connection):
                return connection
            connection.close()
            pool.putconn(connection)
