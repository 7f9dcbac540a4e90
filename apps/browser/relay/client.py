"""One client of the relay: checks its commands, sends them to the browser, and queues the responses and events.

Each of the client's sessions is a real CDP session, under one browser session that ends with the client. That session
never attaches to targets by itself, since it would then pause every other client's new pages. The relay attaches it to
the targets of the client's context, and the worker holds each new one until the client lets it run.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from apps.browser.cdp.connection import CdpSession, Message, Params, build_error, encode_message
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.download import Download
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import TOP_LEVEL_TYPES, Target
from apps.browser.failures import BrowserError
from apps.browser.relay import allowed_methods, command_checks, page_emulation
from apps.browser.relay.command_checks import CommandRefused, OwnIds
from apps.browser.relay.outbox import Outbox

MAX_PENDING_COMMANDS = 10_000
MAX_SESSIONS = 2000

Respond = Callable[[Message], None]

_METHOD_NOT_FOUND = -32601
_SESSION_NOT_FOUND = -32001
_EMPTY_RESULT: Message = {"result": {}}


@dataclass(frozen=True)
class ClientOptions:
    may_read_host_files: bool = False
    """For trusted code on this host, which may upload files by their path and open file: URLs."""
    snapshot_timeout_s: float | None = None
    """For a client that records a trace. Its actions wait for a snapshot of every frame, even one that hangs."""


@dataclass
class _ClientSession:
    session: CdpSession
    target_id: str | None
    """None for a session with the browser."""
    held: list[Target] = field(default_factory=list)
    """The new target that waits for this session's `Runtime.runIfWaitingForDebugger`."""
    is_stalled: bool = False


class RelayClient:
    def __init__(self, context: BrowserContext, root: CdpSession, options: ClientOptions) -> None:
        self.context = context
        self.outbox = Outbox()
        self.closed = asyncio.Event()
        self._root = root
        self._options = options
        self._sessions: dict[str, _ClientSession] = {}
        self._held: dict[str, Target] = {}
        """The new targets that the client is being attached to."""
        self._windows: set[int] = set()
        self._streams: set[str] = set()
        self._own = OwnIds(
            (context.id,), context.targets, self._sessions, self._windows, self._streams, context.downloads
        )
        self._pending = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_auto_attaching = self._has_taken_context = self._wants_downloads = False
        self._add_session(root, None)
        self._listeners: dict[str, Callable[..., None]] = {
            "target": self._on_new_target,
            "download": partial(self._on_download_event, "Browser.downloadWillBegin"),
            "downloadprogress": partial(self._on_download_event, "Browser.downloadProgress"),
            "close": self.close,
        }
        for event, listener in self._listeners.items():
            context.on(event, listener)

    @classmethod
    async def create(cls, context: BrowserContext, options: ClientOptions) -> Self:
        def detach_when_attached(attaching: asyncio.Future[Params]) -> None:
            if not attaching.exception():
                context.browser.post("Target.detachFromTarget", attaching.result())

        attaching = context.browser.send("Target.attachToBrowserTarget")
        try:
            attached = await asyncio.shield(attaching)
        except asyncio.CancelledError:
            attaching.add_done_callback(detach_when_attached)
            raise
        return cls(context, context.browser.children[attached["sessionId"]], options)

    def attach_to_existing_targets(self) -> None:
        """Show the client the pages that the context has already. It is attached to later ones as they open."""
        for target in self.context.targets.values():
            if target.type in TOP_LEVEL_TYPES:
                self._attach_to(target)

    def close(self) -> None:
        """Detach all of the client's sessions. The context stays open."""
        if self.closed.is_set():
            return
        self.closed.set()
        self.outbox.close()
        for event, listener in self._listeners.items():
            self.context.off(event, listener)
        self._root.detach()
        self._root.mark_closed()
        while self._held:
            self._held.popitem()[1].release()

    def handle_command(self, text: str | bytes) -> None:
        """Run a command. A client that sends something else, or too many at once, is disconnected."""
        command = command_checks.parse_command(text)
        if command is None or self._pending >= MAX_PENDING_COMMANDS:
            self.close()
            return
        self._pending += 1
        session_id = command.get("sessionId")
        respond = partial(self._respond, {"id": command["id"]} | ({"sessionId": session_id} if session_id else {}))
        if not (sender := self._sessions.get(session_id or self._root.id)):
            respond(build_error("Session with given id not found.", _SESSION_NOT_FOUND))
            return
        try:
            self._run(sender, command["method"], command.get("params") or {}, respond)
        except CommandRefused as refusal:
            respond(build_error(str(refusal)))

    def _run(self, sender: _ClientSession, method: str, params: Params, respond: Respond) -> None:
        command_checks.check_ids(method, params, self._own)
        command_checks.check_params(method, params, self._options.may_read_host_files)
        if method in allowed_methods.TARGET_METHODS and sender.target_id:
            self._run_in_target(sender, method, params, respond)
        elif method in allowed_methods.CONTEXT_METHODS:
            self._run_in_context(method, params, respond)
        elif method in allowed_methods.BROWSER_METHODS:
            self._run_in_browser(sender, method, params, respond)
        elif method in allowed_methods.SESSION_METHODS:
            self._manage_sessions(sender, method, params, respond)
        else:
            respond(self._answer(method, params))

    def _run_in_target(self, sender: _ClientSession, method: str, params: Params, respond: Respond) -> None:
        target = self.context.targets.get(sender.target_id or "")
        if method in page_emulation.METHODS and target and target.page and target.type == "page":
            self._respond_later(self._emulate(target.page, method, params), respond)
        elif method == "Emulation.setEmulatedMedia":  # a frame has its page's
            respond(_EMPTY_RESULT)
        elif self._options.snapshot_timeout_s and method == "Runtime.evaluate" and params.get("returnByValue"):
            self._respond_later(_take_snapshot(sender, params, self._options.snapshot_timeout_s), respond)
        else:
            if method == "IO.close":
                self._streams.discard(params.get("handle", ""))
            sender.session.post(method, params, respond)
            if method == "Runtime.runIfWaitingForDebugger":
                _release(sender)

    async def _emulate(self, page: Page, method: str, params: Params) -> Params:
        media_type = page.media["media"]
        result = await page_emulation.run(self.context, page, method, params)
        if page.media["media"] != media_type:
            for own in self._sessions.values():
                if self._get_page(own) is page:
                    page_emulation.copy_media_type(page, own.session)
        return result

    def _get_page(self, session: _ClientSession) -> Page | None:
        """Return the page of a session with a page or a frame."""
        target = self.context.targets.get(session.target_id or "")
        return target.page if target and target.has_documents else None

    def _run_in_context(self, method: str, params: Params, respond: Respond) -> None:
        def respond_once_attached(response: Message) -> None:
            """A client expects to be attached to a new page by the time that it learns the page's id."""
            self._root.post("Browser.getVersion", {}, lambda _: respond(response))

        own = params | {"browserContextId": self.context.id}
        self._root.post(method, own, respond_once_attached if method == "Target.createTarget" else respond)

    def _run_in_browser(self, sender: _ClientSession, method: str, params: Params, respond: Respond) -> None:
        def respond_with_own_targets(response: Message) -> None:
            infos = response.get("result", {}).get("targetInfos", [])
            respond({"result": {"targetInfos": [info for info in infos if info["targetId"] in self.context.targets]}})

        if method in ("Browser.getWindowForTarget", "Target.getTargetInfo") and sender.target_id:
            params = {"targetId": sender.target_id} | params
        self._root.post(method, params, respond_with_own_targets if method == "Target.getTargets" else respond)

    def _manage_sessions(self, sender: _ClientSession, method: str, params: Params, respond: Respond) -> None:
        if method == "Target.setAutoAttach" and not sender.target_id:
            if sender.session is not self._root:
                raise CommandRefused("Only the connection's own session can attach to new targets.")
            self._is_auto_attaching = bool(params.get("autoAttach"))
            respond(_EMPTY_RESULT)
        elif method.startswith("Target.attach") and len(self._sessions) >= MAX_SESSIONS:
            raise CommandRefused(f"A client can have at most {MAX_SESSIONS} sessions.")
        else:
            sender.session.post(method, params, respond)

    def _answer(self, method: str, params: Params) -> Message:
        """Answer a command that the browser must not see."""
        match method:
            case "Target.createBrowserContext" if not self._has_taken_context:
                # The context is open already, behind its gate, so the command's proxy is ignored.
                self._has_taken_context = True
                return {"result": {"browserContextId": self.context.id}}
            case "Target.createBrowserContext":
                raise CommandRefused("A job has one browser context, and cannot open another.")
            case "Target.getBrowserContexts":
                return {"result": {"browserContextIds": [self.context.id]}}
            case "Browser.setDownloadBehavior":  # the worker has chosen the folder
                self._wants_downloads = bool(params.get("eventsEnabled"))
                return _EMPTY_RESULT
            case "Browser.close" | "Target.disposeBrowserContext":
                raise CommandRefused("The browser and the job's context are closed by Loadline.")
        return build_error(f"'{method[:100]}' is not available through Loadline's relay.", _METHOD_NOT_FOUND)

    def _respond_later(self, result: Coroutine[Any, Any, Params], respond: Respond) -> None:
        async def wait_and_respond() -> None:
            try:
                respond({"result": await result})
            except BrowserError as error:
                respond(build_error(error.message))
            except (TypeError, KeyError):
                respond(build_error("Invalid parameters"))

        self._tasks.add(task := asyncio.create_task(wait_and_respond()))
        task.add_done_callback(self._tasks.discard)

    def _respond(self, address: Message, response: Message) -> None:
        self._pending -= 1
        if "error" in response:
            self._send(address | {"error": response["error"]})
            return
        result = response["result"]
        if "windowId" in result:
            self._windows.add(result["windowId"])
        if stream := result.get("stream") or result.get("resource", {}).get("stream"):
            self._streams.add(stream)
        self._send(address | {"result": result})

    def _send(self, message: Message) -> None:
        if self._has_room():
            self.outbox.put(encode_message(message))

    def _has_room(self) -> bool:
        if self.outbox.is_full:
            self.close()
        return not self.closed.is_set()

    def _add_session(self, session: CdpSession, target_id: str | None) -> _ClientSession:
        self._sessions[session.id] = added = _ClientSession(session, target_id)
        session.on_event = partial(self._on_event, session)
        session.on("close", partial(self._on_session_closed, added))
        return added

    def _on_session_closed(self, closed: _ClientSession) -> None:
        del self._sessions[closed.session.id]
        _release(closed)
        if closed.session is self._root:
            self.close()

    def _on_event(self, session: CdpSession, message: Message, raw: bytes) -> None:
        if message["method"] == "Target.attachedToTarget":
            self._on_attached(session, message["params"])
        if session is self._root:
            self._send({"method": message["method"], "params": message.get("params", {})})
        elif self._has_room():
            self.outbox.put_event(message, raw)

    def _on_attached(self, parent: CdpSession, event: Params) -> None:
        info = event["targetInfo"]
        added = self._add_session(
            parent.children[event["sessionId"]], None if info["type"] == "browser" else info["targetId"]
        )
        if info["type"] in ("page", "iframe"):
            self.context.touch.add_session(added.session)
        if (page := self._get_page(added)) and page.media["media"]:
            page_emulation.copy_media_type(page, added.session)
        if parent is self._root and (target := self._held.pop(info["targetId"], None)):
            added.held.append(target)
            event["waitingForDebugger"] = True

    def _on_new_target(self, target: Target) -> None:
        def release_if_not_attached(_: Message) -> None:
            if self._held.pop(target.id, None):
                target.release()

        if self._is_auto_attaching and target.type in TOP_LEVEL_TYPES:
            target.pause_count += 1
            self._held[target.id] = target
            self._attach_to(target, release_if_not_attached)

    def _attach_to(self, target: Target, on_response: Respond | None = None) -> None:
        self._root.post("Target.attachToTarget", {"targetId": target.id, "flatten": True}, on_response)

    def _on_download_event(self, method: str, _: Download, event: Params) -> None:
        if self._wants_downloads:
            self._send({"method": method, "params": event})


def _release(session: _ClientSession) -> None:
    while session.held:
        session.held.pop().release()


async def _take_snapshot(sender: _ClientSession, params: Params, timeout_s: float) -> Params:
    """Evaluate a script with a timeout. After one has timed out, fail at once until the frame has responded to it."""

    def on_response(result: asyncio.Future[Params]) -> None:
        sender.is_stalled = False
        result.exception()

    if not sender.is_stalled:
        result = sender.session.send("Runtime.evaluate", params)
        result.add_done_callback(on_response)
        await asyncio.wait([result], timeout=timeout_s)
        if result.done():
            return result.result()
        sender.is_stalled = True
    raise BrowserError("The frame does not respond.")
