"""Limits on the responses that are being sent, which a slow client keeps in memory."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from django.http import HttpResponse, HttpResponseBase

from apps.core.units import MB
from apps.jobs.artifacts import downloads
from controlplane.web.connection_limits import LIMITS
from controlplane.web.request_body import Send
from controlplane.web.semaphores import Semaphore

_SMALL_BYTES = 128 * 1024
"""A response up to this size goes straight into the socket's buffer."""
_BUSY = "The server is sending its limit of large responses."

_medium = Semaphore(48 * MB, _BUSY)
_large = Semaphore(48 * MB, _BUSY)
_streamed = Semaphore(LIMITS.downloads, f"The server is sending its limit of {LIMITS.downloads} large downloads.")


async def build_within_limits(
    build: Callable[[], Awaitable[HttpResponseBase]], permits: ExitStack, *, can_repeat: bool
) -> HttpResponseBase:
    """Build a response, and add the permit for sending it to `permits`.

    Its size is known only once it is built. So if there is no room for it, it is dropped and later built again.
    """
    response = await build()
    if response.streaming:
        semaphore, amount = _streamed, 1
    elif (amount := len(getattr(response, "content", b""))) > _SMALL_BYTES:
        semaphore = _medium if amount <= downloads.MAX_UNSTREAMED_BYTES else _large
    else:
        return response
    if permit := semaphore.try_acquire(amount) if can_repeat else semaphore.force_acquire(amount):
        permits.enter_context(permit)
        return response
    discard(response)
    permits.enter_context(await semaphore.acquire(amount))
    return await build()


def discard(response: HttpResponseBase) -> None:
    """Close a streamed response's file, or free large content, which a reference cycle with the view would keep."""
    if response.streaming:
        response.close()
    elif isinstance(response, HttpResponse) and len(response.content) > _SMALL_BYTES:
        response.content = b""


def with_drain(send: Send) -> Callable[[Any], Awaitable[None]]:
    """Wrap `send` so that a large response does not count as sent while its last part is still in memory."""

    async def send_and_drain(message: Any) -> None:
        if len(message.get("body", b"")) > _SMALL_BYTES and not message.get("more_body"):
            await send(message | {"more_body": True})
            message = {"type": "http.response.body"}  # uvicorn waits for its write buffer before each message
        await send(message)

    return send_and_drain
