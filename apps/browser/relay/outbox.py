"""The messages that wait to be sent to a client, with limits on their size and their number."""

import asyncio
from collections import deque
from typing import Any

from apps.browser.cdp import console
from apps.browser.cdp.connection import Message, encode_message
from apps.core.units import MB

MAX_BACKLOG_BYTES = 128 * MB
"""A client that is further behind is disconnected."""
MAX_BACKLOG_BYTES_FOR_LOGS = 8 * MB
"""A client that is further behind misses console messages."""
MAX_NETWORK_TEXT_CHARACTERS = 16 * MB
"""A longer request body, WebSocket frame or URL is truncated in a `Network` event."""

_LOG_EVENTS = ("Runtime.consoleAPICalled", "Runtime.exceptionThrown", "Log.entryAdded")
_BYTES_PER_ENTRY = 64


class Outbox:
    def __init__(self) -> None:
        self.is_closed = False
        self._messages: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._changed = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._backlog_bytes > MAX_BACKLOG_BYTES

    def put(self, data: bytes) -> None:
        if not self.is_closed:
            self._messages.append(data)
            self._backlog_bytes += len(data) + _BYTES_PER_ENTRY
            self._changed.set()

    def put_event(self, message: Message, raw: bytes) -> None:
        """Queue an event as it was received, unless a page could use it to fill the client's memory."""
        method = message["method"]
        if method in _LOG_EVENTS:
            if self._backlog_bytes > MAX_BACKLOG_BYTES_FOR_LOGS:
                return
            params = _truncate(message["params"], console.MAX_TEXT_CHARACTERS)
            if "stackTrace" in params:
                params["stackTrace"]["callFrames"] = console.get_callers(params)
            raw = encode_message(message | {"params": params})
        elif len(raw) > MAX_NETWORK_TEXT_CHARACTERS and method.startswith("Network."):
            raw = encode_message(_truncate(message, MAX_NETWORK_TEXT_CHARACTERS))
        self.put(raw)

    async def get(self) -> bytes | None:
        """Return the next message, or None once the outbox is closed."""
        while not (self._messages or self.is_closed):
            self._changed.clear()
            await self._changed.wait()
        if self.is_closed:
            return None
        data = self._messages.popleft()
        self._backlog_bytes -= len(data) + _BYTES_PER_ENTRY
        return data

    def close(self) -> None:
        self.is_closed = True
        self._messages.clear()
        self._changed.set()


def _truncate(value: Any, max_characters: int) -> Any:
    if isinstance(value, dict):
        return {key: _truncate(item, max_characters) for key, item in value.items()}
    if isinstance(value, list):
        return [_truncate(item, max_characters) for item in value]
    return value[:max_characters] if isinstance(value, str) else value
