"""How many connections and requests web accepts, given its limit on open files."""

from typing import NamedTuple, Self

from apps.core.system import open_files

MAX_WAITING_REQUESTS = 6000
_OTHER_FILES = 128
"""For the database, the storage, static files and logs."""


class ConnectionLimits(NamedTuple):
    connections: int
    requests: int
    """In progress, including open WebSockets. The rest of the connections are left for the probes and for refusals."""
    waiting_requests: int
    """Those of `requests` that wait for a job."""
    uploads: int
    """Requests with a large body, each of which may have a temporary file."""
    downloads: int
    """Streamed responses, each of which has a file or a connection to the storage."""

    @classmethod
    def for_open_files(cls, files: int) -> Self:
        uploads, downloads = min(256, files // 32), min(128, files // 32)
        connections = min(10_000, max(files - _OTHER_FILES - uploads - downloads, files // 4))
        requests = min(8000, connections * 7 // 8)
        return cls(connections, requests, min(MAX_WAITING_REQUESTS, connections * 3 // 4), uploads, downloads)


LIMITS = ConnectionLimits.for_open_files(open_files.get_limit())
