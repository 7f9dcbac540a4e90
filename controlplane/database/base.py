from types import SimpleNamespace

import psycopg
from django.db.backends.postgresql import base

from apps.core.connections import Connection


class DatabaseWrapper(base.DatabaseWrapper):
    # Django has no setting for the class of a connection: it calls the driver's `connect`.
    Database = SimpleNamespace(**vars(psycopg) | {"connect": Connection.connect})
