"""One open page, and what waits to be sent to it."""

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
    """It answers each message before it gets another, and nothing is rendered for it meanwhile: there is no queue."""

    def __init__(self, address: PageURL, login: SessionLogin, standing: AccessCheck) -> None:
        self.address, self.login = address, login
        self.is_behind = self.is_new = True
        self.is_busy = False
        self.answered = asyncio.Event()
        self.closing: asyncio.Future[CloseCode] = asyncio.Future()
        self._news = asyncio.Event()
        self._packed = b""
        self.confirm(standing)

    def confirm(self, standing: AccessCheck) -> None:
        """The time that it is told also shows that the connection is alive."""
        self.user = standing.user
        self._time = json.dumps({"now": standing.at.isoformat(timespec="milliseconds")})
        self._news.set()

    def show(self, packed: bytes) -> None:
        if packed != self._packed:
            self._packed, self.is_busy = packed, True
            self._news.set()

    def close(self, why: CloseCode) -> None:
        if not self.closing.done():
            self.closing.set_result(why)

    async def messages(self) -> AsyncIterator[str | bytes]:
        while await self._news.wait():
            self._news.clear()
            if time := self._time:
                self._time = ""
                self.answered.clear()
                yield time
                await self.answered.wait()
            if self.is_busy:
                self.answered.clear()
                yield self._packed
                await self.answered.wait()
                self.is_busy = False
