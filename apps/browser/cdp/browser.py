"""The browser target: it creates contexts, and hands each new page, worker and download to its context."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from apps.browser.cdp import emulation
from apps.browser.cdp.connection import CdpSession, Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.download import Download
from apps.browser.cdp.page import Page
from apps.browser.cdp.target import TOP_LEVEL_TYPES, build_auto_attach_params
from apps.jobspec.attempt import DeviceProfile


class Browser:
    def __init__(self, session: CdpSession, product: str, downloads_folder: Path) -> None:
        self.session = session
        self.version = product.partition("/")[2]
        self.is_headless_shell = product.startswith("Headless")
        self.downloads_folder = downloads_folder
        self.contexts: list[BrowserContext] = []
        session.on("Target.attachedToTarget", self._on_attached)
        session.on("Browser.downloadWillBegin", self._on_download)
        session.on("Browser.downloadProgress", self._on_download_progress)
        session.on("close", self._on_disconnected)

    @classmethod
    async def connect(cls, session: CdpSession, downloads_folder: Path) -> Self:
        browser = cls(session, (await session.send("Browser.getVersion"))["product"], downloads_folder)
        await session.send("Target.setAutoAttach", build_auto_attach_params(TOP_LEVEL_TYPES))
        return browser

    async def new_context(self, device: DeviceProfile, proxy_url: str = "", init_script: str = "") -> BrowserContext:
        """Open a context. Without a proxy of its own it has the browser's, which reaches nothing."""
        proxy = {"proxyServer": proxy_url, "proxyBypassList": "<-loopback>"} if proxy_url else {}
        context_id = (await self.session.send("Target.createBrowserContext", proxy))["browserContextId"]
        downloads = {"behavior": "allowAndName", "downloadPath": str(self.downloads_folder), "eventsEnabled": True}
        self.session.post("Browser.setDownloadBehavior", downloads | {"browserContextId": context_id})
        return self._add_context(context_id, device, init_script)

    def renew_context(self, context: BrowserContext, init_script: str, keep: Page | None = None) -> BrowserContext:
        """Return a context anew, without listeners, permissions or pages. Each session ends, except that of `keep`."""
        if keep:
            context.targets.pop(keep.id).session.remove_listeners()
        for target in context.targets.values():
            target.session.detach()
        context.mark_closed()
        self.session.post("Browser.resetPermissions", {"browserContextId": context.id})
        return self._add_context(context.id, context.device, init_script)

    def _add_context(self, context_id: str, device: DeviceProfile, init_script: str) -> BrowserContext:
        device = replace(device, user_agent=emulation.get_user_agent(device, self.version))
        context = BrowserContext(self.session, context_id, device, init_script, self.is_headless_shell)
        self.contexts.append(context)
        context.on("close", lambda: self.contexts.remove(context))
        if emulation.get_position(device):
            self.session.post(
                "Browser.grantPermissions", {"permissions": ["geolocation"], "browserContextId": context_id}
            )
        return context

    def _on_attached(self, event: Params) -> None:
        info, session = event["targetInfo"], self.session.children[event["sessionId"]]
        if info["type"] == "browser":  # a session that the relay has asked for
            return
        if context := next((context for context in self.contexts if context.id == info.get("browserContextId")), None):
            context.add_target(session, info)
        else:
            session.detach()

    def _on_download(self, event: Params) -> None:
        for context in self.contexts:
            if any(page.get_frame(event["frameId"]) for page in context.pages):
                download = Download(self.session, context.id, self.downloads_folder, event)
                context.downloads[download.guid] = download
                context.emit("download", download, event)
                return
        # Its frame has gone, and nothing else names its context.
        for context in self.contexts:
            Download(self.session, context.id, self.downloads_folder, event).cancel()

    def _on_download_progress(self, event: Params) -> None:
        for context in self.contexts:
            if download := context.downloads.get(event["guid"]):
                download.record_progress(event)
                context.emit("downloadprogress", download, event)
                return
        if event["state"] == "completed":  # it belongs to no job, and ended before it could be cancelled
            (self.downloads_folder / event["guid"]).unlink(missing_ok=True)

    def _on_disconnected(self) -> None:
        for context in list(self.contexts):
            context.mark_closed()
