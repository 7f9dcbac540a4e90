"""Reads what Playwright's driver writes. Its own reader takes three turns of the loop for each message."""

import asyncio
import json
import os
from collections import deque
from collections.abc import Callable
from typing import Any

_CHUNK_BYTES = 256 * 1024
_MAX_LOOP_ITERATIONS = 100


class MessageReader:
    """A message is its length in four bytes, and then that many bytes of JSON."""

    def __init__(self, descriptor: int, deliver: Callable[[Any], None]) -> None:
        self._descriptor = descriptor
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._buffer = bytearray()
        self._messages: deque[bytearray | None] = deque()
        self._is_waiting = False

    async def read_all(self) -> None:
        os.set_blocking(self._descriptor, False)
        self._loop.add_reader(self._descriptor, self._on_readable)
        try:
            await self._ended
        finally:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)

    def _on_readable(self) -> None:
        part = self._buffer
        try:
            part += (data := os.read(self._descriptor, _CHUNK_BYTES))
        except BlockingIOError:
            return
        while len(part) >= 4 and len(part) >= (end := 4 + int.from_bytes(part[:4], "little")):
            self._messages.append(part[4:end])
            del part[:end]
        if not data:
            self._loop.remove_reader(self._descriptor)
            self._messages.append(None)
        if not self._is_waiting:
            self._dispatch(_MAX_LOOP_ITERATIONS)

    def _dispatch(self, turns: int) -> None:
        """All that a message wakes runs before the next is handed on, or a listener would be added too late."""
        due = vars(self._loop)["_ready"]
        while not (due and turns < _MAX_LOOP_ITERATIONS):
            if not self._messages or self._ended.done():
                self._is_waiting = False
                return
            try:
                if (message := self._messages.popleft()) is None:
                    self._ended.set_result(None)
                else:
                    self._deliver(json.loads(message.decode()))
            except Exception as error:
                self._ended.set_exception(error)
            turns = 0
        self._is_waiting = True
        self._loop.call_soon(self._dispatch, turns + 1)
