"""The connection to Chromium's `--remote-debugging-pipe`, and the CDP sessions that it carries."""

import asyncio
import itertools
import json
import logging
from collections.abc import Callable
from typing import Any, cast

import pydantic_core

from apps.browser.cdp.events import EventEmitter
from apps.browser.failures import BrowserError

logger = logging.getLogger(__name__)

Params = dict[str, Any]
Message = dict[str, Any]
Command = tuple[str, Params]

MAX_COMMAND_BYTES = 99 * 2**20
"""Chromium closes the pipe when it receives a message of 100 MiB."""
CLOSED_MESSAGE = "The page or the browser has been closed."
CRASHED_MESSAGE = "The page has crashed."

_SERVER_ERROR = -32000
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def encode_message(message: Message) -> bytes:
    return _encode(message).encode()


def decode_message(raw: bytes) -> Any:
    try:
        return pydantic_core.from_json(raw, cache_strings="keys")
    except ValueError:  # the faster parser refuses lone surrogates and deep nesting, and a page can send both
        return json.loads(raw)


def list_methods(**domains: str) -> frozenset[str]:
    """Return the full names of methods that are given by domain, as in `Page="enable navigate"`."""
    return frozenset(f"{domain}.{name}" for domain, names in domains.items() for name in names.split())


def build_error(message: str, code: int = _SERVER_ERROR) -> Message:
    return {"error": {"code": code, "message": message}}


class CdpSession(EventEmitter):
    """A session with one target. It emits each CDP event by its name, and `close` when it is detached."""

    def __init__(self, connection: "CdpConnection", session_id: str, parent: "CdpSession | None") -> None:
        super().__init__()
        self.connection = connection
        self.id = session_id
        self.parent = parent
        self.children: dict[str, CdpSession] = {}
        self.on_event: Callable[[Message, bytes], None] | None = None
        """Called after the listeners with each event, parsed and as it was received."""
        self.unavailable_reason: str | None = None
        """Why no command can be sent: the target has closed or crashed."""
        self.sent_methods: set[str] = set()

    def send(self, method: str, params: Params | None = None) -> asyncio.Future[Params]:
        """Send a command at once, and return a future of its result. A session runs its commands in order."""
        result: asyncio.Future[Params] = asyncio.get_running_loop().create_future()

        def resolve(response: Message) -> None:
            if result.done():
                return
            if error := response.get("error"):
                result.set_exception(BrowserError(error["message"], None if self.unavailable_reason else method))
            else:
                result.set_result(response["result"])

        self.post(method, params, resolve)
        return result

    def post(
        self, method: str, params: Params | None = None, on_response: Callable[[Message], None] | None = None
    ) -> None:
        """Send a command without waiting. `on_response` gets its response or error before any later event."""
        self.sent_methods.add(method)
        self.connection.send(self, method, params or {}, on_response)

    def detach(self) -> None:
        if self.parent:
            self.parent.post("Target.detachFromTarget", {"sessionId": self.id})

    def mark_crashed(self) -> None:
        """Fail this session's commands, since a dead renderer responds to none."""
        self.unavailable_reason = CRASHED_MESSAGE
        self.connection.fail_pending(self)

    def mark_closed(self) -> None:
        if self.connection.sessions.pop(self.id, None) is None:
            return
        self.unavailable_reason = CLOSED_MESSAGE
        for child in list(self.children.values()):  # Chromium sends no event for these
            child.mark_closed()
        if self.parent:
            del self.parent.children[self.id]
        self.emit("close")
        self.connection.fail_pending(self)
        self.remove_listeners()  # they would keep the session's page until the next full garbage collection

    def remove_listeners(self) -> None:
        self._listeners, self.on_event = {}, None


class CdpConnection(asyncio.Protocol):
    """Messages are JSON, each followed by a NUL byte. All sessions are flat: a message names its own."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.root = CdpSession(self, "", None)
        self.sessions = {"": self.root}
        self.is_writable = asyncio.Event()
        """Cleared while the browser is behind in reading its commands."""
        self._ids = itertools.count(1)
        self._pending: dict[int, tuple[CdpSession, Callable[[Message], None]]] = {}
        self._incoming: list[bytes] = []
        self._outgoing: list[bytes] = []

    @property
    def is_open(self) -> bool:
        return "" in self.sessions

    def close(self) -> None:
        self._transport.abort()

    def send(
        self, session: CdpSession, method: str, params: Params, on_response: Callable[[Message], None] | None
    ) -> None:
        message: Message = {"id": next(self._ids), "method": method, "params": params}
        data = encode_message(message | {"sessionId": session.id} if session.id else message)
        problem = session.unavailable_reason
        if len(data) > MAX_COMMAND_BYTES:
            problem = f"The command {method} is larger than the {MAX_COMMAND_BYTES // 2**20} MB that Chromium accepts."
        if problem:
            if on_response:
                on_response(build_error(problem))
            return
        if on_response:
            self._pending[message["id"]] = session, on_response
        if not self._outgoing:  # one write for all the commands of this iteration of the event loop
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing += data, b"\0"

    def fail_pending(self, session: CdpSession) -> None:
        for command_id in [command_id for command_id, (owner, _) in self._pending.items() if owner is session]:
            if pending := self._pending.pop(command_id, None):
                pending[1](build_error(session.unavailable_reason or CLOSED_MESSAGE))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self.is_writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_writable.set()
        self.root.mark_closed()

    def pause_writing(self) -> None:
        self.is_writable.clear()

    def resume_writing(self) -> None:
        self.is_writable.set()

    def data_received(self, data: bytes) -> None:
        *ends, start_of_next = data.split(b"\0")
        for end in ends:
            raw, self._incoming = b"".join((*self._incoming, end)), []
            try:
                self._dispatch(decode_message(raw), raw)
            except Exception:  # asyncio would close the pipe, which all of the browser's jobs share
                logger.exception("A message from the browser could not be handled")
        if start_of_next:
            self._incoming.append(start_of_next)

    def _flush(self) -> None:
        data, self._outgoing = b"".join(self._outgoing), []
        if not self._transport.is_closing():
            self._transport.write(data)

    def _dispatch(self, message: Message, raw: bytes) -> None:
        if (method := message.get("method")) is None:
            if pending := self._pending.pop(message.get("id", 0), None):
                pending[1](message)
            return
        if not (session := self.sessions.get(message.get("sessionId", ""))):
            return
        params = message.get("params", {})
        if method == "Target.attachedToTarget":
            child = CdpSession(self, params["sessionId"], session)
            self.sessions[child.id] = session.children[child.id] = child
        session.emit(method, params)
        if session.on_event:
            session.on_event(message, raw)
        if method == "Target.detachedFromTarget" and (detached := self.sessions.get(params["sessionId"])):
            detached.mark_closed()
