"""TLS over another stream.

OpenSSL reads and writes only memory buffers here, so every byte still passes the socket that checks the job's lease.
"""

import asyncio
import ssl
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from apps.egress.guarded_socket import Stream
from apps.egress.url_parsing import Host

HANDSHAKE_RECORD = b"\x16"
"""The first byte that a TLS client sends."""
HTTP_PROTOCOLS = ("h2", "http/1.1")

_MAX_RECORD_BYTES = 16 * 1024


class TlsStream(Stream):
    def __init__(self, transport: Stream, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """With `server_name` this is the client's end, and otherwise the server's."""
        self._transport = transport
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._write_lock = asyncio.Lock()
        self._has_read = asyncio.Event()

    @classmethod
    def to_server(cls, transport: Stream, context: ssl.SSLContext, host: Host, protocols: Sequence[str]) -> Self:
        context.set_alpn_protocols(protocols)  # a connection copies them as it is created, so a context can be shared
        return cls(transport, context, str(host))

    @property
    def protocol(self) -> str | None:
        """Return the protocol that was chosen by ALPN."""
        return self._tls.selected_alpn_protocol()

    def get_peer_certificate(self) -> bytes | None:
        """Return the server's certificate in DER format, if it has sent one, even after a failed handshake."""
        if sys.version_info >= (3, 13):
            return next(iter(self._tls.get_unverified_chain()), None)
        chain = self._tls._sslobj.get_unverified_chain()  # type: ignore[attr-defined]  # public since Python 3.13
        return ssl.PEM_cert_to_DER_cert(chain[0].public_bytes()) if chain else None

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush_unless_closed()
                if not await self._receive():
                    raise ConnectionResetError("closed during the TLS handshake") from None
            except ssl.SSLError:
                await self._flush_unless_closed()  # the alert, which tells the peer why
                raise
            else:
                await self._flush_unless_closed()
                return

    async def _read_chunk(self) -> bytes:
        while (data := self._decrypt()) is None:
            await self._flush_unless_closed()  # a renegotiation or a request for a certificate needs a reply
            if not await self._receive():
                return b""  # like Chromium, accept an end without `close_notify`, which many servers omit
        return data

    def _decrypt(self) -> bytes | None:
        """Return the data of the complete records, None if there are none, or b"" after `close_notify`."""
        records = []
        self._has_read.set()
        try:
            while record := self._tls.read(_MAX_RECORD_BYTES):
                records.append(record)
        except ssl.SSLWantReadError:
            return b"".join(records) or None
        except ssl.SSLZeroReturnError:
            pass
        return b"".join(records)

    async def write(self, data: bytes | memoryview) -> None:
        while data:
            try:
                data = memoryview(data)[self._tls.write(data) :]
            except ssl.SSLWantReadError:  # during a renegotiation, which the task that reads will complete
                self._has_read.clear()
                await self._flush()
                await self._has_read.wait()
        await self._flush()

    async def _receive(self) -> bool:
        return self._incoming.write(await self._transport.read()) > 0

    async def _flush(self) -> None:
        if self._outgoing.pending:
            async with self._write_lock:
                await self._transport.write(self._outgoing.read())

    async def _flush_unless_closed(self) -> None:
        """Flush, and ignore a peer that has disconnected, since its alert may still be there to read."""
        with suppress(BrokenPipeError, ConnectionResetError):
            await self._flush()

    @property
    def is_idle(self) -> bool:
        return not (self._unread or self._incoming.pending) and self._transport.is_idle

    def finish(self) -> None:
        self._transport.finish()

    def close(self) -> None:
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()


async def peek_protocols(client: Stream, context: ssl.SSLContext) -> Sequence[str]:
    """Return the HTTP versions that a client offers by ALPN, and leave its ClientHello unread.

    `ssl` shows a server only the protocol that it has chosen. So this begins a handshake with `context`, which prefers
    HTTP/2, and discards the reply.
    """
    incoming, outgoing, hello = ssl.MemoryBIO(), ssl.MemoryBIO(), b""
    tls = context.wrap_bio(incoming, outgoing, server_side=True)
    while not outgoing.pending:
        if not (data := await client.read()):
            raise ConnectionResetError("closed during the TLS handshake")
        hello += data
        incoming.write(data)
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:  # not a client that the gate could serve, though the site may
            break
    client.unread(hello)
    chosen = tls.selected_alpn_protocol()
    return HTTP_PROTOCOLS[HTTP_PROTOCOLS.index(chosen) :] if chosen else ()
