"""The state of one live page's WebSocket, and the messages that wait to be sent on it."""

import asyncio
import json
from collections.abc import AsyncIterator
from enum import IntEnum

from apps.console.live.fragments import PageURL
from apps.console.live.sessions import AccessCheck, SessionLogin


class CloseCode(IntEnum):
    TRY_LATER = 1013
    ACCESS_ENDED = 4403
    NOT_LIVE = 4404


class LiveClient:
    """One open page. It acknowledges each message before it is sent another, so messages never queue up."""

    def __init__(self, url: PageURL, login: SessionLogin, access: AccessCheck) -> None:
        self.url, self.login = url, login
        self.is_busy = False
        """True until the latest HTML is acknowledged. The page is not rendered again meanwhile."""
        self.acknowledged = asyncio.Event()
        self.close_code: asyncio.Future[CloseCode] = asyncio.Future()
        self._has_message = asyncio.Event()
        self._gzipped_html = b""
        self.confirm_access(access)

    def confirm_access(self, access: AccessCheck) -> None:
        """Store the reloaded user, and send the database's time, which also serves as the heartbeat."""
        self.user = access.user
        self._heartbeat = json.dumps({"now": access.checked_at.isoformat(timespec="milliseconds")})
        self._has_message.set()

    def send_if_changed(self, gzipped_html: bytes) -> None:
        if gzipped_html != self._gzipped_html:
            self._gzipped_html, self.is_busy = gzipped_html, True
            self._has_message.set()

    def close(self, code: CloseCode) -> None:
        if not self.close_code.done():
            self.close_code.set_result(code)

    async def messages(self) -> AsyncIterator[str | bytes]:
        while await self._has_message.wait():
            self._has_message.clear()
            if heartbeat := self._heartbeat:
                self._heartbeat = ""
                self.acknowledged.clear()
                yield heartbeat
                await self.acknowledged.wait()
            if self.is_busy:
                self.acknowledged.clear()
                yield self._gzipped_html
                await self.acknowledged.wait()
                self.is_busy = False
