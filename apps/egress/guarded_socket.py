"""Non-blocking sockets that check a guard, the job's lease, before every write.

An asyncio transport would flush its buffer as soon as a frozen process wakes, before the lease could be checked. These
sockets have no such buffer: a relay holds one chunk, and reads the next only after writing it.
"""

import asyncio
import socket
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from apps.egress.ip_ranges import Address
from apps.machine.host_faults import raise_if_host_fault

CHUNK_BYTES = 128 * 1024

Guard = Callable[[], None]
"""Raises if nothing may be sent any more."""


class Stream(ABC):
    """One end of a connection: a TCP socket, or TLS over another stream."""

    _unread = b""

    async def read(self) -> bytes:
        """Read a chunk. Return b"" at the end of the stream."""
        data, self._unread = self._unread, b""
        return data or await self._read_chunk()

    async def read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self.read()):
                raise ConnectionResetError("closed in the middle of a message")
            data += more
        self.unread(data[size:])
        return data[:size]

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def peek(self) -> bytes:
        data = await self.read()
        self.unread(data)
        return data

    async def copy_to(self, sink: "Stream") -> None:
        """Copy to `sink` until the end of the stream."""
        while data := await self.read():
            await sink.write(data)

    @abstractmethod
    async def _read_chunk(self) -> bytes: ...

    @abstractmethod
    async def write(self, data: bytes | memoryview) -> None: ...

    @property
    @abstractmethod
    def is_idle(self) -> bool:
        """Return true if the connection is still open and has nothing to read."""

    @abstractmethod
    def finish(self) -> None:
        """Shut down the writing half of the connection."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Reset the connection. The kernel drops unsent data, and the peer cannot mistake it for a normal end."""


class GuardedSocket(Stream):
    def __init__(self, sock: socket.socket, guard: Guard) -> None:
        self._socket = sock
        self._guard = guard
        sock.setblocking(False)
        with suppress(OSError):  # macOS refuses options once the peer has hung up
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def connect(cls, address: Address, port: int, guard: Guard) -> "GuardedSocket":
        guard()
        sock = cls(socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6), guard)
        try:
            await asyncio.get_running_loop().sock_connect(sock._socket, (str(address), port))
        except BaseException:
            sock.close()
            raise
        return sock

    async def _read_chunk(self) -> bytes:
        while True:
            # Waiting first, even when data is ready, keeps a fast download from starving the event loop.
            await wait_readable(self._socket)
            with suppress(BlockingIOError):
                return self.receive()

    def receive(self) -> bytes:
        try:
            return self._socket.recv(CHUNK_BYTES)
        except OSError as error:
            raise_if_host_fault(error)  # callers take any OSError for a peer that has hung up
            raise

    @property
    def is_idle(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not self._unread
        return False

    async def write(self, data: bytes | memoryview) -> None:
        while data and (data := self.send(data)):
            loop = asyncio.get_running_loop()
            await _wait_ready(self._socket, loop.add_writer, loop.remove_writer)

    def send(self, data: bytes | memoryview) -> memoryview:
        """Send without blocking, and return the bytes that did not fit in the kernel's buffer."""
        self._guard()
        try:
            return memoryview(data)[self._socket.send(data) :]
        except BlockingIOError:
            return memoryview(data)
        except OSError as error:
            raise_if_host_fault(error)
            raise

    async def copy_to(self, sink: Stream) -> None:
        if not isinstance(sink, GuardedSocket):
            await super().copy_to(sink)
            return
        unread, self._unread = self._unread, b""
        await sink.write(unread)
        while rest := await self._copy_until_blocked(sink):
            await sink.write(rest)

    async def _copy_until_blocked(self, sink: "GuardedSocket") -> bytes | memoryview:
        """Copy in a reader callback, without waking a task, until `sink` is full. Return the unsent bytes."""
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        ended: asyncio.Future[bytes | memoryview] = loop.create_future()

        def on_readable() -> None:
            if ended.done():
                return
            try:
                if not (data := self.receive()):
                    ended.set_result(b"")
                elif rest := sink.send(data):
                    ended.set_result(rest)
            except BlockingIOError:
                pass
            except Exception as error:
                ended.set_exception(error)

        loop.add_reader(descriptor, on_readable)
        try:
            return await ended
        finally:
            loop.remove_reader(descriptor)

    def finish(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def abort(self) -> None:
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()


async def relay(browser: Stream, site: Stream) -> None:
    """Copy in both directions until the browser disconnects, then close `site`. A browser never half-closes."""

    async def download() -> None:
        await site.copy_to(browser)
        browser.finish()
        await wait_forever()

    async def upload() -> None:
        # A site may respond and disconnect before it has read a whole upload. Its response must still arrive.
        with suppress(BrokenPipeError, ConnectionResetError):
            await browser.copy_to(site)
        while await browser.read():
            pass

    await run_until_first_ends(download(), upload())
    site.close()


async def run_until_first_ends(*work: Coroutine[Any, Any, None]) -> None:
    """Run coroutines until one ends or fails. Cancel the rest, so that none waits on a socket that is then closed."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_tasks(*tasks)
    for task in done:
        task.result()


async def wait_forever() -> None:
    await asyncio.Event().wait()


async def cancel_tasks(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_readable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _wait_ready(sock, loop.add_reader, loop.remove_reader)


async def _wait_ready(sock: socket.socket, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    ready = asyncio.Event()
    descriptor = sock.fileno()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)
