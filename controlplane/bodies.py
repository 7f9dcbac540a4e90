"""The limit on a request's body. Django spools a whole body to disk before any view can refuse it."""

from collections.abc import Awaitable, Callable
from typing import Any

from asgiref.sync import sync_to_async
from django import db

from apps.api import problems
from apps.browser.order import MB, Limits
from apps.core.errors import TooLarge
from apps.jobs import admission

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


def _largest_mb() -> int:
    try:
        return admission.largest_request_mb()
    except db.Error:
        return Limits.request_mb
    finally:
        db.close_old_connections()


class LimitedBodies:
    def __init__(self, application: Callable[..., Awaitable[None]]) -> None:
        self._application = application

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        declared = int(dict(scope["headers"]).get(b"content-length", 0))
        received, most_mb = 0, None

        async def refused(size: int) -> bool:
            nonlocal most_mb
            if size <= Limits.request_mb * MB:
                return False
            most_mb = most_mb or await sync_to_async(_largest_mb, thread_sensitive=False)()
            if size <= most_mb * MB:
                return False
            response = problems.refused(TooLarge(f"The request is past the limit of {most_mb} MB."))
            headers = [(name.encode(), value.encode()) for name, value in response.items()]
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            await send({"type": "http.response.body", "body": response.content})
            return True

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            return {"type": "http.disconnect"} if "body" in message and await refused(received) else message

        if not await refused(declared):
            await self._application(scope, counted, send)
