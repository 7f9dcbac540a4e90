"""A page, with its tree of frames and the emulation that can change while a job runs."""

import asyncio
from functools import partial

from apps.browser.cdp.connection import CdpSession, Message, Params
from apps.browser.cdp.events import EventEmitter
from apps.browser.cdp.frame import Frame


class Page:
    def __init__(self, page_id: str, session: CdpSession, events: EventEmitter, metrics: Params, media: Params) -> None:
        """`events` is the page's context, which emits `framenavigated` and `framedetached` for it."""
        self.id = page_id
        self.session = session
        self.main_frame = Frame(page_id, None, session)
        self.metrics = metrics
        """The parameters of `Emulation.setDeviceMetricsOverride` that are in force."""
        self.media = media
        """The parameters of `Emulation.setEmulatedMedia` that are in force."""
        self.closed = asyncio.Event()
        self._events = events
        self._frames = {page_id: self.main_frame}
        self._returning_to_parent: dict[Frame, CdpSession] = {}
        """The out-of-process frames that are navigating back into their parent's process."""
        self._listen(session)
        session.on("close", self.closed.set)

    @property
    def is_closed(self) -> bool:
        return self.closed.is_set()

    @property
    def frames(self) -> list[Frame]:
        """Return all frames, the main frame first."""
        return list(self.main_frame.walk())

    def get_frame(self, frame_id: str) -> Frame | None:
        return self._frames.get(frame_id)

    async def set_metrics(self, metrics: Params) -> None:
        await self.session.send("Emulation.setDeviceMetricsOverride", metrics)
        self.metrics = metrics

    async def set_media(self, **changes: object) -> None:
        """Change the media type or features in every frame. Only the main frame is awaited, since another may hang."""
        media = self.media | changes
        await self.session.send("Emulation.setEmulatedMedia", media)
        self.media = media
        for frame in self.frames:
            if frame.is_out_of_process:
                frame.session.post("Emulation.setEmulatedMedia", media)

    async def close(self) -> None:
        await self.session.connection.root.send("Target.closeTarget", {"targetId": self.id})
        await self.closed.wait()

    def add_out_of_process_frame(self, session: CdpSession, frame_id: str, parent_id: str) -> None:
        frame = self._frames.get(frame_id) or self._add_frame(frame_id, parent_id, session)
        if frame:
            self._remove_children(frame)
            frame.replace_document(session)
            session.on("close", partial(self._on_frame_session_closed, frame, session))
        self._listen(session)

    def read_frame_tree(self, session: CdpSession) -> None:
        """Add the documents that were there before the session's events began."""

        def merge(response: Message) -> None:
            trees = [response["result"]["frameTree"]] if "result" in response else []
            for tree in trees:
                description = tree["frame"]
                frame = self._find_or_add(description, session)
                # The URL of an initial empty document is empty or ":".
                if frame and not frame.url and description["url"] not in ("", ":"):
                    self._commit(frame, description)
                trees += tree.get("childFrames", ())

        session.post("Page.getFrameTree", {}, merge)

    def _listen(self, session: CdpSession) -> None:
        session.on("Page.frameAttached", partial(self._on_attached, session))
        session.on("Page.frameNavigated", partial(self._on_navigated, session))
        session.on("Page.navigatedWithinDocument", self._on_navigated_within_document)
        session.on("Page.frameDetached", self._on_detached)

    def _on_attached(self, session: CdpSession, event: Params) -> None:
        if not (frame := self._frames.get(event["frameId"])):
            self._add_frame(event["frameId"], event["parentFrameId"], session)
        elif frame.session is not session:
            self._returning_to_parent[frame] = session

    def _on_navigated(self, session: CdpSession, event: Params) -> None:
        if frame := self._find_or_add(event["frame"], session):
            self._returning_to_parent.pop(frame, None)
            self._remove_children(frame)
            frame.replace_document(session)
            self._commit(frame, event["frame"])

    def _on_navigated_within_document(self, event: Params) -> None:
        if frame := self._frames.get(event["frameId"]):
            frame.url = event["url"]

    def _on_detached(self, event: Params) -> None:
        frame = self._frames.get(event["frameId"])
        # An out-of-process frame ends with its session.
        if frame and frame.parent and event["reason"] != "swap" and not frame.is_out_of_process:
            self._remove(frame)

    def _on_frame_session_closed(self, frame: Frame, session: CdpSession) -> None:
        if frame.session is not session:
            return
        if parent_session := self._returning_to_parent.pop(frame, None):
            self._remove_children(frame)
            frame.replace_document(parent_session)
        else:
            self._remove(frame)

    def _commit(self, frame: Frame, description: Params) -> None:
        frame.url, frame.loader_id = description["url"] + description.get("urlFragment", ""), description["loaderId"]
        frame.mime_type = description.get("mimeType", "")
        self._events.emit("framenavigated", self, frame)

    def _find_or_add(self, description: Params, session: CdpSession) -> Frame | None:
        frame_id = description["id"]
        return self._frames.get(frame_id) or self._add_frame(frame_id, description.get("parentId", ""), session)

    def _add_frame(self, frame_id: str, parent_id: str, session: CdpSession) -> Frame | None:
        if not (parent := self._frames.get(parent_id)):
            return None
        self._frames[frame_id] = frame = Frame(frame_id, parent, session)
        parent.children.append(frame)
        return frame

    def _remove_children(self, frame: Frame) -> None:
        for child in list(frame.children):
            self._remove(child)

    def _remove(self, frame: Frame) -> None:
        if frame.is_detached or not frame.parent:
            return
        self._remove_children(frame)
        frame.is_detached = True
        frame.parent.children.remove(frame)
        del self._frames[frame.id]
        self._returning_to_parent.pop(frame, None)
        self._events.emit("framedetached", self, frame)
