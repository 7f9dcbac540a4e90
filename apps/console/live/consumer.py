"""The WebSocket consumer of a live page, at `/admin/live?page=URL`.

Web sends the page's gzipped HTML in binary messages, and the time as JSON in text messages. The page acknowledges each
with an empty message after it has processed it.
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
        url = PageURL(str(request.scheme), request.get_host(), request.GET.get("page", ""))
        # Cookies ignore ports, so without this check a page on another port of this host could use the session.
        if request.path == PATH and request.headers.get("Origin") == f"{url.scheme}://{url.host}":
            return url
    return None


async def _authenticate(scope: dict[str, Any]) -> LiveClient | None:
    scheme = "https" if scope.get("scheme") == "wss" else "http"
    request = ASGIRequest(scope | {"method": "GET", "scheme": scheme}, io.BytesIO())
    with suppress(db.Error):
        if (
            (url := _parse_page_url(request))
            and (login := await hub.run_in_thread(sessions.get_login, request))
            and (access := (await hub.run_in_thread(sessions.check_access, [login])).get(login))
        ):
            return LiveClient(url, login, access)
    return None


class PageConsumer(AsyncWebsocketConsumer):
    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._client: LiveClient | None = None
        try:
            await super().__call__(scope, receive, send)
        finally:
            for task in self._tasks:
                task.cancel()
            if self._client:
                hub.remove_client(self._client)

    async def dispatch(self, message: dict[str, Any]) -> None:
        """Skip Channels' switch to a thread for each message. It closes database connections, and we keep none."""
        await getattr(self, get_handler_name(message))(message)

    async def connect(self) -> None:
        if client := await _authenticate(self.scope):
            hub.add_client(client)
            self._client = client
            await self.accept()
            self._tasks = [asyncio.create_task(run(client)) for run in (self._send_updates, self._close_when_asked)]
        else:
            await self.close()

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self._client:
            self._client.acknowledged.set()

    async def _send_updates(self, client: LiveClient) -> None:
        try:
            async for message in client.messages():
                if client.close_code.done():
                    return
                await (self.send(message) if isinstance(message, str) else self.send(bytes_data=message))
        except OSError:
            pass  # the browser has just disconnected
        except Exception:
            logger.exception("Could not send a live page. Its WebSocket is closed, and the page will reconnect.")
            client.close(CloseCode.TRY_LATER)

    async def _close_when_asked(self, client: LiveClient) -> None:
        code = await client.close_code
        self._tasks[0].cancel()
        with suppress(OSError):
            await self.close(code.value)


application = PageConsumer.as_asgi()
