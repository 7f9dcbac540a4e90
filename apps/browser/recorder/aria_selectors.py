"""Resolves `aria/` selectors in Chromium's accessibility tree, from which Recorder takes names and roles.

Playwright computes names itself, with different results, and has none for an element without a role.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from playwright.async_api import CDPSession, Frame

from apps.browser.cdp.connection import CdpSession
from apps.browser.page.tab import Tab
from apps.browser.recorder import scripts
from apps.browser.recorder.frame_sessions import open_frame_session

_Session = CdpSession | CDPSession
"""The worker's own session with a page, or one that Playwright has opened with a frame."""

_PREFIX = "aria/"
_GROUP = {"objectGroup": "recording"}
_ATTRIBUTE = re.compile(r"""\[\s*(name|role)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\w+))\s*\]""")
_TEXT_ROLES = ("StaticText", "InlineTextBox", "RootWebArea")


def is_aria(part: str) -> bool:
    return part.startswith(_PREFIX)


def parse_name_and_role(part: str) -> tuple[str, str | None]:
    """Return the accessible name and the role in an `aria/` selector."""
    attributes = {match[1]: match[2] or match[3] or match[4] for match in _ATTRIBUTE.finditer(part)}
    return attributes.get("name") or _ATTRIBUTE.sub("", part.removeprefix(_PREFIX)), attributes.get("role")


async def store_matches(tab: Tab, frame: Frame, chains: Mapping[int, list[str]]) -> None:
    """Store each chain's matches on the frame's `window`, since Playwright accepts no handle from another session."""
    async with _open_session(tab, frame) as (session, is_root):
        for document in await _get_documents(session, frame, is_root):
            for index, chain in chains.items():
                nodes = [document]
                for part in chain:
                    nodes = [node for root in nodes for node in await _find_matches(session, root, part)]
                arguments = [{"objectId": node} for node in nodes]
                await _call(session, document, scripts.STORE_MATCHES, {"value": index}, *arguments)
        await session.send("Runtime.releaseObjectGroup", _GROUP)


@contextlib.asynccontextmanager
async def _open_session(tab: Tab, frame: Frame) -> AsyncIterator[tuple[_Session, bool]]:
    """Yield the frame's CDP session, and whether the frame is its root. Only a cross-site frame has its own."""
    root = frame
    while root.parent_frame:
        if session := await open_frame_session(root):
            try:
                yield session, root is frame
            finally:
                tab.monitor.spawn(session.detach())
            return
        root = root.parent_frame
    yield tab.session, root is frame


async def _get_documents(session: _Session, frame: Frame, is_root: bool) -> list[str]:
    """Return the object ids of the frame's possible documents. Playwright hides a frame's id, so match it by URL."""
    if is_root:
        return [(await session.send("Runtime.evaluate", {"expression": "document", **_GROUP}))["result"]["objectId"]]
    inner = list(_iter_frames((await session.send("Page.getFrameTree"))["frameTree"]))
    documents = []
    for child in [child for child in inner if child["url"] == frame.url.partition("#")[0]] or inner:
        owner = await session.send("DOM.getFrameOwner", {"frameId": child["id"]})
        element = (await session.send("DOM.describeNode", {"backendNodeId": owner["backendNodeId"]}))["node"]
        if "contentDocument" in element:
            documents.append(await _resolve_node(session, element["contentDocument"]["backendNodeId"]))
    return documents


def _iter_frames(tree: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for child in tree.get("childFrames", ()):
        yield child["frame"]
        yield from _iter_frames(child)


async def _find_matches(session: _Session, root: str, part: str) -> list[str]:
    if not is_aria(part):
        array = await _call(session, root, scripts.QUERY_THIS, {"value": part})
        items = await session.send("Runtime.getProperties", {"objectId": array["objectId"], "ownProperties": True})
        return [item["value"]["objectId"] for item in items["result"] if item["name"].isdecimal()]
    name, role = parse_name_and_role(part)
    # A name may really begin or end with a space, left by an icon.
    for spelling in dict.fromkeys((name, name.strip())):
        query = {key: value for key, value in (("accessibleName", spelling), ("role", role)) if value}
        nodes = (await session.send("Accessibility.queryAXTree", {"objectId": root, **query}))["nodes"] if query else []
        if ids := [node["backendDOMNodeId"] for node in nodes if _is_element(node)]:
            return await asyncio.gather(*(_resolve_node(session, node_id) for node_id in ids))
    return []


def _is_element(node: dict[str, Any]) -> bool:
    return "backendDOMNodeId" in node and not node["ignored"] and node["role"]["value"] not in _TEXT_ROLES


async def _resolve_node(session: _Session, node_id: int) -> str:
    return str((await session.send("DOM.resolveNode", {"backendNodeId": node_id, **_GROUP}))["object"]["objectId"])


async def _call(session: _Session, this: str, function: str, *arguments: dict[str, Any]) -> Any:
    call = {"objectId": this, "functionDeclaration": function, "arguments": arguments, **_GROUP}
    return (await session.send("Runtime.callFunctionOn", call))["result"]
