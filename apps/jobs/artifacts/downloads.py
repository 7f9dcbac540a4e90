"""Serving artifacts as HTTP responses, for the API and the console."""

import asyncio
import re
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from django.db import close_old_connections, connection
from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.utils.http import content_disposition_header

from apps.core.errors import NotFound
from apps.jobs.artifacts import storage
from apps.jobs.models import Artifact

MAX_UNSTREAMED_BYTES = 1024 * 1024
_CHUNK_BYTES = 256 * 1024
# Not the event loop's default executor, which reads from unavailable storage would fill.
_read_executor = ThreadPoolExecutor(8, "artifact reads")


def build_response(artifact: Artifact) -> HttpResponseBase:
    """Return the artifact as a download. Its bytes came from a site, so browsers must never render it in our origin."""
    if not connection.in_atomic_block:
        close_old_connections()  # return the connection to the pool, in case the storage or the client is slow
    try:
        file = storage.open_file(artifact)
    except FileNotFoundError:
        raise NotFound("The artifact's file is no longer in storage.") from None
    is_valid_type = re.fullmatch(r"[ -~]+/[ -~]+", artifact.content_type)
    headers = {
        "Content-Type": artifact.content_type if is_valid_type else "application/octet-stream",
        "Content-Length": str(artifact.bytes),
        "Content-Disposition": content_disposition_header(True, artifact.name) or "attachment",
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-store",
    }
    if artifact.bytes > MAX_UNSTREAMED_BYTES:
        return StreamingHttpResponse(_FileChunks(file), headers=headers)
    with file:
        return HttpResponse(file.read(), headers=headers)


class _FileChunks:
    """Reads a file in threads. Under ASGI, Django would read a synchronous iterator to its end before sending any."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await asyncio.get_running_loop().run_in_executor(_read_executor, self._file.read, _CHUNK_BYTES):
            yield chunk

    def close(self) -> None:
        # In a thread too, because closing waits for a read that is in progress.
        _read_executor.submit(self._file.close)
