"""A browser context. It configures each of its targets before that target runs."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from apps.browser.cdp import emulation, network
from apps.browser.cdp.connection import CLOSED_MESSAGE, CdpSession, Command, Message, Params
from apps.browser.cdp.download import Download
from apps.browser.cdp.events import EventEmitter
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import NESTED_TYPES, Target, build_auto_attach_params
from apps.browser.cdp.touch import TouchEmulation
from apps.browser.failures import BrowserError
from apps.jobspec.attempt import DeviceProfile

TargetSetup = Callable[[Target], Iterable[Command]]

_FULL_BUILD_TOOLBAR_PIXELS = 87
_ALREADY_IN_EFFECT = "already in effect"


class BrowserContext(EventEmitter):
    """Emits each CDP event of its targets, with the target and the event's parameters, and also these:

    `target`, `targetclosed`, `crash`     with a Target. A listener for `target` may add to its `pause_count`
    `page`                                with a Page
    `framenavigated`, `framedetached`     with a Page and a Frame
    `request`, `response`, `requestfinished`, `requestfailed`     with a Request
    `download`, `downloadprogress`        with a Download and the CDP event
    `close`                               when the context or the browser has closed
    """

    def __init__(
        self, browser: CdpSession, context_id: str, device: DeviceProfile, init_script: str, is_headless_shell: bool
    ) -> None:
        """`init_script` runs first in every worker, and in every document but the first page's blank one."""
        super().__init__()
        self.id = context_id
        self.browser = browser
        self.device = device
        self.is_headless_shell = is_headless_shell
        self.default_media = emulation.build_media(device)
        self.touch = TouchEmulation(device.touch)
        self.targets: dict[str, Target] = {}
        self.pages: list[Page] = []
        self.requests = network.RequestTracker(self)
        self.downloads: dict[str, Download] = {}
        self.crashed_target_ids: set[str] = set()
        self._init_script = init_script
        self._setups: list[TargetSetup] = [self._iter_initial_commands]
        self._refusals: list[BrowserError] | None = []
        """The commands that the first page refused. Only that page tells whether the profile is valid."""

    async def new_page(self) -> Page:
        """Open a blank page. Each has a window of its own, so that none is in the background."""
        height = self.device.height + (0 if self.is_headless_shell else _FULL_BUILD_TOOLBAR_PIXELS)
        window = {"newWindow": True, "width": self.device.width, "height": height}
        created = await self.browser.send(
            "Target.createTarget", {"url": "about:blank", "browserContextId": self.id, **window}
        )
        return await self._wait_until_configured(created["targetId"])

    async def attach_page(self, page_id: str) -> Page:
        """Attach to a blank page that is open already."""
        await self.browser.send("Target.attachToTarget", {"targetId": page_id, "flatten": True})
        return await self._wait_until_configured(page_id)

    async def adopt_page(self, page_id: str, session: CdpSession) -> Page:
        """Take over a blank page whose session has the profile and the init script already."""
        self.add_target(session, {"targetId": page_id, "type": "page"}, is_configured=True)
        return await self._wait_until_configured(page_id)

    async def _wait_until_configured(self, page_id: str) -> Page:
        if not ((target := self.targets.get(page_id)) and (page := target.page)):
            raise BrowserError(CLOSED_MESSAGE)
        # Its renderer responds in order, so this follows the responses to the commands that configure the page.
        while not (await page.session.send("Page.getFrameTree") and page.main_frame.url):
            await asyncio.sleep(0.01)
        refusals, self._refusals = self._refusals, None
        if refusals:
            raise refusals[0]
        return page

    async def run_init_script(self) -> None:
        """Run the init script in the first page's blank document, before a client uses that."""
        await self.pages[0].session.send("Runtime.evaluate", {"expression": self._init_script})

    async def configure_targets(self, setup: TargetSetup) -> None:
        """Send the commands that `setup` returns to every target: to those that exist now, and to each new one."""
        self._setups.append(setup)
        await self.send_to_targets(setup)

    async def send_to_targets(self, setup: TargetSetup) -> None:
        """Send commands to the targets that exist now. Wait only for pages, since a frame or a worker may hang."""
        results = []
        for target in list(self.targets.values()):
            for method, params in setup(target):
                if target.type == "page":
                    results.append(target.session.send(method, params))
                else:
                    target.session.post(method, params)
        await asyncio.gather(*results, return_exceptions=True)  # a page may close at any time

    async def set_media_type(self, media: str) -> None:
        """Set the CSS media type of every page, and of each new one."""
        self.default_media = self.default_media | {"media": media}
        for page in list(self.pages):
            await page.set_media(media=media)

    async def close(self) -> None:
        for download in self.downloads.values():
            download.cancel()
        await self.browser.send("Target.disposeBrowserContext", {"browserContextId": self.id})
        self.mark_closed()

    def mark_closed(self) -> None:
        self.emit("close")
        self._listeners, self._setups = {}, []
        for target in list(self.targets.values()):
            target.session.mark_closed()
        for download in self.downloads.values():
            download.delete()

    def add_target(
        self, session: CdpSession, info: Params, parent: Target | None = None, is_configured: bool = False
    ) -> None:
        """Configure a target that has just been attached, and then let it run."""
        target = self._create_target(session, info, parent)
        self.targets[target.id] = target
        session.on_event = partial(self._forward_event, target)
        session.on("Target.attachedToTarget", partial(self._on_child_attached, target))
        session.on("close", partial(self._on_target_closed, target))
        if target.has_documents:
            session.on("Inspector.targetCrashed", lambda _: self._on_crashed(target))
        else:
            session.on("Inspector.targetReloadedAfterCrash", lambda _: self._on_worker_restarted(target))
        for setup in () if is_configured else self._setups:
            for method, params in setup(target):
                session.post(method, params, None if self._refusals is None else partial(self._check_response, method))
        if target.page and target.has_documents:
            self.touch.add_session(session)
            target.page.read_frame_tree(session)
        if target.page and target.type == "page":
            self.pages.append(target.page)
            self.emit("page", target.page)
        self.emit("target", target)
        target.release()

    def _create_target(self, session: CdpSession, info: Params, parent: Target | None) -> Target:
        target_id, target_type, page = info["targetId"], info["type"], parent.page if parent else None
        parent_frame_id = info.get("parentFrameId") or (parent.frame_id if parent else "")
        if target_type == "page":
            page = Page(target_id, session, self, emulation.build_metrics(self.device), self.default_media)
        elif target_type == "iframe" and page:
            page.add_out_of_process_frame(session, target_id, parent_frame_id)
        frame_id = target_id if target_type in ("page", "iframe") else parent_frame_id
        return Target(target_id, target_type, session, page, frame_id)

    def _iter_initial_commands(self, target: Target) -> Iterator[Command]:
        if target.has_documents:
            yield "Page.enable", {}
            # A popup's opener can use its blank document. In the first page's, a script would cost 1.5 MB for nothing.
            script = {"source": self._init_script, "runImmediately": bool(self.pages)}
            yield "Page.addScriptToEvaluateOnNewDocument", script
        yield network.ENABLE
        yield from emulation.iter_commands(self.device, target)
        yield "Target.setAutoAttach", build_auto_attach_params(NESTED_TYPES)
        if not target.has_documents:
            yield self._build_worker_command()

    def _build_worker_command(self) -> Command:
        return "Runtime.evaluate", {"expression": f"{self._init_script};{emulation.build_worker_script(self.device)}"}

    def _check_response(self, method: str, response: Message) -> None:
        error = response.get("error")
        if error and self._refusals is not None and _ALREADY_IN_EFFECT not in error["message"]:
            self._refusals.append(BrowserError(error["message"], method))

    def _forward_event(self, target: Target, message: Message, _: bytes) -> None:
        self.emit(message["method"], target, message.get("params", {}))

    def _on_child_attached(self, parent: Target, event: Params) -> None:
        self.add_target(parent.session.children[event["sessionId"]], event["targetInfo"], parent)

    def _on_worker_restarted(self, target: Target) -> None:
        """Run a service worker that had stopped. It keeps its sessions, and waits for them as a new one does."""
        target.session.post(*self._build_worker_command())
        target.session.post("Runtime.runIfWaitingForDebugger")

    def _on_crashed(self, target: Target) -> None:
        self.crashed_target_ids.add(target.id)
        self.emit("crash", target)
        target.session.mark_crashed()

    def _on_target_closed(self, target: Target) -> None:
        if self.targets.get(target.id) is target:  # a frame may be back in a process of its own already
            del self.targets[target.id]
        if target.page and target.type == "page":
            self.pages.remove(target.page)
        self.emit("targetclosed", target)
