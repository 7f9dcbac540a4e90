"""Reads the messages of Playwright's driver. Playwright's own reader takes three event loop iterations for each."""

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
        buffer = self._buffer
        try:
            buffer += (data := os.read(self._descriptor, _CHUNK_BYTES))
        except BlockingIOError:
            return
        while len(buffer) >= 4 and len(buffer) >= (end := 4 + int.from_bytes(buffer[:4], "little")):
            self._messages.append(buffer[4:end])
            del buffer[:end]
        if not data:
            self._loop.remove_reader(self._descriptor)
            self._messages.append(None)
        if not self._is_waiting:
            self._dispatch(_MAX_LOOP_ITERATIONS)

    def _dispatch(self, iterations: int) -> None:
        """Deliver messages, letting each one's callbacks run before the next, or a listener would be added too late."""
        ready_callbacks = vars(self._loop)["_ready"]
        while not (ready_callbacks and iterations < _MAX_LOOP_ITERATIONS):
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
            iterations = 0
        self._is_waiting = True
        self._loop.call_soon(self._dispatch, iterations + 1)
