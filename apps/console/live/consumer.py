"""The socket of a live page, at `/admin/live?page=ADDRESS`.

Web sends the page's HTML as gzip in a binary message, and the time as JSON in a text message. The page answers each
message with an empty one, once it has dealt with it.
"""

import asyncio
import io
import logging
from contextlib import suppress
from typing import Any

from channels.consumer import get_handler_name
from channels.generic.websocket import AsyncWebsocketConsumer
from django import db
from django.core.exceptions import SuspiciousOperation
from django.core.handlers.asgi import ASGIRequest

from apps.console.live import hub, sessions
from apps.console.live.clients import CloseCode, LiveClient
from apps.console.live.fragments import PageURL

logger = logging.getLogger(__name__)

PATH = "/admin/live"


def _parse_page_url(request: ASGIRequest) -> PageURL | None:
    with suppress(SuspiciousOperation):
        address = PageURL(str(request.scheme), request.get_host(), request.GET.get("page", ""))
        # Cookies ignore ports, so a page from another port of this address would come with the session.
        if request.path == PATH and request.headers.get("Origin") == f"{address.scheme}://{address.host}":
            return address
    return None


async def _authenticate(scope: dict[str, Any]) -> LiveClient | None:
    scheme = "https" if scope.get("scheme") == "wss" else "http"
    request = ASGIRequest(scope | {"method": "GET", "scheme": scheme}, io.BytesIO())
    with suppress(db.Error):
        if (
            (address := _parse_page_url(request))
            and (login := await hub.run_in_thread(sessions.get_login, request))
            and (standing := (await hub.run_in_thread(sessions.check_access, [login])).get(login))
        ):
            return LiveClient(address, login, standing)
    return None


class PageConsumer(AsyncWebsocketConsumer):
    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._reader: LiveClient | None = None
        try:
            await super().__call__(scope, receive, send)
        finally:
            for task in self._tasks:
                task.cancel()
            if self._reader:
                hub.remove_client(self._reader)

    async def dispatch(self, message: dict[str, Any]) -> None:
        """Channels' own goes to a thread and back for every message, to close connections that we never keep."""
        await getattr(self, get_handler_name(message))(message)

    async def connect(self) -> None:
        if reader := await _authenticate(self.scope):
            hub.add_client(reader)
            self._reader = reader
            await self.accept()
            self._tasks = [
                asyncio.create_task(self._send_updates(reader)),
                asyncio.create_task(self._close_when_asked(reader)),
            ]
        else:
            await self.close()

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self._reader:
            self._reader.answered.set()

    async def _send_updates(self, reader: LiveClient) -> None:
        try:
            async for message in reader.messages():
                if reader.closing.done():
                    return
                await (self.send(message) if isinstance(message, str) else self.send(bytes_data=message))
        except OSError:
            pass  # the page has just gone
        except Exception:
            logger.exception("Could not send a live page. Its WebSocket is closed, and the page will reconnect.")
            reader.close(CloseCode.TRY_LATER)

    async def _close_when_asked(self, reader: LiveClient) -> None:
        why = await reader.closing
        self._tasks[0].cancel()
        with suppress(OSError):
            await self.close(why.value)


application = PageConsumer.as_asgi()
