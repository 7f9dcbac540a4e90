"""A frame of a page, in which scripts can be evaluated."""

import json
from collections.abc import Iterator
from typing import Any

from apps.browser.cdp.connection import CdpSession, Params
from apps.browser.cdp.javascript import RemoteObject, call_function, get_result
from apps.browser.failures import BrowserError

DETACHED_MESSAGE = "The frame has been detached."


class Frame:
    def __init__(self, frame_id: str, parent: "Frame | None", session: CdpSession) -> None:
        self.id = frame_id
        self.parent = parent
        self.children: list[Frame] = []
        self.session = session
        """The session of the process that has its document."""
        self.url = ""
        """Empty until its first navigation has committed."""
        self.loader_id = ""
        self.mime_type = ""
        self.is_detached = False
        self._world_id: int | None = None

    @property
    def is_out_of_process(self) -> bool:
        return self.parent is not None and self.session is not self.parent.session

    @property
    def is_in_pdf_viewer(self) -> bool:
        """Return true for the frame of an embedded PDF in the full browser, and for the viewer's frames inside it."""
        return self.parent is not None and (self.mime_type == "application/pdf" or self.parent.is_in_pdf_viewer)

    def walk(self) -> Iterator["Frame"]:
        """Yield this frame and all its descendants."""
        yield self
        for child in self.children:
            yield from child.walk()

    def replace_document(self, session: CdpSession) -> None:
        """Forget the isolated world. It ends with its document, and another process may reuse its id."""
        self.session, self._world_id = session, None

    async def call(self, function: str, *arguments: Any) -> Any:
        """Call a function in an isolated world, where the page's scripts cannot have redefined anything."""
        try:
            return await self._call_isolated(function, arguments)
        except BrowserError as error:
            # A javascript: link replaces the document without any navigation.
            if "Cannot find context" not in error.message:
                raise
        self._world_id = None
        return await self._call_isolated(function, arguments)

    async def evaluate(self, function: str, argument: Any = None, /) -> Any:
        """Call a function in the page's own world, with the page's variables. It counts as a user gesture."""
        return (await self._call_in_main_world(function, argument, by_value=True)).get("value")

    async def evaluate_handle(self, function: str, argument: Any = None, /) -> RemoteObject:
        result = await self._call_in_main_world(function, argument, by_value=False)
        return RemoteObject(self.session, result["objectId"])

    async def get_owner_element(self) -> RemoteObject:
        """Return the frame's `<iframe>`, in its parent's isolated world."""
        if not self.parent or self.is_detached:
            raise BrowserError(DETACHED_MESSAGE)
        session = self.parent.session
        owner = await session.send("DOM.getFrameOwner", {"frameId": self.id})
        return await _resolve_node(session, owner, {"executionContextId": await self.parent._get_world_id()})

    async def _call_isolated(self, function: str, arguments: tuple[Any, ...]) -> Any:
        world = {"executionContextId": await self._get_world_id()}
        return (await call_function(self.session, world, function, [*arguments], by_value=True)).get("value")

    async def _get_world_id(self) -> int:
        if self._world_id is None:
            # With a name, calls at the same time get the same world.
            world = {"frameId": self.id, "worldName": "loadline"}
            self._world_id = int((await self.session.send("Page.createIsolatedWorld", world))["executionContextId"])
        return self._world_id

    async def _call_in_main_world(self, function: str, argument: Any, by_value: bool) -> Params:
        if self.parent is None or self.is_out_of_process:
            expression = f"({function})({json.dumps(argument)})"
            call = {"expression": expression, "awaitPromise": True, "returnByValue": by_value, "userGesture": True}
            return get_result(await self.session.send("Runtime.evaluate", call))
        # Only the Runtime domain's events name the main world of another frame, so reach it through its document.
        owner = await self.session.send("DOM.getFrameOwner", {"frameId": self.id})
        element = (await self.session.send("DOM.describeNode", {"backendNodeId": owner["backendNodeId"]}))["node"]
        if "contentDocument" not in element:
            raise BrowserError(DETACHED_MESSAGE)
        document = await _resolve_node(self.session, element["contentDocument"], {})
        try:
            return await document.call(function, [argument], by_value)
        finally:
            document.dispose()


async def _resolve_node(session: CdpSession, node: Params, world: Params) -> RemoteObject:
    resolved = (await session.send("DOM.resolveNode", {"backendNodeId": node["backendNodeId"]} | world))["object"]
    if "objectId" not in resolved:
        raise BrowserError(DETACHED_MESSAGE)
    return RemoteObject(session, resolved["objectId"])
