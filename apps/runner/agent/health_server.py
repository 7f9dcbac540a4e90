"""Serve a host's `/healthz` and `/readyz` to the supervisor that runs it."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from django import db

from apps.core.db.connections import unavailable_reason
from apps.fleet import readiness

STUCK_AFTER_S = 120
"""Several times as long as a tick of the agent takes while the database is not responding."""
REQUEST_TIMEOUT_S = 5
"""For the whole of a request's headers, however slowly they arrive."""
MAX_CONNECTIONS = 64
_MAX_HEADER_BYTES = 32 * 1024


class HealthServer:
    """Serves on two threads however many clients connect: one for the sockets, and one for the database."""

    def __init__(self, listener: socket.socket, host: str) -> None:
        self.server_address = listener.getsockname()
        self.last_tick_at: Callable[[], float] | None = None
        """Returns when the agent last began a tick, on the monotonic clock. None until the host has registered."""
        self._listener, self._host = listener, host
        self._database_thread = ThreadPoolExecutor(1, "probe")
        self._connections: list[asyncio.Task[None]] = []

    @contextlib.contextmanager
    def serving(self) -> Iterator["HealthServer"]:
        loop, stopped = asyncio.new_event_loop(), asyncio.Event()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self._serve(stopped))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            loop.call_soon_threadsafe(stopped.set)
            thread.join()
            self._database_thread.shutdown(wait=False, cancel_futures=True)

    def get_liveness_error(self) -> str | None:
        """Return an error if the agent is stuck. An outage is not one, since restarting every host would not fix it."""
        is_stuck = self.last_tick_at and time.monotonic() - self.last_tick_at() > STUCK_AFTER_S
        return f"The agent has been stuck for over {STUCK_AFTER_S} s." if is_stuck else None

    def get_readiness_error(self) -> str | None:
        # Until the host has registered, the row with its name may belong to another agent.
        if not self.last_tick_at:
            return "That host has not joined."
        try:
            with contextlib.closing(db.connection):
                return readiness.get_host_problem(self._host)
        except db.Error as error:
            return unavailable_reason(error)

    async def _serve(self, stopped: asyncio.Event) -> None:
        server = await asyncio.start_server(self._accept, sock=self._listener, limit=_MAX_HEADER_BYTES)
        with contextlib.closing(server):
            await stopped.wait()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Handle the connection in a task. At the limit, the oldest connection is closed to make room."""
        self._connections = [task for task in self._connections if not task.done()]
        if len(self._connections) >= MAX_CONNECTIONS:
            self._connections.pop(0).cancel()
        task = asyncio.create_task(self._handle(reader, writer))
        task.add_done_callback(lambda _: writer.close())
        self._connections.append(task)

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                request_line = await reader.readline()
                while (await reader.readline()).strip():
                    pass
        except (TimeoutError, ConnectionError, ValueError):
            return
        status, text = await self._respond(request_line.split()[:2])
        head = f"HTTP/1.0 {status} {HTTPStatus(status).phrase}\r\nContent-Type: text/plain\r\n"
        writer.write(f"{head}Content-Length: {len(text) + 1}\r\n\r\n{text}\n".encode())

    async def _respond(self, method_and_path: list[bytes]) -> tuple[int, str]:
        match method_and_path:
            case [b"GET", b"/healthz"]:
                error = self.get_liveness_error()
            case [b"GET", b"/readyz"]:
                loop = asyncio.get_running_loop()
                error = await loop.run_in_executor(self._database_thread, self.get_readiness_error)
            case _:
                return 404, "Ask for /healthz or /readyz."
        return (503, error) if error else (200, "ok")
