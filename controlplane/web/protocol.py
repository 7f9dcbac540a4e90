"""uvicorn's HTTP/1.1 protocol, with the timeouts and the limits on connections and headers that it lacks."""

import asyncio
import socket
import time
from collections import OrderedDict
from contextlib import suppress
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from apps.api import problems
from controlplane.web.connection_limits import LIMITS
from controlplane.web.semaphores import RETRY_AFTER_S

STALL_S = 20
"""The time in which a client must send all its headers, or `MIN_BODY_BYTES` more, or read some of the response."""
MIN_BODY_BYTES = 1024
MAX_HEADER_BYTES = 32 * 1024
_MAX_PIPELINED_REQUESTS = 32
_CHECK_S = 3
_UNSENT_BYTES = 128 * 1024

_by_last_activity: OrderedDict["HttpProtocol", None] = OrderedDict()
"""The connections that are idle or in the middle of sending a request. The first has been silent the longest."""


class HttpProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._receiving_since: float | None = time.monotonic()
        """When the request began, or its body last made progress. None while no request is being received."""
        self._sending_since = time.monotonic()
        self._body_bytes = self._header_bytes = self._unsent_bytes = 0
        self._timer = self.loop.call_later(_CHECK_S, self._check_progress)
        # The kernel would otherwise take megabytes of a response, and a slow reader would look like a stalled one.
        with suppress(OSError, AttributeError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        _by_last_activity[self] = None
        if len(self.connections) > LIMITS.connections:
            next(other for other in _by_last_activity if other._can_be_evicted())._evict()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        self._stop_watching()  # the WebSocket protocol takes over the connection, and has pings
        super().handle_websocket_upgrade()

    def data_received(self, data: bytes) -> None:
        self._receiving_since = self._receiving_since or time.monotonic()
        self._header_bytes += len(data)  # the parser's callbacks reset this, so only unfinished headers add up
        self._mark_active()
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse(431, "too_large", f"The request's headers are past the limit of {MAX_HEADER_BYTES} bytes.")
        elif len(self.pipeline) > _MAX_PIPELINED_REQUESTS:
            self.transport.abort()

    def on_message_begin(self) -> None:
        self._receiving_since = self._receiving_since or time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._receiving_since, self._header_bytes, self._body_bytes = time.monotonic(), 0, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes >= MIN_BODY_BYTES:
            self._receiving_since, self._body_bytes = time.monotonic(), 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving_since, self._header_bytes = None, 0
        _by_last_activity.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._mark_active()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._sending_since = time.monotonic()
        super().resume_writing()

    def _mark_active(self) -> None:
        _by_last_activity[self] = None
        _by_last_activity.move_to_end(self)

    def _stop_watching(self) -> None:
        self._timer.cancel()
        _by_last_activity.pop(self, None)

    def _is_waiting_for_server(self) -> bool:
        """Return true if the client is waiting for web: for a response, or for web to read more of its request."""
        if not self.cycle or self.cycle.response_complete:
            return False
        is_held_back = self.flow.read_paused or self.cycle.waiting_for_100_continue or bool(self.pipeline)
        return is_held_back or not self.cycle.more_body

    def _check_progress(self) -> None:
        self._timer = self.loop.call_later(_CHECK_S, self._check_progress)
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent_bytes:
            self._sending_since, self._unsent_bytes = now, unsent
        if self._receiving_since and self._is_waiting_for_server():
            self._receiving_since = now
        if now - self._sending_since > STALL_S:
            self.transport.abort()
        elif self._receiving_since and now - self._receiving_since > STALL_S:
            self._refuse(408, "request_timeout", f"The request made too little progress in {STALL_S} s.")

    def _can_be_evicted(self) -> bool:
        return not (self._is_waiting_for_server() or self.transport.get_write_buffer_size())

    def _evict(self) -> None:
        """Close this connection to make room for a new one, which may be a probe's."""
        self._stop_watching()
        self.connections.discard(self)
        if self._receiving_since:
            self._refuse(503, "unavailable", f"The server has its limit of {LIMITS.connections} connections.")
        self.transport.abort()

    def _refuse(self, status: int, code: str, detail: str) -> None:
        """Send a problem document, unless it would be mixed up with another response, and close the connection."""
        if self.transport.is_closing():
            return
        cycle = self.cycle
        if not cycle or (not cycle.response_started if cycle.more_body else cycle.response_complete):
            response = problems.problem_response(status, code, detail)
            response["Connection"], response["Content-Length"] = "close", len(response.content)
            if status == 503:
                response["Retry-After"] = RETRY_AFTER_S
            self.transport.write(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n".encode() + response.serialize())
        self.transport.close()
