"""Receive request bodies within limits on memory and disk."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from django import db
from django.core.exceptions import RequestAborted

from apps.core.errors import TooLarge, Unavailable
from apps.core.job_limits import JobLimits
from apps.core.units import MB
from apps.jobs.admission import services as admission
from controlplane.web import thread_pools
from controlplane.web.connection_limits import LIMITS
from controlplane.web.semaphores import RETRY_AFTER_S, Semaphore

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

SMALL_BYTES = 32 * 1024
"""A body up to this size is received from anyone. The sender of a larger one is authenticated first."""
LARGE_BYTES = MB
"""A body above this size waits for its share of the disk, and then of memory."""
_IN_MEMORY_BYTES = 128 * 1024
_DISCARD_S = 20

_uploads = Semaphore(LIMITS.uploads, f"The server is receiving its limit of {LIMITS.uploads} uploads.")
_disk = Semaphore(1024 * MB, "The server is receiving its limit of 1 GB of large request bodies.")


class RequestBody:
    """A request's body, which is streamed to an unnamed temporary file unless it is small."""

    def __init__(self, scope: Message, receive: Receive) -> None:
        self._receive = receive
        self._declared = int(dict(scope["headers"]).get(b"content-length", 0))
        self._resources = ExitStack()
        self._is_complete = False
        self._max_mb: int | None = None
        self.file = self._resources.enter_context(SpooledTemporaryFile(_IN_MEMORY_BYTES))  # noqa: SIM115
        self.size = 0

    async def receive(self, authenticate: Callable[[], Awaitable[None]]) -> None:
        """Fill `file`. A Content-Length is checked before any of the body is read, and a chunked body as it grows."""
        await self._receive_up_to(SMALL_BYTES)
        if self._exceeds(SMALL_BYTES):
            await self._check_size()
            self._resources.enter_context(_uploads.acquire_or_refuse())
            await authenticate()
            await self._receive_up_to(LARGE_BYTES)
        if self._exceeds(LARGE_BYTES):
            # All at once, or uploads that each hold a part could wait for each other.
            expected = self._declared or await self._load_max_mb() * MB
            self._resources.enter_context(await _disk.acquire(expected))
            await self._receive_up_to(expected)
            await self._check_size()
        self.file.seek(0)

    async def discard_rest(self) -> None:
        """Read and drop what is still being sent. Many clients read no response until they have sent everything."""
        with suppress(TimeoutError, RequestAborted):
            async with asyncio.timeout(_DISCARD_S):
                while not self._is_complete:
                    await self._next_chunk()

    def close(self) -> None:
        with suppress(OSError):  # closing flushes, which fails on a full disk
            self._resources.close()

    def _exceeds(self, limit: int) -> bool:
        return max(self._declared, self.size) > limit

    async def _receive_up_to(self, limit: int) -> None:
        while not (self._is_complete or self._exceeds(limit)):
            chunk = await self._next_chunk()
            self.size += len(chunk)
            try:
                self.file.write(chunk)
                self.file.flush()
            except OSError as error:
                message = f"The server could not write the request body to a temporary file: {error.strerror}."
                raise Unavailable(message, retry_after_s=RETRY_AFTER_S) from error

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise RequestAborted
        self._is_complete = not message.get("more_body")
        return bytes(message.get("body", b""))

    async def _check_size(self) -> None:
        if self._exceeds(JobLimits.request_mb * MB) and self._exceeds((max_mb := await self._load_max_mb()) * MB):
            raise TooLarge(f"The request is past the limit of {max_mb} MB.")

    async def _load_max_mb(self) -> int:
        if self._max_mb is None:
            try:
                self._max_mb = await thread_pools.API.run(admission.get_max_request_mb)
            except db.Error:
                self._max_mb = JobLimits.request_mb
        return self._max_mb
