"""Live pages. The socket says only what changed, and each page fetches itself again with its user's rights."""

import asyncio
import io
from collections import defaultdict
from contextlib import suppress
from typing import Any

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer
from channels.layers import get_channel_layer
from django import db
from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.db import SessionStore
from django.core.exceptions import DisallowedHost
from django.core.handlers.asgi import ASGIRequest

from apps.core.events import Hint
from apps.core.listening import CONNECTED
from apps.policies import access

PATH = "/admin/live"
GATHER_S = 0.25
CHECK_S = 5.0
"""Signing out and a session's expiry log no event, so access is also checked this often."""
MOST_SUBJECTS = 50
"""Past this many of one type in a message, it says that all of them changed."""
ACCESS_ENDED, TRY_LATER = 4403, 1013

_GROUP = "pages"
_EVERYTHING = "*"
_DECIDE_ACCESS = {"user", "class", _EVERYTHING}


class _Announcer:
    """Gathers hints into a few messages a second, since the channel layer drops a burst without a word."""

    def __init__(self) -> None:
        self._changed: defaultdict[str, set[str]] = defaultdict(set)
        self._heard = asyncio.Event()
        self.pages = 0
        self.task = asyncio.create_task(self._run())

    def hear(self, hint: Hint) -> None:
        subjects = self._changed[_EVERYTHING if hint == CONNECTED else hint.kind.partition(".")[0]]
        if len(subjects) <= MOST_SUBJECTS:
            subjects.add(hint.subject)
        self._heard.set()

    async def _run(self) -> None:
        clock = asyncio.get_running_loop().time
        check_at = clock() + CHECK_S
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(check_at):
                    await self._heard.wait()
            self._heard.clear()
            changed, self._changed = self._changed, defaultdict(set)
            if check := clock() >= check_at or not _DECIDE_ACCESS.isdisjoint(changed):
                check_at = clock() + CHECK_S
            listed = {kind: sorted(it) if len(it) <= MOST_SUBJECTS else None for kind, it in changed.items()}
            await get_channel_layer().group_send(_GROUP, {"type": "changed", "changed": listed, "check": check})
            await asyncio.sleep(GATHER_S)


_announcer: _Announcer | None = None
"""There is one only while a page is open."""


def hear(hint: Hint) -> None:
    if _announcer:
        _announcer.hear(hint)


def _is_same_origin(request: ASGIRequest) -> bool:
    # Cookies ignore ports, so a page from another port of this address would come with the session.
    try:
        return request.headers.get("Origin") == f"{request.scheme}://{request.get_host()}"
    except DisallowedHost:
        return False


@database_sync_to_async
def _has_access(request: ASGIRequest) -> bool:
    request.session = SessionStore(request.COOKIES.get(settings.SESSION_COOKIE_NAME))
    return access.can_view(auth.get_user(request))


class PageConsumer(AsyncJsonWebsocketConsumer):
    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        scheme = "https" if scope.get("scheme") == "wss" else "http"
        self._request = ASGIRequest(scope | {"method": "GET", "scheme": scheme}, io.BytesIO())
        self._is_open = False
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._leave()

    async def connect(self) -> None:
        global _announcer
        if self.scope["path"] != PATH or not _is_same_origin(self._request):
            await self.close()
        elif await self._keeps_access():
            _announcer = _announcer or _Announcer()
            _announcer.pages += 1
            self._is_open = True
            await self.accept()

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **kwargs: Any) -> None:
        """Pages have nothing to say."""

    async def changed(self, message: dict[str, Any]) -> None:
        if self._is_open and (not message["check"] or await self._keeps_access()):
            # With nothing changed, it tells the page that the connection is alive.
            with suppress(OSError):  # the page has just gone
                await self.send_json(message["changed"])

    async def _keeps_access(self) -> bool:
        try:
            closing = None if await _has_access(self._request) else ACCESS_ENDED
        except db.Error:
            closing = TRY_LATER
        if closing:
            await self._leave()
            await self.close(closing)
            return False
        # Each time, because the layer forgets a member after a day.
        await self.channel_layer.group_add(_GROUP, self.channel_name)
        return True

    async def _leave(self) -> None:
        global _announcer
        if self._is_open and _announcer:
            self._is_open = False
            _announcer.pages -= 1
            if not _announcer.pages:
                _announcer.task.cancel()
                _announcer = None
            await self.channel_layer.group_discard(_GROUP, self.channel_name)


application = PageConsumer.as_asgi()
