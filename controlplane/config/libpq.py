"""Remove libpq's PG* environment variables, which a shell may have set for another database."""

import os

_HARMLESS = {"PGCONNECT_TIMEOUT"}


def clear_environment(*, embedded: bool) -> None:
    """Remove them for this process and its children, since no connection option can override PGSERVICE."""
    os.environ.pop("PGHOSTADDR", None)  # it overrides a connection's host, even a socket
    if embedded:
        for name in [name for name in os.environ if name.startswith("PG") and name not in _HARMLESS]:
            del os.environ[name]
