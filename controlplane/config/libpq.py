"""libpq fills in a connection from PG* variables, which a shell may hold for the sake of another database."""

import os

_HARMLESS = {"PGCONNECT_TIMEOUT"}


def clear_environment(*, embedded: bool) -> None:
    """For this process and its children, since no option of a connection can undo PGSERVICE."""
    os.environ.pop("PGHOSTADDR", None)  # it outranks a connection's own host, even a socket
    if embedded:
        for name in [name for name in os.environ if name.startswith("PG") and name not in _HARMLESS]:
            del os.environ[name]
