"""The relay's WebSocket server. It listens on loopback, and each client connects once, at a secret URL of its own."""

import asyncio
import contextlib
import contextvars
import logging
import secrets
from http import HTTPStatus

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from apps.browser.cdp.connection import MAX_COMMAND_BYTES
from apps.browser.relay.client import RelayClient

# The library logs each connection, and each request that is no WebSocket handshake.
_websockets_logger = logging.getLogger(f"{__name__}.websockets")
_websockets_logger.setLevel(logging.CRITICAL)


class RelayServer:
    def __init__(self) -> None:
        self._server: Server | None = None
        self._starting = asyncio.Lock()
        self._expected: dict[str, RelayClient] = {}

    async def create_url(self, client: RelayClient) -> str:
        """Return the URL at which this client connects. The server starts listening on the first call."""
        async with self._starting:
            # With empty context variables, or it would log under the ids of the job that started it.
            self._server = self._server or await asyncio.create_task(self._listen(), context=contextvars.Context())
        self._expected = {path: other for path, other in self._expected.items() if not other.closed.is_set()}
        path = f"/{secrets.token_urlsafe(32)}"
        self._expected[path] = client
        return f"ws://127.0.0.1:{next(iter(self._server.sockets)).getsockname()[1]}{path}"

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def _listen(self) -> Server:
        return await serve(
            self._serve,
            "127.0.0.1",
            0,
            origins=[None],  # a web page always sends an Origin header
            process_request=self._refuse_unknown,
            compression=None,
            ping_interval=None,
            max_size=MAX_COMMAND_BYTES,
            max_queue=4,
            logger=_websockets_logger,
        )

    def _refuse_unknown(self, connection: ServerConnection, request: Request) -> Response | None:
        return None if request.path in self._expected else connection.respond(HTTPStatus.NOT_FOUND, "Not found.\n")

    async def _serve(self, websocket: ServerConnection) -> None:
        if not (websocket.request and (client := self._expected.pop(websocket.request.path, None))):
            return
        work = (_receive_commands(websocket, client), _send_messages(websocket, client), client.closed.wait())
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            client.close()
            websocket.transport.abort()  # a frozen client would never answer a close frame


async def _receive_commands(websocket: ServerConnection, client: RelayClient) -> None:
    is_writable = client.context.browser.connection.is_writable
    with contextlib.suppress(ConnectionClosed):
        async for text in websocket:
            client.handle_command(text)
            await is_writable.wait()


async def _send_messages(websocket: ServerConnection, client: RelayClient) -> None:
    with contextlib.suppress(ConnectionClosed):
        while data := await client.outbox.get():
            await websocket.send(data, text=True)
