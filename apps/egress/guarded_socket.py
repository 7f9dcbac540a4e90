"""Sockets that ask before every write.

An asyncio transport would flush its buffer on its own when a frozen process wakes, before anyone could look at the
clock. These hold no such buffer: a relay has one chunk in hand, and reads the next only once that is written.
"""

import asyncio
import socket
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from apps.core.failures import JobFailed
from apps.egress.ip_ranges import Address
from apps.machine import host_faults

CHUNK_BYTES = 128 * 1024

Guard = Callable[[], None]
"""Raises if nothing may be sent any more."""


class GuardedSocket:
    def __init__(self, sock: socket.socket, guard: Guard) -> None:
        self._socket = sock
        self._guard = guard
        self._unread = b""
        sock.setblocking(False)
        with suppress(OSError):  # macOS refuses options once the peer has hung up
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def connect(cls, address: Address, port: int, guard: Guard) -> "GuardedSocket":
        guard()
        wire = cls(socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6), guard)
        try:
            await asyncio.get_running_loop().sock_connect(wire._socket, (str(address), port))
        except BaseException:
            wire.close()
            raise
        return wire

    async def read(self) -> bytes:
        """Empty once the peer has finished."""
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        while True:
            # Waiting first, even with data at hand, keeps a fast download from starving the loop.
            await wait_readable(self._socket)
            with suppress(BlockingIOError):
                return self.receive()

    def receive(self) -> bytes:
        try:
            return self._socket.recv(CHUNK_BYTES)
        except OSError as error:
            _raise_host_fault(error)
            raise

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

    @property
    def is_idle(self) -> bool:
        """Still open, with nothing to read."""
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
        """Gives what the kernel had no room for."""
        self._guard()
        try:
            return memoryview(data)[self._socket.send(data) :]
        except BlockingIOError:
            return memoryview(data)
        except OSError as error:
            _raise_host_fault(error)
            raise

    async def copy_to(self, sink: "GuardedSocket") -> None:
        """Until the peer has finished."""
        unread, self._unread = self._unread, b""
        await sink.write(unread)
        while rest := await self._copy_until_blocked(sink):
            await sink.write(rest)

    async def _copy_until_blocked(self, sink: "GuardedSocket") -> bytes | memoryview:
        """No task wakes while the sink takes each chunk whole. Gives the rest of the first that it does not."""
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
        """Tells the peer that no more will be written."""
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def abort(self) -> None:
        """Resets the connection: the kernel drops what it has not sent, and the peer cannot take a part for a whole."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()


def _raise_host_fault(error: OSError) -> None:
    """Raise JobFailed if the host is at fault, since callers take any OSError for a peer that has hung up."""
    if fault := host_faults.from_exception(error):
        raise JobFailed(fault) from error


async def relay(browser: GuardedSocket, site: GuardedSocket) -> None:
    """Copies both ways until the browser hangs up, then closes `site`. A browser never closes just its own half."""

    async def download() -> None:
        await site.copy_to(browser)
        browser.finish()
        await wait_forever()

    async def upload() -> None:
        # A site may answer and hang up before it has read a whole upload. Its answer must still arrive.
        with suppress(BrokenPipeError, ConnectionResetError):
            await browser.copy_to(site)
        while await browser.read():
            pass

    await run_until_first_ends(download(), upload())
    site.close()


async def run_until_first_ends(*work: Coroutine[Any, Any, None]) -> None:
    """Runs side by side until one ends or fails. None is left waiting on a socket that the caller will close."""
    tasks = [asyncio.create_task(each) for each in work]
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


async def _wait_ready(sock: socket.socket, watch: Callable[..., None], unwatch: Callable[[int], bool]) -> None:
    ready = asyncio.Event()
    descriptor = sock.fileno()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)
